"""Group means, the scatter about them, and linear algebra for rows that may be few and wide."""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse


def group_means(values: np.ndarray, group: np.ndarray, groups: int = 0) -> np.ndarray:
    """The means (group, column), which are zero for a group without rows."""
    counts = np.bincount(group, minlength=groups)
    places = (group, np.arange(len(group)))
    return sparse.csr_array((1 / counts[group], places), (len(counts), len(group))) @ values


def within(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each row less the mean of its group."""
    return values - group_means(values, group)[group]


def principal_axes(
    rows: np.ndarray, floor: float, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The leading singular values of ``rows``, and their right vectors (feature, axis).

    Axes whose variance is below ``floor`` times the largest are left out. The smaller Gram matrix
    gives them several times sooner than an SVD would.
    """
    wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if wide else rows.T @ rows
    leading = (len(gram) - most, len(gram) - 1) if most and most < len(gram) else None
    squares, axes = linalg.eigh(gram, subset_by_index=leading)
    kept = np.flatnonzero(squares > floor * max(squares[-1], 0))[::-1]
    lengths, axes = np.sqrt(squares[kept]), axes[:, kept]
    return lengths, rows.T @ axes / lengths if wide else axes


def ridge_regression(rows: np.ndarray, targets: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """The coefficients (feature, target). ``rows`` and ``penalty`` may have an axis of tasks."""
    wide = rows.shape[-2] < rows.shape[-1]
    gram = rows @ rows.mT if wide else rows.mT @ rows
    gram += penalty[..., None, None] * np.eye(gram.shape[-1])
    if wide:
        return rows.mT @ np.linalg.solve(gram, targets)
    return np.linalg.solve(gram, rows.mT @ targets)
