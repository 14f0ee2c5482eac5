"""Texts and descriptions: quality beside the usual heads and SetFit, and speed on many texts."""

import os
import resource
import tempfile
import time
import warnings
from collections import defaultdict
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import typer

import bayes_transfer as bt
from bayes_transfer.backbones import zoo
from models import image_sets, text_sets
from tests.benchmarks import blind_sets
from tests.benchmarks.quality import cells, peer_probabilities

app = typer.Typer()
QUERIES, SHOWN = 10, ("plain", "names", "shuffled", "default", "ours")


def episode(rng, labels, shots, later=None):
    """The classes, and the labelled and the new rows. Those of a ``later`` occasion are new."""
    classes = np.sort(rng.choice(np.unique(labels), len(shots), replace=False))
    later = np.zeros(len(labels)) if later is None else later
    own = [np.flatnonzero(labels == name) for name in classes]
    own = [rows[np.argsort(later[rows] + rng.random(len(rows)))] for rows in own]
    labelled = np.concatenate([rows[:n] for rows, n in zip(own, shots, strict=True)])
    return classes, labelled, np.concatenate([rows[-QUERIES:] for rows in own])


def compare(name, data, ways, shots, episodes, methods):
    """Print the accuracy, NLL and ECE of each of ``methods(classes, labelled, new)``, pooled."""
    rng, found, truths = np.random.default_rng(1), defaultdict(list), []
    shots = np.resize(shots, min(ways, len(np.unique(data.labels))))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(episodes):
            classes, *rows = episode(rng, data.labels, shots, getattr(data, "later", None))
            for method, probabilities in methods(classes, *rows).items():
                found[method].append(probabilities)
            truths.append(np.searchsorted(classes, data.labels[rows[1]]))
    missed = sum(each.category is bt.ConvergenceWarning for each in caught)
    line = f"{cells(found, np.concatenate(truths), SHOWN)} | {missed} missed checks"
    print(f"{name}, {len(shots)} x {shots[:2]} | {line}", flush=True)


def ours(X, labels, labelled, new, inference, **settings):
    clf = bt.FewShotClassifier(inference=inference, random_state=0, **settings)
    return clf.fit(X[labelled], labels[labelled]).predict_proba(X[new])


def named(classes, shift=0, form="{}"):
    words = [form.format(name.replace("_", " ").replace("-", " ")) for name in classes]
    return dict(zip(classes, np.roll(words, shift).tolist(), strict=True))


@app.command()
def quality(
    texts: Path,
    backbone: str = "minilm",
    ways: int = 20,
    episodes: int = 20,
    inference: str = "auto",
    fitting: bool = False,
    blind: bool = False,
    shots: str = "1,5,0,5 0",
):
    """Without descriptions, with the classes' names, and with each name given to another class.

    The shots "5 0" leave every other class without an example. With --fitting, the sets are those
    that the priors were fitted on, and with --blind those that took no part in the design.
    """
    sets = text_sets.fitting_sets if fitting else text_sets.scoring_sets
    for data in (blind_sets.text_sets if blind else sets)(texts):
        X = bt.extract_features(data.texts, backbone).to_numpy().astype(float)

        def methods(classes, labelled, new, X=X, y=data.labels):
            given = X, y, labelled, new, inference
            found = {"names": ours(*given, backbone=backbone, descriptions=named(classes))}
            if len(set(y[labelled])) < len(classes):
                return found
            found["shuffled"] = ours(*given, backbone=backbone, descriptions=named(classes, 1))
            found["plain"] = ours(*given, backbone=backbone)
            peers = peer_probabilities(X[labelled], np.searchsorted(classes, y[labelled]), X[new])
            return found | peers

        for each in shots.split(","):
            repeats = episodes * max(ways // len(set(data.labels)), 1)
            compare(data.name, data, ways, [*map(int, each.split())], repeats, methods)


@app.command()
def photos(
    images: Path, ways: int = 10, episodes: int = 20, inference: str = "auto", shots: str = "1,5,0"
):
    """SigLIP with and without the classes' names, beside the default backbone."""
    for data in islice(image_sets.scoring_sets(images), 3):
        X, default = (bt.extract_features(data.images, b) for b in ("siglip", zoo.DEFAULT))

        def methods(classes, labelled, new, X=X, default=default, y=data.labels):
            given, form = (y, labelled, new, inference), "a photo of {}"
            found = {
                "names": ours(X, *given, backbone="siglip", descriptions=named(classes, 0, form))
            }
            if len(labelled):
                found["shuffled"] = ours(X, *given, descriptions=named(classes, 1, form))
                found |= {"plain": ours(X, *given), "default": ours(default, *given)}
            return found

        for each in shots.split(","):
            repeats = episodes * max(ways // len(set(data.labels)), 1)
            compare(data.name, data, ways, int(each), repeats, methods)


@app.command()
def setfit(texts: Path, ways: int = 6, shots: int = 8, episodes: int = 2):
    """SetFit at its defaults, on MiniLM. Times are CPU seconds from the texts to the fit."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    for data in text_sets.scoring_sets(texts):
        seconds, X, y = defaultdict(list), np.array(data.texts, object), data.labels

        def methods(classes, labelled, new, seconds=seconds, X=X, y=y):
            rows = {"text": [*X[labelled]], "label": np.searchsorted(classes, y[labelled])}
            model = SetFitModel.from_pretrained(zoo.source_of("minilm"))
            with tempfile.TemporaryDirectory() as folder, empty_cache(folder):
                start = time.process_time()
                clf = bt.FewShotClassifier("minilm", random_state=0).fit(X[labelled], y[labelled])
                middle = time.process_time()
                settings = TrainingArguments(folder, show_progress_bar=False, report_to="none")
                Trainer(model, settings, Dataset.from_dict(rows)).train()
                seconds["ours"].append(middle - start)
                seconds["SetFit"].append(time.process_time() - middle)
            peer = model.predict_proba([*X[new]], as_numpy=True)
            return {"ours": clf.predict_proba(X[new]), "SetFit": peer}

        compare(data.name, data, ways, shots, episodes, methods)
        print("Seconds:", {name: np.round(each, 1).tolist() for name, each in seconds.items()})


def empty_cache(folder):
    return mock.patch.dict(os.environ, BAYES_TRANSFER_CACHE=folder)


@app.command()
def scale(texts: Path, rows: int = 100_000):
    """Classify short texts into 20 classes, then encode them with sentence-transformers."""
    table = pd.read_csv(texts / "intents.csv")
    new = [f"{text} {i // len(table)}" for i, text in enumerate(np.resize(table["text"], rows))]
    labelled = table[table["label"].isin(table["label"].unique()[:20])].groupby("label").head(5)
    with tempfile.TemporaryDirectory() as folder, empty_cache(folder):
        clf = bt.FewShotClassifier("minilm").fit(labelled["text"], labelled["label"])
        start = time.process_time()
        clf.predict_proba(new)
        own = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    from sentence_transformers import SentenceTransformer

    peer, start = SentenceTransformer(zoo.source_of("minilm")), time.process_time()
    peer.encode(new)
    print(f"{own:.0f} s and {peak:.2f} GiB; encoding takes {time.process_time() - start:.0f} s")


if __name__ == "__main__":
    app()
