"""The HTML report of a classifier."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.diagnostics.calibration import describe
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
class Calibration:
    """Predictions with known classes; ``source`` says which, and ``held_out`` if they are fair."""

    probabilities: np.ndarray
    truth: np.ndarray
    prob: float
    source: str
    held_out: bool


def write_classification_report(
    path: PathLike,
    *,
    title: str,
    facts: dict[str, str],
    idata: xr.DataTree,
    calibration: Calibration,
    galleries: list[Gallery],
    classes: pd.DataFrame,
) -> None:
    """Write the page."""
    write_page(
        path,
        "classification.html",
        idata,
        title=title,
        facts=facts,
        calibration=calibration,
        measures=describe(calibration.probabilities, calibration.truth, calibration.prob),
        diagram=_reliability_png(calibration),
        galleries=galleries,
        classes=classes.dropna(axis="columns", how="all"),
    )


def _reliability_png(calibration: Calibration) -> bytes:
    # Every fit imports this module, and most draw nothing.
    from bayes_transfer.diagnostics.figures import new_figure
    from bayes_transfer.diagnostics.plots import plot_reliability

    figure = new_figure(4.2, 4.2, shown=False)
    plot_reliability(figure.subplots(), calibration.probabilities, calibration.truth)
    return png(figure)
