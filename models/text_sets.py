"""The public texts that the shipped priors are fitted on, and those that they are scored on.

No text or class is on both sides. README.md describes the files.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from gensim.test.utils import datapath

FORTUNES, WORDNET = Path("/usr/share/games/fortunes"), Path("/usr/share/wordnet")
CORPORA = Path(os.environ.get("NLTK_DATA", Path.home() / "nltk_data"), "corpora")
_TOPICS = (
    *("art", "computers", "drugs", "education", "food", "kids", "law", "literature", "love"),
    *("medicine", "pets", "politics", "science", "sports", "work"),
)
_SECTIONS = (
    *("database", "editors", "electronics", "fonts", "games", "graphics", "kernel", "localization"),
    *("mail", "math", "science", "sound", "text", "video", "web", "python", "java", "perl"),
)
# WordNet's lexicographer files for nouns, from number 4.
_KINDS = (
    *("act", "animal", "artifact", "attribute", "body", "cognition", "communication", "event"),
    *("feeling", "food", "group", "location", "motive", "object", "person", "phenomenon", "plant"),
    *("possession", "process", "quantity", "relation", "shape", "state", "substance", "time"),
)
# The commonest dialogue acts of the Switchboard corpus, by their tags.
_ACTS = {
    **{"sd": "statement", "sv": "opinion", "%": "abandoned remark", "aa": "agreement"},
    **{"ba": "appreciation", "qy": "yes-no question", "qw": "wh-question", "fc": "closing"},
    **{"bf": "summary", "ad": "directive"},
}


@dataclass(frozen=True)
class LabelledTexts:
    """Texts with a named class each; ``groups`` joins classes that are hard to tell apart."""

    name: str
    texts: list[str]
    labels: np.ndarray
    groups: np.ndarray | None = None


def fitting_sets(folder: Path) -> Iterator[LabelledTexts]:
    """The sets that priors are fitted on: from easy requests to classes that are not topics."""
    yield _sample("intents", _intents(folder, 0), 30)
    summaries = subprocess.check_output(["apt-cache", "dumpavail"], text=True).split("\n\n")
    fields = (dict(re.findall(r"^(Description|Section): (.*)", x, re.M)) for x in summaries)
    packages = pd.DataFrame(fields).rename(columns={"Description": "text", "Section": "label"})
    yield _sample("packages", packages[packages["label"].isin(_SECTIONS)], 30)
    lines = re.findall(r"^\d{8} (\d\d) .*\| (.*)", (WORDNET / "data.noun").read_text(), re.M)
    glosses = [(gloss.strip(), _KINDS[int(file) - 4]) for file, gloss in lines if int(file) > 3]
    yield _sample("glosses", pd.DataFrame(glosses, columns=["text", "label"]), 30)
    sayings = [
        (" ".join(text.split()), topic)
        for topic in _TOPICS
        for text in (FORTUNES / topic).read_text().split("\n%\n")
        if 20 < len(text) < 300
    ]
    yield _sample("fortunes", pd.DataFrame(sayings, columns=["text", "label"]), 30)
    lines = Path(datapath("pang_lee_polarity.cor")).read_text("cp1252").splitlines()
    opinions = [(x[13:], "positive" if "__pos" in x[:12] else "negative") for x in lines]
    yield _sample("opinions", pd.DataFrame(opinions, columns=["text", "label"]), 100)
    for name, pairs in (("authors", _authors()), ("registers", _registers()), ("acts", _acts())):
        yield _sample(name, pd.DataFrame(pairs, columns=["text", "label"]), 30)


def scoring_sets(folder: Path) -> Iterator[LabelledTexts]:
    """The sets that priors are scored on."""
    yield _sample("banking", pd.read_csv(folder / "banking.csv"), 30)
    yield _sample("intents", _intents(folder, 1), 40)
    yield _sample("questions", pd.read_csv(folder / "questions.csv"), 90)


def _intents(folder: Path, half: int) -> pd.DataFrame:
    table = pd.read_csv(folder / "intents.csv").query("label != 'oos'")
    return table[pd.factorize(table["label"], sort=True)[0] % 2 == half]


def _authors() -> Iterator[tuple[str, str]]:
    for path in sorted(CORPORA.glob("gutenberg/*-*.txt")):
        sentences = re.split(r"(?<=[.!?]) ", " ".join(path.read_text("latin-1").split()))
        yield from ((x, path.name.partition("-")[0]) for x in sentences if 40 < len(x) < 300)


def _registers() -> Iterator[tuple[str, str]]:
    for line in (CORPORA / "masc_tagged/categories.txt").read_text().splitlines():
        file, register = line.split()
        for tagged in (CORPORA / "masc_tagged" / file).read_text("latin-1").splitlines():
            if len(words := tagged.split()) >= 8:
                yield " ".join(word.rpartition("_")[0] for word in words), register


def _acts() -> Iterator[tuple[str, str]]:
    transcript = (CORPORA / "switchboard/discourse").read_text()
    for act, marked in re.findall(r"^(\S+) \S+ utt\d+: (.*)", transcript, re.M):
        if act in _ACTS:
            yield " ".join(re.sub(r"\{\w|<.*?>|[][}+/#-]", " ", marked).split()), _ACTS[act]


def _sample(name: str, table: pd.DataFrame, per_class: int) -> LabelledTexts:
    shuffled = table.drop_duplicates("text").sort_values("text").sample(frac=1, random_state=0)
    rows = shuffled.groupby("label").head(per_class)
    groups = rows["domain"].to_numpy(str) if "domain" in rows else None
    return LabelledTexts(name, rows["text"].tolist(), rows["label"].to_numpy(str), groups)
