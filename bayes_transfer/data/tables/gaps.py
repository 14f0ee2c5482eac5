"""Missing cells under a Gaussian model of the columns, assuming they are missing at random."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_ROWS = 4000
_STEPS = 20


def fit_gaussian(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and precision of roughly standardised columns, by EM on evenly spaced rows.

    The covariance is shrunk towards its diagonal, so collinear columns do no harm.
    """
    X = X[:: -(-len(X) // _ROWS)]
    n, width = X.shape
    shrinkage = 0.001 + width / (width + 4 * n)
    mean, precision = np.zeros(width), np.eye(width)
    for _ in range(_STEPS if np.isnan(X).any() else 1):
        filled, unknown = fill(X, mean, precision), np.zeros((width, width))
        for _, places, covariance in _conditionals(np.isnan(X), precision):
            np.add.at(unknown, (places[:, :, None], places[:, None]), covariance)
        mean = filled.mean(axis=0)
        scatter = ((filled - mean).T @ (filled - mean) + unknown) / n
        diagonal = np.diag(np.maximum(scatter.diagonal(), 1e-3))
        precision = np.linalg.inv((1 - shrinkage) * scatter + shrinkage * diagonal)
    return mean, precision


def fill(X: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """``X`` with each NaN replaced by its expectation given the rest of its row."""
    missing = np.isnan(X)
    if not missing.any():
        return X
    filled = np.where(missing, mean, X)
    for rows, places, covariance in _conditionals(missing, precision):
        pull = np.take_along_axis((filled[rows] - mean) @ precision, places, axis=1)
        filled[rows[:, None], places] -= np.einsum("rij,rj->ri", covariance, pull)
    return filled


def variance(missing: np.ndarray, precision: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The variance of each row's weighted sum that its missing cells leave."""
    total = np.zeros(len(missing))
    for rows, places, covariance in _conditionals(missing, precision):
        total[rows] = np.einsum("ri,rij,rj->r", weights[places], covariance, weights[places])
    return total


def _conditionals(
    missing: np.ndarray, precision: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Batches of rows with equally many gaps: the rows, the gaps' columns, their covariance."""
    gaps = missing.sum(axis=1)
    for size in np.unique(gaps[gaps > 0]):
        alike = np.flatnonzero(gaps == size)
        for rows in np.array_split(alike, -(-len(alike) * size**2 // 2**22)):
            places = np.nonzero(missing[rows])[1].reshape(len(rows), size)
            patterns, which = np.unique(places, axis=0, return_inverse=True)
            covariance = np.linalg.inv(precision[patterns[:, :, None], patterns[:, None]])
            yield rows, places, covariance[which]
