"""What a few-shot fit says about itself: the table of classes and the content of its report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_transfer.data.images.decoding import thumbnail
from bayes_transfer.data.images.finding import ImageSet
from bayes_transfer.data.validation import FeatureTable
from bayes_transfer.diagnostics import report
from bayes_transfer.diagnostics.calibration import credible_sets
from bayes_transfer.fewshot import mistakes
from bayes_transfer.fewshot.extended import ExtendedPosterior
from bayes_transfer.fewshot.posterior import Posterior
from bayes_transfer.fewshot.saving import Fitted
from bayes_transfer.fewshot.task_posterior import TaskPosterior
from bayes_transfer.fewshot.weights.posterior import WeightPosterior
from bayes_transfer.runtime.files import PathLike

NOVELTY_THRESHOLD = 0.95
_SHOWN = 12
_CLASSES_SHOWN = 3


@dataclass(frozen=True)
class NewSamples:
    """Samples to report on; ``truth`` holds class positions, and -1 where the class is unknown."""

    table: FeatureTable
    images: ImageSet | None
    truth: np.ndarray


def class_table(fitted: Fitted) -> pd.DataFrame:
    """See `FewShotClassifier.summary`."""
    posterior, classes = fitted.posterior, pd.Index(fitted.classes, name="class")
    table = pd.DataFrame({"examples": np.bincount(fitted.labels, minlength=len(classes))})
    if isinstance(posterior, ExtendedPosterior):
        table = table.assign(new=posterior.is_new).set_axis(classes)
        return table[table["examples"] > 0]
    rows, probabilities = posterior.held_out_probabilities()
    truth = fitted.labels[rows]
    checks = {
        "held_out_accuracy": probabilities.argmax(axis=1) == truth,
        "held_out_probability": probabilities[np.arange(len(truth)), truth],
    }
    table = table.assign(frequency=posterior.frequencies)
    return table.join(pd.DataFrame(checks, dtype=float).groupby(truth).mean()).set_axis(classes)


def label_table(fitted: Fitted) -> pd.DataFrame:
    """See `FewShotClassifier.check_labels`."""
    assert fitted.support is not None
    mistake, suggested = mistakes.find(fitted.support)
    columns = {
        "position": np.arange(len(mistake)),
        "label": fitted.classes[fitted.labels],
        "suggested": pd.Series(fitted.classes[suggested], dtype=object).where(mistake >= 0).values,
        "mistake": mistake,
        "flagged": mistake > mistakes.THRESHOLD,
    }
    table = pd.DataFrame(columns, pd.Index(fitted.samples, name="sample"))
    return table.sort_values("mistake", ascending=False, kind="stable")


def labelled_thumbnails(fitted: Fitted, images: ImageSet | None) -> dict[int, bytes]:
    """Thumbnails of the labelled images that a report shows, kept so that it needs no files.

    ``images`` are the last of the labelled rows; for the others, only those that were kept remain.
    """
    if images is None and not fitted.thumbnails:
        return {}
    shown = {*_least_certain(fitted.posterior.probabilities(fitted.features)), *_doubted(fitted)}
    first = len(fitted.features) - len(images or ())
    kept = {row: jpeg for row, jpeg in fitted.thumbnails.items() if row in shown}
    if images is not None:
        kept |= {int(r): thumbnail(images.sources[r - first]) for r in sorted(shown) if r >= first}
    return kept


def write_report(
    path: PathLike, fitted: Fitted, backbone: str, new: NewSamples | None, prob: float
) -> None:
    """See `FewShotClassifier.report`."""
    posterior, labels = fitted.posterior, fitted.labels
    facts = {
        "Labelled": f"{len(labels)} examples of {len(np.unique(labels))} classes",
        "Features": f"{fitted.features.shape[1]}"
        + ("" if backbone == "None" else f", from {backbone}"),
        "Prior": _prior_name(posterior),
    }
    if fitted.unlabelled is not None and len(fitted.unlabelled):
        facts["Unlabelled"] = f"{len(fitted.unlabelled)} examples"
    if fitted.shortcuts is not None:
        facts["Environments"] = ", ".join(fitted.environments)
        facts["Shortcuts discounted"] = str(len(fitted.shortcuts.probability))
    if isinstance(posterior, ExtendedPosterior):
        facts["Classes"] = f"{posterior.is_new.sum()} new, beside {(~posterior.is_new).sum()} old"
    if new is None:
        shown = NewSamples(FeatureTable(fitted.features, fitted.samples, None), None, labels)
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
        novelty = fitted.novelty_score(new.table.values) if fitted.novelty else np.zeros(0)
        flagged = int((novelty > NOVELTY_THRESHOLD).sum())
        facts["Classified"] = f"{len(new.table)} new samples"
        if flagged:
            text = (
                f"{flagged} of {len(novelty)} have a novelty score above {NOVELTY_THRESHOLD}; "
                "about one in twenty would by chance. Their probabilities assume that they belong "
                "to one of the classes. The most unusual come first."
            )
            rows = np.argsort(-novelty, kind="stable")[: min(flagged, _SHOWN)]
            galleries.append(gallery("Possibly none of the classes", text, rows))
    if len(_doubted(fitted)):
        galleries.append(_doubted_gallery(fitted))

    report.write_classification_report(
        path,
        title="Few-shot classification",
        facts=facts,
        idata=posterior.idata,
        calibration=_calibration(fitted, new, probabilities, prob),
        galleries=galleries,
        classes=class_table(fitted),
    )


def _prior_name(posterior: Posterior) -> str:
    if isinstance(posterior, TaskPosterior):
        return "hierarchical" if posterior.task.hierarchical else "isotropic Gaussian"
    assert isinstance(posterior, WeightPosterior)
    return posterior.prior._name


def _doubted(fitted: Fitted) -> np.ndarray:
    """The labelled rows that are flagged, the likeliest mistakes first."""
    if fitted.support is None:
        return np.zeros(0, int)
    return label_table(fitted).query("flagged")["position"].to_numpy()[:_SHOWN]


def _doubted_gallery(fitted: Fitted) -> report.Gallery:
    cards = [
        report.Card(
            name if isinstance(name, str) else f"sample {name}",
            fitted.thumbnails.get(row["position"]),
            [],
            f"Labelled {row['label']}, but more like {row['suggested']}. "
            f"Chance of a mistake: {row['mistake']:.0%}.",
        )
        for name, row in label_table(fitted).query("flagged").head(_SHOWN).iterrows()
    ]
    text = "Each was judged by the other labelled examples. Correct any mistakes, and fit again."
    return report.Gallery("Labels to check", text, cards)


def _least_certain(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(probabilities.max(axis=1), kind="stable")[:_SHOWN]


def _calibration(
    fitted: Fitted, new: NewSamples | None, probabilities: np.ndarray, prob: float
) -> report.Calibration:
    """Use the best evidence at hand: test labels, else held-out examples, else the fit itself."""
    posterior, labels = fitted.posterior, fitted.labels
    if new is not None and (known := new.truth >= 0).any():
        source = f"Measured on {known.sum()} new samples whose class was given."
        return report.Calibration(probabilities[known], new.truth[known], prob, source, True)
    rows, held_out = posterior.held_out_probabilities()
    if len(rows):
        source = (
            f"Measured on {len(rows)} labelled examples, each held out from its class mean in "
            "turn. The temperature was inferred from the same examples."
        )
        return report.Calibration(held_out, labels[rows], prob, source, True)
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
        note = f"{sizes[i]} class{'es' * int(sizes[i] > 1)} in the {100 * prob:g}% set" + (
            f"; labelled {names[truth]}" if truth >= 0 else ""
        )
        estimates = [report.Estimate(names[c], *intervals[:, i, c]) for c in top]
        title = name if isinstance(name, str) else f"sample {name}"
        cards.append(report.Card(title, picture(int(row)), estimates, note))
    return cards
