"""Rows split into class means and what varies within the classes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

_MAX_AXES = 512


def group_means(values: np.ndarray, group: np.ndarray, groups: int = 0) -> np.ndarray:
    """(group, column); zero for a group without rows."""
    counts = np.bincount(group, minlength=groups)
    places = (group, np.arange(len(group)))
    return sparse.csr_array((1 / counts[group], places), (len(counts), len(group))) @ values


def within(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each row less the mean of its group."""
    return values - group_means(values, group)[group]


@dataclass(frozen=True)
class Scatter:
    """The leading principal axes of the variation within classes.

    Attributes
    ----------
    means : (class, feature), about their own mean
    left, lengths, right : the singular value decomposition of the rows less their class means
    unit : the mean squared length of those rows
    """

    means: np.ndarray
    left: np.ndarray
    lengths: np.ndarray
    right: np.ndarray
    unit: float

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray) -> Scatter:
        means = group_means(rows, labels)
        residuals = rows - means[labels]
        wide = len(rows) < rows.shape[1]
        squares, axes = linalg.eigh(residuals @ residuals.T if wide else residuals.T @ residuals)
        kept = np.flatnonzero(squares > max(1e-10 * squares[-1], 1e-20))[::-1][:_MAX_AXES]
        lengths, axes = np.sqrt(squares[kept]), axes[:, kept]
        other = (residuals.T if wide else residuals) @ axes / lengths
        left, right = (axes, other) if wide else (other, axes)
        return cls(means - means.mean(axis=0), left, lengths, right, squares.sum() / len(rows))


def levelled(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows whose columns vary more equally within classes, by one in all.

    A shortcut often excites a few features that are otherwise quiet.
    """
    variance = within(rows, labels).var(axis=0)
    scale = variance + variance.mean()
    return rows / np.sqrt(scale * np.sum(variance / scale))
