"""A forest plot of the earlier studies above the prior for the next one."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import BLUE, ORANGE, new_figure, short_label

_COLUMNS = 3


def forest(
    intervals: np.ndarray, rows: Sequence[str], elements: Sequence[str], studies: int, prob: float
) -> Figure:
    """``intervals`` is (row, median and ends, element). The rows after ``studies`` are priors.

    The axes fit the studies and the first of those rows. An arrow marks an interval that goes on.
    """
    columns = min(len(elements), _COLUMNS)
    lines = -(-len(elements) // columns)
    figure = new_figure(2.8 + 3 * columns, 0.3 + lines * (0.8 + 0.24 * len(rows)))
    axes = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    colours = ["0.3"] * studies + [BLUE, ORANGE][: len(rows) - studies]
    places = np.arange(len(rows)) + 0.5 * (np.arange(len(rows)) >= studies)
    for ax, element, (median, lower, upper) in zip(axes, elements, intervals.T, strict=False):
        low, high = lower[: studies + 1].min(), upper[: studies + 1].max()
        low, high = low - (high - low) / 2, high + (high - low) / 2
        ax.axvspan(lower[studies], upper[studies], color=BLUE, alpha=0.08, linewidth=0)
        ax.hlines(places, np.maximum(lower, low), np.minimum(upper, high), colours)
        ax.scatter(median, places, 16, colours, zorder=3)
        for beyond, end, arrow in ((lower < low, low, "<"), (upper > high, high, ">")):
            ax.scatter([end] * beyond.sum(), places[beyond], 25, ORANGE, marker=arrow)
        ax.set_xlabel(short_label(element))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(places, [short_label(row) for row in rows])
    axes[0].invert_yaxis()
    for ax in axes[len(elements) :]:
        ax.remove()
    figure.suptitle(f"Medians and {100 * prob:g}% intervals", fontsize="medium")
    return figure
