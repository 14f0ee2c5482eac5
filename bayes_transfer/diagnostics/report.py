"""The HTML report of a classifier."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.diagnostics.calibration import bins_for, describe, reliability
from bayes_transfer.diagnostics.pages import png, write_page
from bayes_transfer.runtime.files import PathLike


@dataclass(frozen=True)
class Estimate:
    """A class's probability and its credible interval."""

    name: str
    mean: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Card:
    """One sample, with a JPEG thumbnail if it is an image."""

    title: str
    jpeg: bytes | None
    estimates: list[Estimate]
    note: str


@dataclass(frozen=True)
class Gallery:
    title: str
    text: str
    cards: list[Card]


@dataclass(frozen=True)
class Evidence:
    """Predictions with known classes, and the ``quality`` that `validate` finds in them.

    ``source`` describes the samples in words. ``fair`` says that they were held out of the fit.
    """

    probabilities: np.ndarray
    truth: np.ndarray
    quality: xr.Dataset
    source: str
    fair: bool

    def verdict(self) -> tuple[bool, str]:
        """Whether the classifier can be relied on, and why, in plain words."""
        if not self.fair:
            return False, (
                "How often this classifier is right is unknown: no example could be held out. "
                "Give the report labelled test images or an audit, or label more examples."
            )
        mean, lower, upper = self.quality["accuracy"].to_numpy()
        chance = np.bincount(self.truth).max() / len(self.truth)
        chance = chance if chance < 1 else 1 / self.probabilities.shape[1]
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


def write_classification_report(
    path: PathLike,
    *,
    title: str,
    facts: dict[str, str],
    idata: xr.DataTree,
    evidence: Evidence,
    counts: xr.Dataset | None,
    accepted: tuple[int, int, float] | None,
    galleries: list[Gallery],
    examples: pd.DataFrame,
) -> None:
    """``accepted`` is (samples that need no check, all samples, the precision of the former)."""
    quality = evidence.quality
    tested = quality["counts"].sum("predicted").to_series()
    classes = (
        pd.concat([examples, tested[tested > 0].rename("tested")], axis=1).fillna(0).astype(int)
    )
    for name in ("recall", "precision") if evidence.fair else ():
        classes[name] = quality[name].to_pandas().loc[classes.index].apply(_with_interval, axis=1)
    write_page(
        path,
        "classification.html",
        idata,
        title=title,
        facts=facts,
        evidence=evidence,
        counts=counts and counts.to_dataframe(),
        count_notes=counts and counts.attrs,
        accepted=accepted,
        measures=describe(evidence.probabilities, evidence.truth, quality.attrs["prob"]),
        diagram=_reliability_png(evidence),
        galleries=galleries,
        classes=classes,
    )


def _with_interval(estimate: pd.Series) -> str:
    return "none" if estimate.isna().any() else "{:.2f} ({:.2f} to {:.2f})".format(*estimate)


def _reliability_png(evidence: Evidence) -> bytes:
    """Accuracy against confidence. A calibrated classifier follows the diagonal."""
    # Every fit imports this module, and most draw nothing, so Matplotlib is imported late.
    from bayes_transfer.diagnostics.figures import BLUE, new_axes

    table = reliability(evidence.probabilities, evidence.truth, bins_for(len(evidence.truth)))
    ax, confidence = new_axes(4.2, 4.2, shown=False), table["confidence"]
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
    ax.vlines(confidence, table["lower"], table["upper"], BLUE, alpha=0.45, label="90% interval")
    ax.plot(confidence, table["accuracy"], "o", color=BLUE, label="observed (count)")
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
