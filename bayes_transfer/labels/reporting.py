"""Counts as they are shown: in a table, a chart and a page."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.diagnostics.pages import png
from bayes_transfer.diagnostics.summaries import interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A chart shows at most so many of the largest classes side by side, and so many rows.
_PANELS, _ROWS = 12, 60


def summarise(drawn: xr.DataArray, prob: float) -> xr.Dataset:
    """``mean``, ``lower`` and ``upper`` of draws of counts, whose first dimension is the draw."""
    mean, lower, upper = interval(drawn.to_numpy(), prob, whole=True)
    # The quantiles of a very skewed count may not enclose its mean.
    lower, upper = np.minimum(lower, np.floor(mean)), np.maximum(upper, np.ceil(mean))
    parts = {"mean": mean, "lower": lower.astype(int), "upper": upper.astype(int)}
    variables = {name: (drawn.dims[1:], values) for name, values in parts.items()}
    return xr.Dataset(variables, {dim: drawn[dim] for dim in drawn.dims[1:]}, {"prob": prob})


def as_table(counts: xr.Dataset) -> pd.DataFrame:
    """A row for each class, or for each class in each group."""
    return counts.to_dataframe(list(map(str, counts["mean"].dims))).round(1).reset_index()


@dataclass(frozen=True)
class Tally:
    """What a page says of a batch. The counts also hold the numbers ``predicted`` and ``audited``.

    ``accepted`` predictions can go unchecked at the ``precision``; it is None without evidence.
    """

    total: xr.Dataset
    grouped: xr.Dataset | None
    accepted: xr.DataArray | None

    @property
    def table(self) -> pd.DataFrame:
        return as_table(self.total)

    @property
    def by_group(self) -> pd.DataFrame | None:
        return None if self.grouped is None else as_table(self.grouped)

    @property
    def chart(self) -> bytes:
        return png(plot(self.total if self.grouped is None else self.grouped, shown=False))


def plot(counts: xr.Dataset, shown: bool = True) -> Figure:
    """The counts beside the numbers ``predicted``, with a panel for each class if by group."""
    # Every fit imports this module, and most draw nothing, so Matplotlib is imported late.
    from bayes_transfer.diagnostics.figures import BLUE, literal, new_figure, short_label

    dim, whole = "group" if "group" in counts.dims else "class", counts.sizes
    for name, most in ({"class": _PANELS} | {dim: _ROWS}).items():
        sizes = counts["mean"].sum(set(counts.dims) - {name}).to_numpy()
        counts = counts.isel({name: np.sort(np.argsort(-sizes, kind="stable")[:most])})
    panels = [counts.isel({"class": c}) for c in range(counts.sizes["class"])]
    panels, places = panels if dim == "group" else [counts], np.arange(counts.sizes[dim])
    columns, rows = min(len(panels), 4), -(-len(panels) // 4)
    height = 0.7 + rows * (0.7 + 0.22 * len(places))
    figure = new_figure(max(6.5, 1.2 + 2 * columns), height, shown=shown)
    axes = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for ax, own in zip(axes, panels, strict=False):
        label = f"estimate, with {100 * counts.attrs['prob']:g}% interval"
        ends = [own["mean"] - own["lower"], own["upper"] - own["mean"]]
        ax.errorbar(own["mean"], places, xerr=ends, fmt="o", color=BLUE, label=label, clip_on=False)
        ax.plot(own["predicted"], places, "x", color="0.4", label="predicted", clip_on=False)
        ax.set_title(short_label(own["class"].item()) if dim == "group" else "", fontsize=10)
        ax.set(xlim=(0, None), xlabel="Number", ylim=(len(places) - 0.5, -0.5))
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[len(panels) :]:
        ax.remove()
    axes[0].set_yticks(places, [*map(short_label, counts[dim].to_numpy().tolist())])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    audited = counts.attrs["audited"]
    title = f"{audited:,} audited" if audited else "No audit: assumes that there is no other class"
    title += f"; by {literal(counts.attrs['by'])}" if dim == "group" else ""
    figure.suptitle(title + "; the largest only" * (counts.sizes != whole), fontsize=10)
    return figure
