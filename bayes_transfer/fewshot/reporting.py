"""What a few-shot fit says about itself: the table of classes and the content of its report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_transfer.data.decoding import thumbnail
from bayes_transfer.data.files import PathLike
from bayes_transfer.data.images import ImageSet
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.diagnostics import report
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.saving import Fitted

NOVELTY_THRESHOLD = 0.95
_SHOWN = 12
_CLASSES_SHOWN = 3


@dataclass(frozen=True)
class NewSamples:
    """Samples to report on; ``truth`` holds class positions, and -1 where the class is unknown."""

    table: FeatureTable
    images: ImageSet | None
    truth: np.ndarray


def class_table(posterior: Posterior, classes: np.ndarray) -> pd.DataFrame:
    """See `FewShotClassifier.summary`."""
    labels, held_out = posterior.task.support.labels, _held_out(posterior)
    table = pd.DataFrame({"examples": np.bincount(labels), "frequency": posterior.frequencies})
    probabilities, truth = posterior.held_out_probabilities()[held_out], labels[held_out]
    checks = {
        "held_out_accuracy": probabilities.argmax(axis=1) == truth,
        "held_out_probability": probabilities[np.arange(len(truth)), truth],
    }
    table = table.join(pd.DataFrame(checks, dtype=float).groupby(truth).mean())
    return table.set_axis(pd.Index(classes, name="class"))


def labelled_thumbnails(
    posterior: Posterior, features: np.ndarray, images: ImageSet | None
) -> dict[int, bytes]:
    """Thumbnails of the least certain labelled images, kept so that a report needs no files."""
    if images is None:
        return {}
    rows = _least_certain(posterior.probabilities(features))
    return {int(row): thumbnail(images.sources[row]) for row in rows}


def write_report(
    path: PathLike, fitted: Fitted, backbone: str, new: NewSamples | None, prob: float
) -> None:
    """See `FewShotClassifier.report`."""
    posterior, labels = fitted.posterior, fitted.posterior.task.support.labels
    facts = {
        "Labelled": f"{len(labels)} examples of {len(fitted.classes)} classes",
        "Features": f"{fitted.features.shape[1]}"
        + ("" if backbone == "None" else f", from {backbone}"),
        "Prior": "hierarchical" if posterior.task.hierarchical else "isotropic Gaussian",
    }
    if new is None:
        samples = posterior.idata["observed_data"]["example"].to_numpy()
        shown = NewSamples(FeatureTable(fitted.features, samples, None), None, labels)
    else:
        shown = new
    probabilities = posterior.probabilities(shown.table.values)

    def picture(row: int) -> bytes | None:
        if new is None:
            return fitted.thumbnails.get(row)
        return None if new.images is None else thumbnail(new.images.sources[row])

    def gallery(title: str, text: str, rows: np.ndarray) -> report.Gallery:
        return report.Gallery(title, text, _cards(fitted, shown, rows, picture, prob))

    bars = "Dots are probabilities" + (
        "."
        if posterior.method == "map"
        else f"; bars are their {100 * prob:g}% credible intervals."
    )
    if new is None:
        text = f"The model was fitted to these, so it is surer of them than of new ones. {bars}"
        galleries = [
            gallery("Least certain labelled examples", text, _least_certain(probabilities))
        ]
    else:
        galleries = [
            gallery(
                "Least certain predictions",
                f"Check these first. {bars}",
                _least_certain(probabilities),
            )
        ]
        novelty = posterior.novelty(new.table.values)
        flagged = int((novelty > NOVELTY_THRESHOLD).sum())
        facts["Classified"] = f"{len(novelty)} new samples"
        if flagged:
            text = (
                f"{flagged} of {len(novelty)} have a novelty score above {NOVELTY_THRESHOLD}; "
                "about one in twenty would by chance. Their probabilities assume that they belong "
                "to one of the classes. The most unusual come first."
            )
            rows = np.argsort(-novelty, kind="stable")[: min(flagged, _SHOWN)]
            galleries.append(gallery("Possibly none of the classes", text, rows))

    report.write_classification_report(
        path,
        title="Few-shot classification",
        facts=facts,
        idata=posterior.idata,
        calibration=_calibration(fitted, new, probabilities, prob),
        galleries=galleries,
        classes=class_table(posterior, fitted.classes),
    )


def _held_out(posterior: Posterior) -> np.ndarray:
    return posterior.task.support.held_out & posterior.task.hierarchical


def _least_certain(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(probabilities.max(axis=1), kind="stable")[:_SHOWN]


def _calibration(
    fitted: Fitted, new: NewSamples | None, probabilities: np.ndarray, prob: float
) -> report.Calibration:
    """Use the best evidence at hand: test labels, else held-out examples, else the fit itself."""
    posterior, labels = fitted.posterior, fitted.posterior.task.support.labels
    if new is not None and (known := new.truth >= 0).any():
        source = f"Measured on {known.sum()} new samples whose class was given."
        return report.Calibration(probabilities[known], new.truth[known], prob, source, True)
    if (rows := _held_out(posterior)).any():
        source = (
            f"Measured on {rows.sum()} labelled examples, each held out from its class mean in "
            "turn. The temperature was inferred from the same examples."
        )
        return report.Calibration(
            posterior.held_out_probabilities()[rows], labels[rows], prob, source, True
        )
    source = (
        "No example could be held out, so this shows the examples that the model was fitted to. "
        "It says nothing about new ones: to measure that, pass labelled test images to the report."
    )
    return report.Calibration(posterior.probabilities(fitted.features), labels, prob, source, False)


def _cards(
    fitted: Fitted,
    samples: NewSamples,
    rows: np.ndarray,
    picture: Callable[[int], bytes | None],
    prob: float,
) -> list[report.Card]:
    names = [str(name) for name in fitted.classes]
    intervals = fitted.posterior.interval(samples.table.values[rows], prob)
    sizes = credible_sets(intervals[0], prob).sum(axis=1)
    cards = []
    for i, row in enumerate(rows):
        top = np.argsort(-intervals[0, i], kind="stable")[:_CLASSES_SHOWN]
        name, truth = samples.table.samples[row], samples.truth[row]
        note = f"{sizes[i]} in the {100 * prob:g}% set" + (
            f"; labelled {names[truth]}" if truth >= 0 else ""
        )
        estimates = [report.Estimate(names[c], *intervals[:, i, c]) for c in top]
        title = name if isinstance(name, str) else f"sample {name}"
        cards.append(report.Card(title, picture(int(row)), estimates, note))
    return cards
