"""Plots that compare environments, drawn on axes and figures that the caller owns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from bayes_transfer.diagnostics.figures import BLUE, GREY, ORANGE, new_figure, short_label
from bayes_transfer.diagnostics.summaries import interval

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


def plot_by_site(
    figure: Figure,
    own: np.ndarray,
    average: np.ndarray | None,
    terms: Sequence[str],
    sites: Sequence[str],
    role: str,
    across: int,
) -> None:
    """A panel for each term, from draws of the sites' ``own`` effects and of their ``average``."""
    axes = figure.subplots(-(-len(terms) // across), across, sharey=True, squeeze=False).ravel()
    for j, (ax, term) in enumerate(zip(axes, terms, strict=False)):
        ax.axvline(0, color="0.8", linewidth=1)
        ends = [] if average is None else [interval(average[j], 0.9)[1:]]
        bands = [ax.axvspan(*each, color=ORANGE, alpha=0.25, lw=0) for each in ends]
        bars = _intervals(ax, *interval(own[:, j], 0.9, axis=1))
        ax.set_title(short_label(term), fontsize=10)
        ax.set_xlabel("Slope" if average is None else "Effect", fontsize=8)
    for ax in axes[: len(terms) : across]:
        ax.set_ylabel(role.capitalize(), fontsize=8)
    for ax in axes[len(terms) :]:
        ax.remove()
    _name_rows(axes[0], sites)
    labels = [f"in each {role} (90%)", "on average (90%)"][: 1 + len(bands)]
    handles: list = [bars, *bands]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)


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
        _intervals(ax, *(table[name + end].to_numpy(float) for end in ("", "_lower", "_upper")))
        mean, lower, upper = next_site.loc[name]
        if not np.isnan(lower):
            ax.plot([lower, upper], [len(table)] * 2, color=ORANGE, linewidth=3)
            ax.plot(mean, len(table), "D", color=ORANGE)
        ax.set_xlabel("AUC" if name == "auc" else name.replace("_", " ").capitalize(), fontsize=9)
    axes[0].set_ylabel(str(table.index.name or "site").capitalize(), fontsize=9)
    _name_rows(axes[0], names)
    return figure


def plot_profile(
    ax: Axes,
    values: np.ndarray,
    average: np.ndarray,
    new_site: np.ndarray,
    prob: float,
    ticks: Sequence[str] | None,
    classes: Sequence[object] | None,
    role: str,
) -> None:
    """Draws (value x class x draw) as a curve in bands or, with ``ticks``, as intervals."""
    ax.axhline(0, color="0.8", linewidth=1)
    order = np.argsort(values)
    for c, name in enumerate(classes or [None]):
        colour = colormaps["tab10"](c % 10) if classes else BLUE
        shift = 0.5 * (c / (len(classes) - 1) - 0.5) if classes else 0
        x = np.arange(len(values)) + shift if ticks else values[order]
        bands = [] if classes else [(new_site, 0.25, f"at a new {role} ({prob:.0%})")]
        label = short_label(name) if classes else f"on average ({prob:.0%})"
        for drawn, alpha, text in [*bands, (average, 0.55, label)]:
            _, lower, upper = interval(drawn[order, c], prob, axis=1)
            if ticks:
                ax.vlines(x, lower, upper, colour, linewidth=7, alpha=alpha, label=text)
            else:
                ax.fill_between(x, lower, upper, color=colour, alpha=alpha * 0.7, lw=0, label=text)
        ax.plot(x, average[order, c].mean(axis=1), "o" if ticks else "-", color=colour)
    if ticks:
        ax.set_xticks(range(len(ticks)), [*map(short_label, ticks)], rotation=90 * (len(ticks) > 6))
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def _intervals(
    ax: Axes, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> ErrorbarContainer:
    """One above the other."""
    ax.tick_params(labelsize=8)
    ax.locator_params(axis="x", nbins=4)
    ax.spines[["top", "right"]].set_visible(False)
    halves = np.maximum([mean - lower, upper - mean], 0)
    return ax.errorbar(mean, range(len(mean)), xerr=halves, fmt="o", markersize=3.5, color=BLUE)


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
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
        ax.legend(
            lines,
            labels,
            title=legend,
            fontsize=8,
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            frameon=False,
        )
