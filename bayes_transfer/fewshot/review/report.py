"""The HTML report of a few-shot fit: its facts, its evidence and its galleries of samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.backbones import zoo
from bayes_transfer.backbones.features import SampleSet
from bayes_transfer.backbones.framing import thumbnail
from bayes_transfer.data.texts import TextSet
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.diagnostics.calibration import (
    bin_of,
    bins_for,
    credible_sets,
    describe,
    reliability,
    validate,
)
from bayes_transfer.diagnostics.pages import png, write_page
from bayes_transfer.diagnostics.summaries import interval, listed
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.predictive import Predictive
from bayes_transfer.fewshot.reading import Batch, Labelled
from bayes_transfer.fewshot.review import checks, mistakes
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.sampling import method_of
from bayes_transfer.labels.draws import TrueClasses
from bayes_transfer.labels.reporting import Tally
from bayes_transfer.runtime.files import PathLike

# A novelty score is one minus a p-value, so this is the usual 5% level.
NOVELTY_THRESHOLD = 0.95
# A gallery has at most this many samples, and shows so many characters of a text.
_SHOWN, _EXCERPT = 12, 300
# No text in UTF-8 begins as a JPEG file does.
_JPEG = b"\xff\xd8"
UNCHECKED = (
    "No class has two independent examples, so nothing has checked these predictions, which on a "
    "hard task are far too sure. Label more samples, or audit some, before you report them."
)


@dataclass(frozen=True)
class Card:
    """One sample: its ``preview`` if it has one, and some probabilities with their bounds."""

    title: str
    preview: bytes
    estimates: dict[str, np.ndarray]
    note: str

    @property
    def is_image(self) -> bool:
        return self.preview.startswith(_JPEG)


@dataclass(frozen=True)
class Gallery:
    title: str
    text: str
    cards: list[Card]


@dataclass(frozen=True)
class Evidence:
    """The ``quality`` of some predictions, as `validate` gives it.

    ``measures`` are their calibration in words, and ``bins`` their `reliability`. ``source``
    describes the samples, and ``fair`` says that they were held out of the fit. ``chance`` is the
    share of the commonest class.
    """

    quality: xr.Dataset
    measures: dict[str, str]
    bins: pd.DataFrame
    source: str
    fair: bool
    chance: float

    def verdict(self) -> tuple[bool, str]:
        """Whether the classifier can be relied on, and why, in plain words."""
        if not self.fair:
            return False, (
                "How often this classifier is right is unknown: no example could be held out. "
                "Give the report labelled test samples or an audit, or label more examples."
            )
        mean, lower, upper = self.quality["accuracy"].to_numpy()
        chance = self.chance if self.chance < 1 else 1 / self.quality.sizes["class"]
        found = (
            f"It is right about {mean:.0%} of the time ({100 * self.quality.attrs['prob']:g}% "
            f"interval {lower:.0%} to {upper:.0%}), on {self.source}. Always naming one class "
            f"would be right {chance:.0%} of the time."
        )
        if lower <= chance:
            return False, f"Nothing shows that this classifier does better than guessing. {found}"
        excess, least, _ = self.quality["overconfidence"].to_numpy()
        if least > 0.02:
            return False, (
                f"This classifier is too sure of itself: its confidence exceeds its accuracy by "
                f"{100 * excess:.0f} points. {found}"
            )
        return True, f"This classifier tells the classes apart. {found}"


@dataclass(frozen=True)
class Report:
    """It describes a ``batch`` or, without one, the labelled examples.

    ``predictive`` assumes the class frequencies of what is described, and ``own`` those that the
    classifier has without a batch. ``audited`` are the true classes that an audit implies.
    """

    fitted: Fitted
    batch: Batch | None
    predictive: Predictive
    own: Predictive
    prob: float
    rng: np.random.Generator
    audited: TrueClasses | None = None

    @property
    def features(self) -> np.ndarray:
        return self.fitted.arrays.features if self.batch is None else self.batch.values

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.predictive.mean(self.features)

    def write(
        self, path: PathLike, facts: dict[str, str], tally: Tally | None, table: pd.DataFrame
    ) -> None:
        """``table`` is the estimator's summary of its classes."""
        classes = table.filter(["examples", "independent"])
        if evidence := self.evidence():
            tested = evidence.quality["counts"].sum("predicted").to_series().rename("tested")
            classes = pd.concat([classes, tested[tested > 0]], axis=1).fillna(0).astype(int)
            for name in ("recall", "precision") if evidence.fair else ():
                estimates = evidence.quality[name].to_pandas().loc[classes.index]
                classes[name] = estimates.apply(_with_interval, axis=1)
        if "description_share" in table:
            classes["share of its description"] = table["description_share"].map("{:.2f}".format)
        write_page(
            path,
            "classification.html",
            self.fitted.idata,
            title="Few-shot classification",
            facts=facts,
            evidence=evidence,
            verdict=self.verdict(evidence),
            tally=tally,
            galleries=self._galleries(),
            classes=classes,
            diagram=evidence and _reliability_png(evidence.bins),
        )

    def facts(self, prior: str, changes: Changes) -> dict[str, str]:
        fitted, arrays, tag = self.fitted, self.fitted.arrays, self.fitted.source.backbone
        classes = len(np.unique(arrays.labels))
        facts = {
            "Labelled": f"{len(arrays.labels)} examples of {classes} classes",
            "Features": f"{arrays.features.shape[1]}"
            + (f", from {zoo.card_of(tag) or tag.strip('<>')}" if tag else ""),
            "Prior": fitted.prior._name if fitted.prior else prior,
        }
        if changes:
            changed = [f"the prior of {name}" for name in changes.priors]
            facts["Changed"] = ", ".join(changed + ["the model"] * changes.structural)
        if arrays.task.trust is not None:
            trust = float(fitted.idata["posterior"]["trust"].mean())
            facts["Descriptions"] = f"{len(fitted.classes)}, of which about {trust:.0%} are apt"
            if not len(arrays.task.trust.checked):
                facts["Descriptions"] = f"{len(fitted.classes)}, which too few examples can check"
        if arrays.unlabelled is not None:
            facts["Unlabelled"] = f"{len(arrays.unlabelled)} examples"
        if arrays.shortcuts is not None:
            facts["Environments"] = ", ".join(fitted.environments)
            facts["Shortcuts discounted"] = str(len(arrays.shortcuts.probability))
        if fitted.old is not None:
            facts["Classes"] = f"{fitted.is_new.sum()} new, beside {(~fitted.is_new).sum()} old"
        return facts | ({"Classified": f"{len(self.batch)} new samples"} if self.batch else {})

    def verdict(self, evidence: Evidence | None) -> tuple[bool, str]:
        """That of the ``evidence``, unless it leaves out classes that have only a description."""
        if evidence is None:
            return False, UNCHECKED
        sound, text = evidence.verdict()
        unseen = np.delete(self.fitted.classes, self.fitted.arrays.labels)
        if self.fitted.arrays.task.trust is None or self._tested or not len(unseen):
            return sound, text
        return False, f"{text} Nothing has checked the classes without examples: {listed(unseen)}."

    @property
    def _tested(self) -> bool:
        return self.batch is not None and bool((self.batch.truth >= 0).any())

    def evidence(self) -> Evidence | None:
        """The quality on test labels or an audit, else on held-out examples, else in sample."""
        arrays, fair = self.fitted.arrays, True
        if self.batch and self._tested:
            known = self.batch.truth >= 0
            probabilities, truth = self.probabilities[known], self.batch.truth[known]
            source = f"{known.sum()} new samples whose class was given"
        elif not len(arrays.labels):
            return None
        elif len((held_out := checks.held_out(self.fitted, self.own))[0]):
            probabilities, truth = held_out[1], arrays.labels[held_out[0]]
            source = f"{len(truth)} labelled examples, each held out from its class mean in turn"
        else:
            probabilities, truth, fair = self.own.mean(arrays.features), arrays.labels, False
            source = "the examples that the model was fitted to"
        quality = validate(probabilities, truth, self.fitted.classes, self.prob, self.rng)
        if self.audited is not None:
            return self._audited_evidence(self.audited, quality)
        bins = reliability(probabilities, truth, bins_for(len(truth)))
        chance = np.bincount(truth).max() / len(truth)
        return Evidence(
            quality, describe(probabilities, truth, self.prob), bins, source, fair, chance
        )

    def _audited_evidence(self, true: TrueClasses, quality: xr.Dataset) -> Evidence:
        """That of the whole batch, from the draws of its true classes.

        An audit may be stratified, or name other classes, so its own shares would mislead.
        """
        guess, confidence = self.probabilities.argmax(axis=1), self.probabilities.max(axis=1)
        audited, classes = len(true.batch.audit.rows), len(self.fitted.classes)
        drawn = true.quality(guess)
        drawn["overconfidence"] = confidence.mean() - drawn["accuracy"]
        for name, values in drawn.items():
            ends = interval(values, self.prob).T
            quality[name][:] = ends if ends.ndim == 1 else ends[:classes]

        sets = credible_sets(self.probabilities, self.prob)
        sets = np.pad(sets, [(0, 0), (0, true.shape[1] - classes)])
        member = pd.get_dummies(bin_of(confidence, bins_for(audited))).to_numpy(float)
        hits = covered = np.zeros(1)
        for part, rows, _ in true.parts():
            hits = hits + (rows == guess[part]) @ member[part]
            covered = covered + np.take_along_axis(sets[part].T, rows, axis=0).sum(axis=1)
        count = member.sum(axis=0)
        bins = pd.DataFrame(interval(hits / count, 0.9).T, columns=["accuracy", "lower", "upper"])
        bins = bins.assign(confidence=confidence @ member / count, count=count.astype(int))

        share = "{:.1%} ({:.1%} to {:.1%})".format
        coverage = interval(covered / len(guess), self.prob)
        measures = {
            "Accuracy": share(*quality["accuracy"].to_numpy()),
            "Mean confidence": f"{confidence.mean():.1%}",
            f"{100 * self.prob:g}% sets hold the true class": share(*coverage),
            "Mean classes in a set": f"{sets.sum(axis=1).mean():.1f}",
        }
        source = f"the batch, as its {audited} audited samples show it"
        return Evidence(
            quality, measures, bins, source, True, true.probabilities.mean(axis=0).max()
        )

    def _galleries(self) -> list[Gallery]:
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
        """Previews of the examples that a report shows, by row, so that it needs no files.

        Of an earlier fit's examples, only those that it kept can remain.
        """
        earlier = labelled.earlier.arrays.thumbnails if labelled.earlier else {}
        shown = {*self._least_certain(), *self._doubted()["position"]}
        kept = {row: jpeg for row, jpeg in earlier.items() if int(row) in shown}
        if not isinstance(given := labelled.given, FeatureTable):
            first = len(labelled.labels) - len(given)
            for row in sorted(row for row in shown if row >= first):
                kept[str(row)] = np.frombuffer(self._preview_of(given, row - first), np.uint8)
        return kept

    def _cards(self, rows: np.ndarray) -> list[Card]:
        """Each row's preview, with its three likeliest classes."""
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
            estimates = {names[c]: parts[:, c] for c in top}
            cards.append(Card(_title(samples[row]), self._preview(row, batch), estimates, note))
        return cards

    def _labels_to_check(self) -> Gallery:
        cards = [
            Card(
                _title(name),
                self._preview(row["position"], None),
                {},
                f"Labelled {row['label']}, but more like {row['suggested']}. "
                f"Chance of a mistake: {row['mistake']:.0%}.",
            )
            for name, row in self._doubted().iterrows()
        ]
        text = (
            "Each was judged by the other labelled examples. Correct any mistakes, and fit again."
        )
        return Gallery("Labels to check", text, cards)

    def _preview(self, row: int, batch: Batch | None) -> bytes:
        """That of a row of the ``batch`` or, without one, of a labelled example."""
        if batch is None:
            return self.fitted.arrays.thumbnails.get(str(row), np.zeros(0)).tobytes()
        return b"" if batch.given is None else self._preview_of(batch.given, row)

    def _preview_of(self, given: SampleSet, row: int) -> bytes:
        if isinstance(given, TextSet):
            text = given.sources[row]
            return (text[:_EXCERPT] + "…" * (len(text) > _EXCERPT)).encode()
        return thumbnail(given.sources[row], self.fitted.source.framing)

    def _doubted(self) -> pd.DataFrame:
        """The labelled rows that are flagged, the likeliest mistakes first."""
        if self.fitted.old is not None:
            return pd.DataFrame({"position": []})
        return mistakes.table(self.fitted).query("flagged").head(_SHOWN)

    def _least_certain(self) -> np.ndarray:
        return np.argsort(self.probabilities.max(axis=1), kind="stable")[:_SHOWN]


def _title(name: object) -> str:
    return name if isinstance(name, str) else f"sample {name}"


def _with_interval(estimate: pd.Series) -> str:
    return "none" if estimate.isna().any() else "{:.2f} ({:.2f} to {:.2f})".format(*estimate)


def _reliability_png(table: pd.DataFrame) -> bytes:
    """Accuracy against confidence. A calibrated classifier follows the diagonal."""
    # Every fit imports this module, and most draw nothing, so Matplotlib is imported late.
    from bayes_transfer.diagnostics.figures import BLUE, new_axes

    ax, confidence = new_axes(4.2, 4.2, shown=False), table["confidence"]
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
    ax.vlines(confidence, table["lower"], table["upper"], BLUE, alpha=0.45, label="90% interval")
    ax.plot(confidence, table["accuracy"], "o", color=BLUE, label="accuracy (samples)")
    for count, x, y in zip(table["count"], confidence, table["accuracy"], strict=True):
        ax.annotate(count, (x, y), (5, -9), textcoords="offset points", fontsize=8, color="0.3")
    ax.set(
        xlim=(0, 1.04),
        ylim=(-0.04, 1.04),
        xlabel="Probability given to the predicted class",
        ylabel="Share of predictions that were right",
        aspect="equal",
    )
    ax.legend(loc="upper left", frameon=False, fontsize=8)
    return png(ax.figure)
