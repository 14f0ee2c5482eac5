"""The picture of a verdict."""

from __future__ import annotations

import textwrap

import pandas as pd
from matplotlib.axes import Axes

from bayes_transfer.diagnostics.figures import new_axes, short_label
from bayes_transfer.runtime.files import printable

_POINTS = 5000


def plot_scatter(data: pd.DataFrame, title: str, ax: Axes | None) -> Axes:
    ax = ax or new_axes(5, 4)
    shown = data.iloc[:: -(-len(data) // _POINTS)]
    ax.scatter(shown.iloc[:, 0], shown.iloc[:, 1], s=8, alpha=0.45, linewidths=0)
    ax.set(xlabel=short_label(data.columns[0]), ylabel=short_label(data.columns[1]))
    ax.set_title(textwrap.fill(printable(title), 50), fontsize="medium", parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
