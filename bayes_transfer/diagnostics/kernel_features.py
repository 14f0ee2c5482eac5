"""A low-rank factor of a Gaussian kernel matrix, so that the full matrix is never formed."""

from __future__ import annotations

import numpy as np
from scipy.constants import golden
from scipy.spatial.distance import pdist

_BANDWIDTH_ROWS = 500
_TOLERANCE = 1e-9
# The factor's rank is limited so that rows x rank² stays below this many operations.
_WORK = 4e9
_LEAST_RANK = 50


def median_distance(values: np.ndarray) -> float:
    """The median distance between unequal rows, among at most 500 evenly ranked ones."""
    if len(values) > _BANDWIDTH_ROWS:
        places = (np.arange(_BANDWIDTH_ROWS) + 0.5) * len(values) / _BANDWIDTH_ROWS
        values = values[np.argsort(values[:, 0])[places.astype(int)]]
    distances = pdist(values)
    distances = distances[distances > 0]
    return float(np.median(distances)) if distances.size else 1.0


def gaussian_features(values: np.ndarray, bandwidth: float) -> np.ndarray:
    """``F`` (row, feature) with ``F F' = exp(-distance² / (2 bandwidth²))``.

    This is a partial Cholesky factor. Each pivot is picked in proportion to what is left of the
    diagonal, along a golden-ratio sequence: always taking the largest would spend the pivots on
    outliers. It stops when the mean error on the diagonal is below 1e-9, which takes a few dozen
    pivots for one column, or at a rank that bounds the work (1,587 rows: all; 100,000 rows: 200).
    """
    n = len(values)
    columns = np.ascontiguousarray((values - values.mean(axis=0)).T / (bandwidth * 2**0.5))
    factor = np.empty((min(n, max(_LEAST_RANK, int((_WORK / n) ** 0.5))), n))
    left = np.ones(n)
    for rank in range(len(factor)):
        cumulative = left.cumsum()
        if cumulative[-1] <= _TOLERANCE * n:
            return factor[:rank].T
        pivot = np.searchsorted(cumulative, (rank + 1) * golden % 1 * cumulative[-1])
        gaps = columns - columns[:, pivot, None]
        row = np.exp(-np.einsum("ij,ij->j", gaps, gaps)) - factor[:rank, pivot] @ factor[:rank]
        factor[rank] = row / np.sqrt(left[pivot])
        left -= factor[rank] ** 2
        # A pivot on what is mostly rounding error would amplify that error.
        left[left < _TOLERANCE] = 0
    return factor.T
