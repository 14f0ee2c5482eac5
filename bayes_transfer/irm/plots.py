"""Plots of a representation's invariance, and of the solutions of the slides' Theorem 4."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_transfer.data.samples import read_groups, read_numbers
from bayes_transfer.data.validation import positive_integer
from bayes_transfer.diagnostics.figures import new_axes, short_label
from bayes_transfer.runtime.types import ColumnLike

_LEAST_ROWS = 5


def plot_label_given_representation(
    representation: ColumnLike,
    y: ColumnLike,
    environment: ColumnLike,
    *,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """The mean label in bins of a representation, with one curve for each environment.

    The curves coincide if the representation is invariant. Use rows that were not trained on.

    Parameters
    ----------
    representation
        One number per row, such as a regressor's prediction or a classifier's probability.
    y
        A numeric target, or for a class whether each row belongs to it.
    environment
        One label per row.
    bins
        They are shared by all environments, and hold equal numbers of rows in all. A point needs
        five rows, and its bar reaches two standard errors each way.
    """
    values, labels = read_numbers("representation", representation), read_numbers("y", y)
    if values.shape[1] != 1 or labels.shape != values.shape:
        raise ValueError(
            f"representation and y must each hold one number per row; got shapes {values.shape} "
            f"and {labels.shape}. For a classifier, pass one column of predict_proba."
        )
    codes, names = read_groups("environment", environment, len(values))
    edges = np.quantile(values, np.linspace(0, 1, positive_integer("bins", bins) + 1)[1:-1])
    rows = pd.DataFrame({"value": values[:, 0], "label": labels[:, 0]})
    cells = rows.groupby([codes, np.searchsorted(edges, values[:, 0])])
    points = cells.mean().assign(error=2 * cells["label"].sem())[cells.size() >= _LEAST_ROWS]
    if points.empty:
        raise ValueError(f"No bin has {_LEAST_ROWS} rows of one environment. Use fewer bins.")
    ax = ax or new_axes(5, 4)
    for code, curve in points.groupby(level=0):
        name = f"environment {short_label(names[code])}"
        ax.errorbar(curve["value"], curve["label"], curve["error"], marker="o", label=name)
    ax.set(xlabel="Representation", ylabel="Mean label given the representation")
    ax.legend(frameon=False, fontsize=8)
    return ax


def plot_ellipsoids(
    xx: np.ndarray,
    xy: np.ndarray,
    solutions: np.ndarray,
    environments: list[str],
    terms: list[str],
    ax: Axes | None,
) -> Axes:
    """Each environment's ``w @ (xx @ w - xy) = 0``, which runs through zero and its own fit."""
    ax = ax or new_axes(7, 4)
    angle = np.linspace(0, 2 * np.pi, 400)
    for name, moments, products in zip(environments, xx, xy, strict=True):
        variance, axes = np.linalg.eigh(moments)
        if variance[0] <= 1e-14 * np.abs(axes[:, 0]) @ np.abs(moments) @ np.abs(axes[:, 0]):
            raise ValueError(f"The two terms are collinear in {name!r}, which has no ellipse.")
        own = np.linalg.solve(moments, products)
        circle = np.c_[np.cos(angle), np.sin(angle)] * np.sqrt(own @ products / variance)
        (line,) = ax.plot(
            *((own + circle @ axes.T) / 2).T, label=f"environment {short_label(name)}"
        )
        ax.plot(*own, "o", color=line.get_color())
    ax.plot([], [], "o", color="0.5", label="least squares in each")
    ax.plot(*np.linalg.solve(xx.sum(axis=0), xy.sum(axis=0)), "s", color="0.5", label="pooled")
    ax.plot(*np.r_[solutions[1:], [[0, 0]]].T, "kx", label="zero, other solutions")
    ax.plot(*solutions[:1].T, "k*", markersize=14, label="chosen solution")
    ax.set_xlabel(f"Coefficient of {short_label(terms[0])}")
    ax.set_ylabel(f"Coefficient of {short_label(terms[1])}")
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
