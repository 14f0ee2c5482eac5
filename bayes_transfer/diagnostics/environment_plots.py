"""Plots that compare environments, drawn on axes and figures that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import BLUE, GREY, ORANGE, short_label

MAX_NAMED = 20


def plot_shares(ax: Axes, table: pd.DataFrame) -> None:
    """A stacked bar for each row of three probabilities: good, indifferent and bad."""
    places, left = np.arange(len(table)), np.zeros(len(table))
    for (name, shares), colour in zip(table.items(), (BLUE, GREY, ORANGE), strict=True):
        ax.barh(places, shares, left=left, color=colour, label=name)
        left = left + shares.to_numpy()
    ax.set_yticks(places, [short_label(name) for name in table.index])
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def plot_by_environment(
    figure: Figure, means: pd.DataFrame, halves: pd.DataFrame, used: pd.Series, across: int
) -> None:
    """A panel for each column: every environment's interval, and the value in ``used``."""
    places, count = np.arange(len(means)), means.shape[1]
    axes = figure.subplots(-(-count // across), across, sharey=True, squeeze=False).ravel()
    for j, ax in enumerate(axes[:count]):
        ax.axvline(0, color="0.8", linewidth=1)
        line = ax.axvline(used.iloc[j], color=ORANGE, linestyle="--")
        bars = ax.errorbar(
            means.iloc[:, j], places, xerr=halves.iloc[:, j], fmt="o", markersize=3.5, color=BLUE
        )
        ax.set_title(short_label(means.columns[j]), fontsize=10)
        ax.set_xlabel("Slope per unit", fontsize=8)
        ax.tick_params(labelsize=8)
        ax.locator_params(axis="x", nbins=4)
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[:count:across]:
        ax.set_ylabel("Environment", fontsize=8)
    for ax in axes[count:]:
        ax.remove()
    named = places[:: -(-len(places) // MAX_NAMED)]
    axes[0].set_yticks(named, [short_label(name) for name in means.index[named]])
    axes[0].set_ylim(len(places) - 0.5, -0.5)
    labels = ["each environment's own slope (90%)", "the slope used to predict"]
    figure.legend([bars, line], labels, loc="outside lower center", ncols=2, frameon=False)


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
        ax.legend(
            lines,
            labels,
            title=legend,
            fontsize=8,
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            frameon=False,
        )
