"""The HTML report: one page with no script and no outside resource. All text in it is escaped."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from bayes_transfer.data.files import PathLike, atomic_write, printable
from bayes_transfer.diagnostics.calibration import describe
from bayes_transfer.diagnostics.plots import plot_reliability
from bayes_transfer.inference.convergence import Convergence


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
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    attrs = idata["posterior"].attrs
    page = environment.get_template("classification.html").render(
        title=title,
        facts=facts,
        method=attrs["inference"],
        check=Convergence.from_attrs(attrs) if attrs["inference"] == "nuts" else None,
        calibration=calibration,
        measures=describe(calibration.probabilities, calibration.truth, calibration.prob),
        diagram=_reliability_png(calibration),
        galleries=galleries,
        classes=classes.dropna(axis="columns", how="all"),
    )
    with atomic_write(path) as scratch:
        scratch.write_text(printable(page), encoding="utf-8")


def _reliability_png(calibration: Calibration) -> bytes:
    figure = Figure(figsize=(4.2, 4.2), layout="constrained")
    plot_reliability(figure.subplots(), calibration.probabilities, calibration.truth)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=170, metadata={"Software": None})
    return buffer.getvalue()
