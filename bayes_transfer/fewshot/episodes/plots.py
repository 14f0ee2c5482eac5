"""The picture of an evaluation."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import new_figure

_TITLES = {
    "accuracy": "Accuracy",
    "nll": "Negative log likelihood",
    "ece": "Calibration error (ECE)",
}
_MARKERS = "osD^vP"
# A bin of fewer predictions says too little to be drawn.
_LEAST_IN_BIN = 20


def plot_evaluation(results: xr.Dataset, figure: Figure | None = None) -> Figure:
    """A row of panels per number of shots: the measures of `evaluate`, and reliability diagrams."""
    rows, methods = results.sizes["shots"], results.sizes["classifier"]
    figure = figure or new_figure(13, 3)
    figure.set(size_inches=(13, rows * max(3, 0.3 * methods + 1)), layout_engine="constrained")
    colours = [f"C{i}" for i in range(methods)]
    for axes, shots in zip(figure.subplots(rows, 4, squeeze=False), results["shots"], strict=True):
        own = results.sel(shots=shots)
        for ax, (measure, title) in zip(axes, _TITLES.items(), strict=False):
            mean, lower, upper = own[measure].transpose("estimate", ...).to_numpy()
            ax.hlines(np.arange(methods), lower, upper, colours)
            for i, colour in enumerate(colours):
                ax.plot(mean[i], i, _MARKERS[i % len(_MARKERS)], color=colour, markersize=5)
            ax.set(xlabel=title, ylim=(methods - 0.5, -0.5))
            names = own["classifier"].to_numpy() if ax is axes[0] else [""] * methods
            ax.set_yticks(np.arange(methods), names, parse_math=False)
            ax.grid(axis="y", color="0.92")
        task = f"{results.attrs['ways']}-way {int(shots)}-shot"
        axes[0].set_title(f"{task}, 95% intervals", loc="left")
        axes[3].set_title("Reliability", loc="left")
        _plot_reliability(axes[3], own, colours)
        for ax in axes:
            ax.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_reliability(ax: Axes, results: xr.Dataset, colours: list[str]) -> None:
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1)
    for i, colour in enumerate(colours):
        own = results.isel(classifier=i)
        shown = (own["bin_count"] >= _LEAST_IN_BIN).to_numpy()
        points = own["bin_confidence"][shown], own["bin_accuracy"][shown]
        ax.plot(*points, marker=_MARKERS[i % len(_MARKERS)], color=colour, markersize=3, lw=1)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="Confidence", ylabel="Share that was right")
