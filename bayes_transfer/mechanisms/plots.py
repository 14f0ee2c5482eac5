"""Plots of a fit of competing experts. Each function returns its figure."""

import math

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import new_figure, short_label


def plot_scores(history: xr.DataArray) -> Figure:
    """Figure 3.14: a panel for each mechanism, and in it a line for each expert."""
    count = history.sizes["mechanism"]
    columns = min(count, 5)
    rows = math.ceil(count / columns)
    figure = new_figure(2.1 * max(columns, 2) + 1.2, max(1.9 * rows + 0.6, 3.2))
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for ax, scores in zip(axes, history.transpose("mechanism", "expert", ...), strict=False):
        for expert, line in enumerate(scores):
            colour, dashes = colormaps["tab10"](expert % 10), ["-", "--", ":"][expert // 10 % 3]
            ax.plot(history["iteration"], line, dashes, color=colour, label=str(expert), lw=1.2)
        ax.set_title(short_label(scores["mechanism"].item()), fontsize=10)
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[count:]:
        ax.set_visible(False)
    axes[0].set_ylim(0, None)
    figure.supxlabel("Iteration", fontsize=10)
    figure.supylabel("Discriminator's score", fontsize=10)
    figure.legend(
        *axes[0].get_legend_handles_labels(),
        title="Expert",
        loc="outside right center",
        ncols=math.ceil(history.sizes["expert"] / 11),
        frameon=False,
        fontsize=8,
    )
    return figure


def plot_assignments(shares: pd.DataFrame) -> Figure:
    """A heat map of ``shares`` (mechanism, expert), with its rows sorted by winning expert."""
    shares = shares.iloc[np.argsort(shares.to_numpy().argmax(1), kind="stable")]
    figure = new_figure(max(0.45 * shares.shape[1], 1.5) + 3, max(0.36 * len(shares), 1.6) + 0.9)
    ax = figure.subplots()
    picture = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        if share >= 0.005:
            colour = "white" if share > 0.6 else "black"
            ax.text(column, row, f"{share:.2f}", ha="center", va="center", color=colour, size=8)
    ax.set_xticks(range(shares.shape[1]))
    ax.set_yticks(range(len(shares)), map(short_label, shares.index))
    ax.set(xlabel="Expert", ylabel=str(shares.index.name).capitalize())
    figure.colorbar(picture, label="Share of images won")
    return figure


def plot_examples(before: np.ndarray, after: np.ndarray, experts: np.ndarray) -> Figure:
    """Figure 3.13: inputs above, and the winning experts' outputs below."""
    figure = new_figure(0.85 * len(before) + 0.4, 2.1)
    axes = figure.subplots(2, len(before), squeeze=False)
    for row, images, label in zip(axes, (before, after), ("Before", "After"), strict=True):
        row[0].set_ylabel(label)
        for ax, image in zip(row, images, strict=True):
            ax.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            ax.set(xticks=[], yticks=[])
    for ax, expert in zip(axes[1], experts, strict=True):
        ax.set_xlabel(f"expert {expert}", fontsize=8)
    return figure
