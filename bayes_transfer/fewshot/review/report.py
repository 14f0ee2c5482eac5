"""The content of a few-shot fit's report: its facts, its evidence and its galleries of images."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.framing import thumbnail
from bayes_transfer.data.images.finding import ImageSet
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.diagnostics.report import Card, Estimate, Evidence, Gallery
from bayes_transfer.diagnostics.validation import validate
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.predictive import Predictive
from bayes_transfer.fewshot.reading import Batch, Labelled
from bayes_transfer.fewshot.review import checks, tables
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.sampling import method_of

# A novelty score is one minus a p-value, so this is the usual 5% level.
NOVELTY_THRESHOLD = 0.95
# A gallery has at most this many images.
_SHOWN = 12


@dataclass(frozen=True)
class Report:
    """It describes a ``batch`` or, without one, the labelled examples.

    ``predictive`` assumes the class frequencies of what is described, and ``own`` those that the
    classifier has without a batch.
    """

    fitted: Fitted
    batch: Batch | None
    predictive: Predictive
    own: Predictive
    prob: float
    rng: np.random.Generator

    @property
    def features(self) -> np.ndarray:
        return self.fitted.arrays.features if self.batch is None else self.batch.values

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.predictive.mean(self.features)

    def facts(self, prior: str, changes: Changes) -> dict[str, str]:
        fitted, arrays, tag = self.fitted, self.fitted.arrays, self.fitted.source.backbone
        facts = {
            "Labelled": f"{len(arrays.labels)} examples of {len(np.unique(arrays.labels))} classes",
            "Features": f"{arrays.features.shape[1]}"
            + (f", from {zoo.card_of(tag) or tag.strip('<>')}" if tag else ""),
            "Prior": fitted.prior._name if fitted.prior else prior,
        }
        if changes:
            changed = [f"the prior of {name}" for name in changes.priors]
            facts["Changed"] = ", ".join(changed + ["the model"] * changes.structural)
        if arrays.unlabelled is not None:
            facts["Unlabelled"] = f"{len(arrays.unlabelled)} examples"
        if arrays.shortcuts is not None:
            facts["Environments"] = ", ".join(fitted.environments)
            facts["Shortcuts discounted"] = str(len(arrays.shortcuts.probability))
        if fitted.old is not None:
            facts["Classes"] = f"{fitted.is_new.sum()} new, beside {(~fitted.is_new).sum()} old"
        return facts | ({"Classified": f"{len(self.batch)} new samples"} if self.batch else {})

    def evidence(self) -> Evidence:
        """The quality on test labels or an audit, else on held-out examples, else in sample."""
        arrays, fair = self.fitted.arrays, True
        if self.batch and (known := self.batch.truth >= 0).any():
            probabilities, truth = self.probabilities[known], self.batch.truth[known]
            source = f"{known.sum()} new samples whose class was given"
        elif len((held_out := checks.held_out(self.fitted, self.own))[0]):
            probabilities, truth = held_out[1], arrays.labels[held_out[0]]
            source = f"{len(truth)} labelled examples, each held out from its class mean in turn"
        else:
            probabilities, truth, fair = self.own.mean(arrays.features), arrays.labels, False
            source = "the examples that the model was fitted to"
        quality = validate(probabilities, truth, self.fitted.classes, self.prob, self.rng)
        return Evidence(probabilities, truth, quality, source, fair)

    def galleries(self) -> list[Gallery]:
        bars = f"; bars are their {100 * self.prob:g}% credible intervals"
        legend = f"Dots are probabilities{bars * method_of(self.fitted.idata).spread}."
        doubtful = self._cards(self._least_certain())
        if self.batch is None:
            text = "The model was fitted to these, so it is surer of them than of new ones."
            own = Gallery("Least certain labelled examples", f"{text} {legend}", doubtful)
            return [own, self._labels_to_check()]

        truth, probabilities = self.batch.truth, self.probabilities
        wrong = np.flatnonzero((truth >= 0) & (probabilities.argmax(axis=1) != truth))
        surest = wrong[np.argsort(-probabilities[wrong].max(axis=1), kind="stable")[:_SHOWN]]
        text = f"The wrong predictions of which the classifier was surest. {legend}"
        galleries = [
            Gallery("Confident mistakes", text, self._cards(surest)),
            Gallery("Least certain predictions", f"Check these first. {legend}", doubtful),
        ]
        novelty = np.zeros(0) if self.fitted.old else self.fitted.novelty_score(self.features)
        if flagged := int((novelty > NOVELTY_THRESHOLD).sum()):
            text = (
                f"{flagged} of {len(novelty)} have a novelty score above {NOVELTY_THRESHOLD}; "
                "about one in twenty would by chance. Their probabilities assume that they belong "
                "to one of the classes. The most unusual come first."
            )
            rows = np.argsort(-novelty, kind="stable")[: min(flagged, _SHOWN)]
            galleries.append(Gallery("Possibly none of the classes", text, self._cards(rows)))
        return [*galleries, self._labels_to_check()]

    def thumbnails(self, labelled: Labelled) -> dict[str, np.ndarray]:
        """JPEGs of the labelled images that a report shows, by row, so that it needs no files.

        Of an earlier fit's images, only those that it kept can remain.
        """
        earlier = labelled.earlier.arrays.thumbnails if labelled.earlier else {}
        shown = {*self._least_certain(), *self._doubted()["position"]}
        kept = {row: jpeg for row, jpeg in earlier.items() if int(row) in shown}
        if isinstance(images := labelled.given, ImageSet):
            first = len(labelled.labels) - len(images)
            for row in sorted(row for row in shown if row >= first):
                jpeg = thumbnail(images.sources[row - first], self.fitted.source.framing)
                kept[str(row)] = np.frombuffer(jpeg, np.uint8)
        return kept

    def _cards(self, rows: np.ndarray) -> list[Card]:
        """Each row's picture, with its three likeliest classes."""
        fitted, batch, names = self.fitted, self.batch, self.fitted.classes.astype(str).tolist()
        samples = batch.samples if batch else fitted.samples
        truth = batch.truth if batch else fitted.arrays.labels
        intervals = self.predictive.interval(self.features[rows], self.prob)
        sizes = credible_sets(intervals[0], self.prob).sum(axis=1).tolist()
        cards = []
        for row, size, parts in zip(rows, sizes, intervals.swapaxes(0, 1), strict=True):
            note = f"{size} class{'es' * (size > 1)} in the {100 * self.prob:g}% set"
            note += f"; labelled {names[truth[row]]}" if truth[row] >= 0 else ""
            top = np.argsort(-parts[0], kind="stable")[:3]
            estimates = [Estimate(names[c], *parts[:, c]) for c in top]
            cards.append(Card(_title(samples[row]), self._picture(row, batch), estimates, note))
        return cards

    def _labels_to_check(self) -> Gallery:
        cards = [
            Card(
                _title(name),
                self._picture(row["position"], None),
                [],
                f"Labelled {row['label']}, but more like {row['suggested']}. "
                f"Chance of a mistake: {row['mistake']:.0%}.",
            )
            for name, row in self._doubted().iterrows()
        ]
        text = (
            "Each was judged by the other labelled examples. Correct any mistakes, and fit again."
        )
        return Gallery("Labels to check", text, cards)

    def _picture(self, row: int, batch: Batch | None) -> bytes | None:
        """The thumbnail of a row of the ``batch`` or, without one, of a labelled example."""
        if batch is None:
            jpeg = self.fitted.arrays.thumbnails.get(str(row))
            return None if jpeg is None else jpeg.tobytes()
        if batch.images is None:
            return None
        return thumbnail(batch.images.sources[row], self.fitted.source.framing)

    def _doubted(self) -> pd.DataFrame:
        """The labelled rows that are flagged, the likeliest mistakes first."""
        if self.fitted.old is not None:
            return pd.DataFrame({"position": []})
        return tables.labels(self.fitted).query("flagged").head(_SHOWN)

    def _least_certain(self) -> np.ndarray:
        return np.argsort(self.probabilities.max(axis=1), kind="stable")[:_SHOWN]


def _title(name: object) -> str:
    return name if isinstance(name, str) else f"sample {name}"
