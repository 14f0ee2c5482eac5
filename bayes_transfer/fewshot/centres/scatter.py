"""Group means, the scatter about them, and linear algebra for rows that may be few and wide."""

import numpy as np
from scipy import linalg, sparse


def group_means(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The means (group, column), which are zero for a group without rows."""
    counts = np.bincount(group)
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


def effective_dimension(rows: np.ndarray, width: int) -> np.ndarray:
    """``tr(S)^2 / tr(S^2)`` of the rows' covariance, drawn towards a usual value if they are few.

    ``tr(S^2)`` is the mean square of the U-centred Gram matrix (Szekely and Rizzo, 2014).
    """
    n, usual, weight = rows.shape[-2], min(25, width), 3
    if n < 4:
        return np.array(usual)
    centred = rows - rows.mean(axis=-2, keepdims=True)
    lengths = np.vecdot(centred, centred)
    total = lengths.sum(axis=-1)
    gram = centred @ centred.mT if n < rows.shape[-1] else centred.mT @ centred
    # Off the diagonal, row i of a centred Gram matrix sums to -lengths[i].
    squares = np.square(gram).sum(axis=(-2, -1)) - np.vecdot(lengths, lengths) * n / (n - 2)
    squares += total**2 / ((n - 1) * (n - 2))
    degrees = n * (n - 3) / 2
    variance = np.where(total > 0, total, 1) / (n - 1)
    concentration = np.maximum(squares, 0) / (2 * degrees) / variance**2
    return np.where(
        total > 0, (degrees + weight) / (degrees * concentration + weight / usual), usual
    )
