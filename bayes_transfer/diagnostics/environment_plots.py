"""Plots that compare environments, drawn on axes and figures that the caller owns."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import BLUE, ORANGE, new_figure, short_label

MAX_NAMED = 20


def plot_forest(
    table: pd.DataFrame, next_site: pd.DataFrame, ideal: Mapping[str, float | None]
) -> Figure:
    """A panel for each measure in ``ideal``, which has the value to mark, if there is one."""
    names = [*table.index, *["next site"] * bool(next_site["lower"].notna().any())]
    figure = new_figure(1.3 + 2 * len(ideal), 1.2 + 0.26 * min(len(names), 2 * MAX_NAMED))
    axes = figure.subplots(1, len(ideal), sharey=True, squeeze=False).ravel()
    for ax, (name, mark) in zip(axes, ideal.items(), strict=True):
        if mark is not None:
            ax.axvline(mark, color="0.7", linewidth=1)
        plot_intervals(ax, *(table[name + end].to_numpy(float) for end in ("", "_lower", "_upper")))
        mean, lower, upper = next_site.loc[name]
        if not np.isnan(lower):
            ax.plot([lower, upper], [len(table)] * 2, color=ORANGE, linewidth=3)
            ax.plot(mean, len(table), "D", color=ORANGE)
        ax.set_xlabel("AUC" if name == "auc" else name.replace("_", " ").capitalize(), fontsize=9)
    axes[0].set_ylabel(str(table.index.name or "site").capitalize(), fontsize=9)
    name_rows(axes[0], names)
    return figure


def legend_above(ax: Axes, columns: int) -> None:
    """Open the top and right of the frame, and put the legend over it."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)


def plot_intervals(
    ax: Axes, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> ErrorbarContainer:
    """One above the other."""
    ax.tick_params(labelsize=8)
    ax.locator_params(axis="x", nbins=4)
    ax.spines[["top", "right"]].set_visible(False)
    halves = np.maximum([mean - lower, upper - mean], 0)
    return ax.errorbar(mean, range(len(mean)), xerr=halves, fmt="o", markersize=3.5, color=BLUE)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    places = np.arange(len(names))[:: -math.ceil(len(names) / MAX_NAMED)]
    ax.set_yticks(places, [short_label(names[place]) for place in places])
    ax.set_ylim(len(names) - 0.5, -0.5)


def plot_calibration_curves(
    ax: Axes, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], points: bool, legend: str
) -> None:
    """Observed against stated probability; a calibrated environment follows the diagonal."""
    ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1)
    named = len(curves) <= MAX_NAMED
    palette = colormaps["tab10" if len(curves) <= 10 else "tab20"]
    lines = [
        ax.plot(*curve, "o-" if points else "-", color=palette(i) if named else (BLUE, 0.25))[0]
        for i, curve in enumerate(curves.values())
    ]
    ax.set(xlim=(0, 1), ylim=(-0.01, 1.01), aspect="equal")
    ax.spines[["top", "right"]].set_visible(False)
    if named:
        labels = [short_label(name) for name in curves]
        place: dict = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
        ax.legend(lines, labels, title=legend, fontsize=8, frameon=False, **place)
