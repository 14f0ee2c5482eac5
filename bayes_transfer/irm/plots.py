"""The picture behind Theorem 4."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from bayes_transfer.diagnostics.figures import new_axes, short_label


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
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
