"""What a few-shot fit says about itself: its tables, and the content of its report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import validation
from bayes_transfer.data.images.finding import ImageSet
from bayes_transfer.diagnostics import report
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.diagnostics.validation import validate
from bayes_transfer.fewshot import checks, mistakes, zoo
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.framing import thumbnail
from bayes_transfer.fewshot.reading import Labelled
from bayes_transfer.inference.sampling import method_of
from bayes_transfer.runtime.files import PathLike

NOVELTY_THRESHOLD = 0.95
_SHOWN = 12
_CLASSES_SHOWN = 3

# `SoftmaxEstimator`, which imports this module.
type Classifier = Any


@dataclass(frozen=True)
class Batch:
    """Samples to report on. ``truth`` holds class positions, and -1 where the class is unknown."""

    table: validation.FeatureTable
    images: ImageSet | None
    truth: np.ndarray
    audit: Any = None

    @classmethod
    def read(cls, clf: Classifier, X: Any, y: Any, audit: Any) -> Batch:
        given = clf._find(X)
        images = given if isinstance(given, ImageSet) else None
        truth = np.full(len(given), -1)
        if audit is not None:
            if clf._state.old is not None:
                raise ValueError("An OnlineClassifier takes no audit. Pass test labels as y.")
            truth = clf._read_audited(given, audit)[1]
            audit = np.where(truth >= 0, clf.classes_.astype(object)[truth], None)
        if y is not None or (audit is None and getattr(given, "labels", None) is not None):
            truth = validation.class_positions(validation.labels_of(given, y), clf.classes_)
        table = clf._read(given)
        return cls(validation.FeatureTable(table.values, table.samples, None), images, truth, audit)


def class_table(clf: Classifier) -> pd.DataFrame:
    """See `FewShotClassifier.summary`."""
    fitted, classes = clf._state, pd.Index(clf.classes_, name="class")
    labels = fitted.arrays.labels
    table = pd.DataFrame({"examples": np.bincount(labels, minlength=len(classes))})
    if fitted.old is not None:
        table = table.assign(new=fitted.is_new).set_axis(classes)
        return table[table["examples"] > 0]
    shares = clf._fixed_frequencies(fitted.classes, labels)
    table["independent"] = fitted.arrays.support.groups.shots(labels).astype(int)
    table["frequency"] = np.nan if shares is None else shares
    rows, probabilities = _held_out(clf)
    measured = {
        "held_out_accuracy": probabilities.argmax(axis=1) == labels[rows],
        "held_out_probability": probabilities[np.arange(len(rows)), labels[rows]],
    }
    by_class = pd.DataFrame(measured, dtype=float).groupby(labels[rows]).mean()
    return table.join(by_class).set_axis(classes)


def label_table(fitted: Fitted) -> pd.DataFrame:
    """See `FewShotClassifier.check_labels`."""
    assert fitted.arrays.support is not None
    mistake, suggested = mistakes.find(fitted.arrays.support)
    columns = {
        "position": np.arange(len(mistake)),
        "label": fitted.classes[fitted.arrays.labels],
        "suggested": pd.Series(fitted.classes[suggested], dtype=object).where(mistake >= 0).values,
        "mistake": mistake,
        "flagged": mistake > mistakes.THRESHOLD,
    }
    table = pd.DataFrame(columns, pd.Index(fitted.samples, name="sample"))
    return table.sort_values("mistake", ascending=False, kind="stable")


def labelled_thumbnails(clf: Classifier, given: Labelled) -> dict[str, np.ndarray]:
    """Thumbnails of the labelled images that a report shows, kept so that it needs no files.

    Of an earlier fit's images, only those that it kept remain.
    """
    fitted, earlier = clf._state, given.earlier.arrays.thumbnails if given.earlier else {}
    images = given.given if isinstance(given.given, ImageSet) else None
    if images is None and not earlier and not clf._changes.structural:
        return {}
    shown = {*_least_certain(_own_probabilities(clf)), *_doubted(fitted)["position"]}
    kept = {row: jpeg for row, jpeg in earlier.items() if int(row) in shown}
    first = len(fitted.samples) - len(images or ())
    for row in sorted(shown):
        if images is not None and row >= first:
            jpeg = thumbnail(images.sources[row - first], fitted.source.framing)
            kept[str(row)] = np.frombuffer(jpeg, np.uint8)
    return kept


def write_report(
    path: PathLike, clf: Classifier, batch: Batch | None, prob: float, precision: float
) -> None:
    """See `FewShotClassifier.report`."""
    fitted: Fitted = clf._state
    own = validation.FeatureTable(fitted.arrays.features, fitted.samples, None)
    shown = batch or Batch(own, None, fitted.arrays.labels)
    probabilities = clf.predict_proba(shown.table) if batch else _own_probabilities(clf)
    evidence = best_evidence(clf, batch, probabilities, prob)
    counts, accepted = None, None
    if batch and fitted.old is None:
        counts = clf.count(batch.table, batch.audit, prob)
        counts["predicted"] = (
            "class",
            np.bincount(probabilities.argmax(axis=1), None, len(clf.classes_)),
        )
        accepted = int(clf.accept(batch.table, precision, batch.audit).sum())
    report.write_classification_report(
        path,
        title="Few-shot classification",
        facts=_facts(clf, batch),
        idata=fitted.idata,
        evidence=evidence,
        counts=counts,
        accepted=None if accepted is None else (accepted, len(shown.table), precision),
        galleries=_galleries(clf, shown, probabilities, prob, batch is not None),
        examples=class_table(clf).filter(["examples", "independent"]),
    )


def _facts(clf: Classifier, batch: Batch | None) -> dict[str, str]:
    fitted: Fitted = clf._state
    arrays, tag = fitted.arrays, fitted.source.backbone
    facts = {
        "Labelled": f"{len(arrays.labels)} examples of {len(np.unique(arrays.labels))} classes",
        "Features": f"{arrays.features.shape[1]}"
        + (f", from {zoo.card_of(tag) or tag.strip('<>')}" if tag else ""),
        "Prior": fitted.prior._name if fitted.prior else str(clf.prior),
    }
    if changes := clf._changes:
        changed = [f"the prior of {name}" for name in changes.priors]
        facts["Changed"] = ", ".join(changed + ["the model"] * changes.structural)
    if arrays.unlabelled is not None:
        facts["Unlabelled"] = f"{len(arrays.unlabelled)} examples"
    if arrays.shortcuts is not None:
        facts["Environments"] = ", ".join(fitted.environments)
        facts["Shortcuts discounted"] = str(len(arrays.shortcuts.probability))
    if fitted.old is not None:
        facts["Classes"] = f"{fitted.is_new.sum()} new, beside {(~fitted.is_new).sum()} old"
    return facts | ({"Classified": f"{len(batch.table)} new samples"} if batch else {})


def best_evidence(
    clf: Classifier, batch: Batch | None, probabilities: np.ndarray, prob: float
) -> report.Evidence:
    """The best at hand: test labels or an audit, else held-out examples, else the fit itself."""
    labels, fair = clf._state.arrays.labels, True
    if batch is not None and (known := batch.truth >= 0).any():
        probabilities, truth = probabilities[known], batch.truth[known]
        source = f"{known.sum()} new samples whose class was given"
    elif len((held_out := _held_out(clf))[0]):
        probabilities, truth = held_out[1], labels[held_out[0]]
        source = f"{len(truth)} labelled examples, each held out from its class mean in turn"
    else:
        probabilities, truth, fair = _own_probabilities(clf), labels, False
        source = "the examples that the model was fitted to"
    quality: xr.Dataset = validate(probabilities, truth, clf.classes_, prob, clf._generator())
    return report.Evidence(probabilities, truth, quality, source, fair)


def _galleries(
    clf: Classifier, shown: Batch, probabilities: np.ndarray, prob: float, new: bool
) -> list[report.Gallery]:
    fitted: Fitted = clf._state

    def kept(row: int) -> bytes | None:
        jpeg = fitted.arrays.thumbnails.get(str(row))
        return None if jpeg is None else jpeg.tobytes()

    def picture(row: int) -> bytes | None:
        return shown.images and thumbnail(shown.images.sources[row], fitted.source.framing)  # type: ignore[return-value]

    def gallery(title: str, text: str, rows: np.ndarray) -> report.Gallery:
        return report.Gallery(
            title, text, _cards(clf, shown, rows, picture if new else kept, prob, new)
        )

    bars = f"; bars are their {100 * prob:g}% credible intervals" * method_of(fitted.idata).spread
    legend, doubtful = f"Dots are probabilities{bars}.", _least_certain(probabilities)
    if not new:
        text = f"The model was fitted to these, so it is surer of them than of new ones. {legend}"
        galleries = [gallery("Least certain labelled examples", text, doubtful)]
    else:
        wrong = np.flatnonzero((shown.truth >= 0) & (probabilities.argmax(axis=1) != shown.truth))
        surest = wrong[np.argsort(-probabilities[wrong].max(axis=1), kind="stable")[:_SHOWN]]
        text = f"The wrong predictions of which the classifier was surest. {legend}"
        galleries = [
            gallery("Confident mistakes", text, surest),
            gallery("Least certain predictions", f"Check these first. {legend}", doubtful),
        ]
        novelty = fitted.novelty_score(shown.table.values) if fitted.old is None else np.zeros(0)
        if flagged := int((novelty > NOVELTY_THRESHOLD).sum()):
            text = (
                f"{flagged} of {len(novelty)} have a novelty score above {NOVELTY_THRESHOLD}; "
                "about one in twenty would by chance. Their probabilities assume that they belong "
                "to one of the classes. The most unusual come first."
            )
            rows = np.argsort(-novelty, kind="stable")[: min(flagged, _SHOWN)]
            galleries.append(gallery("Possibly none of the classes", text, rows))
    cards = [
        report.Card(
            _title(name),
            kept(row["position"]),
            [],
            f"Labelled {row['label']}, but more like {row['suggested']}. "
            f"Chance of a mistake: {row['mistake']:.0%}.",
        )
        for name, row in _doubted(fitted).iterrows()
    ]
    text = "Each was judged by the other labelled examples. Correct any mistakes, and fit again."
    return [*galleries, report.Gallery("Labels to check", text, cards)]


def _cards(
    clf: Classifier,
    samples: Batch,
    rows: np.ndarray,
    picture: Callable[[int], bytes | None],
    prob: float,
    new: bool,
) -> list[report.Card]:
    names, X = [str(name) for name in clf.classes_], samples.table.values
    intervals = clf._predictive(X if new else X[:0]).interval(X[rows], prob)
    sizes = credible_sets(intervals[0], prob).sum(axis=1)
    cards = []
    for i, row in enumerate(rows):
        top = np.argsort(-intervals[0, i], kind="stable")[:_CLASSES_SHOWN]
        name, truth = samples.table.samples[row], samples.truth[row]
        note = f"{sizes[i]} class{'es' * int(sizes[i] > 1)} in the {100 * prob:g}% set" + (
            f"; labelled {names[truth]}" if truth >= 0 else ""
        )
        estimates = [report.Estimate(names[c], *intervals[:, i, c]) for c in top]
        cards.append(report.Card(_title(name), picture(int(row)), estimates, note))
    return cards


def _held_out(clf: Classifier) -> tuple[np.ndarray, np.ndarray]:
    return checks.held_out(clf._state, clf._head, clf._log_frequencies(np.zeros(0)))


def _own_probabilities(clf: Classifier) -> np.ndarray:
    return clf._predictive(np.zeros(0)).mean(clf._state.arrays.features)


def _doubted(fitted: Fitted) -> pd.DataFrame:
    """The labelled rows that are flagged, the likeliest mistakes first."""
    if fitted.arrays.support is None:
        return pd.DataFrame({"position": []})
    return label_table(fitted).query("flagged").head(_SHOWN)


def _least_certain(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(probabilities.max(axis=1), kind="stable")[:_SHOWN]


def _title(name: Any) -> str:
    return name if isinstance(name, str) else f"sample {name}"
