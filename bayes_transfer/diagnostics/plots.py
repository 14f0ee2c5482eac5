"""Plots, drawn on axes that the caller owns."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from bayes_transfer.diagnostics.calibration import bins_for, reliability
from bayes_transfer.diagnostics.figures import BLUE


def plot_reliability(ax: Axes, probabilities: np.ndarray, truth: np.ndarray) -> None:
    """Accuracy against confidence; a calibrated classifier follows the diagonal."""
    table = reliability(probabilities, truth, bins_for(len(truth)))
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
    ax.vlines(
        table["confidence"],
        table["lower"],
        table["upper"],
        color=BLUE,
        alpha=0.45,
        label="90% interval",
    )
    ax.plot(table["confidence"], table["accuracy"], "o", color=BLUE, label="observed (count)")
    for row in table.to_dict("records"):
        place = (row["confidence"], row["accuracy"])
        ax.annotate(
            row["count"], place, (5, -9), textcoords="offset points", fontsize=8, color="0.3"
        )
    ax.set(
        xlim=(0, 1.04),
        ylim=(-0.04, 1.04),
        xlabel="Probability given to the predicted class",
        ylabel="Share of predictions that were right",
        aspect="equal",
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="upper left", frameon=False, fontsize=8)
