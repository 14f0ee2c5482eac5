"""Tests of independence, of equal distributions and of equal variances (thesis, 3.1.2).

The HSIC and MMD tests use a Gaussian kernel. By default each column is standardised and the
bandwidth is the median distance between rows; a ``bandwidth`` that you give is in the data's units.

Their p-values approximate those of a permutation test. They come from a shifted gamma distribution
with the exact mean and variance of the permuted statistic and its large-sample skewness, so they
are not random and need no permutations. The kernel matrix is never formed, only a factor of it.
"""

from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.constants import golden
from scipy.spatial.distance import pdist

from bayes_transfer.data.pairing import paired
from bayes_transfer.data.validation import positive_number, read_groups, read_numbers, standardise
from bayes_transfer.runtime.types import ColumnLike, TableLike

# The permutation variance divides by n - 3.
_LEAST_ROWS = 4
_BANDWIDTH_ROWS = 500
_TOLERANCE = 1e-9
# The factor's rank is limited so that rows x rank² stays below this many operations.
_WORK = 4e9
_LEAST_RANK = 50


class Outcome(NamedTuple):
    """A test's statistic and p-value."""

    statistic: float
    pvalue: float


def hsic_test(x: TableLike, y: TableLike, *, bandwidth: float | None = None) -> Outcome:
    """Test whether ``x`` and ``y``, vectors or tables with paired rows, are independent.

    The statistic is the biased estimate ``trace(K H L H) / n²`` of the Hilbert-Schmidt independence
    criterion, for kernel matrices ``K`` and ``L`` and the centring matrix ``H``.
    """
    x, y = read_numbers("x", x), read_numbers("y", paired(y, x, "y"))
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows and y has {len(y)}. Give one pair per row.")
    left, right = centred_features(x, bandwidth), centred_features(y, bandwidth)
    total = np.square(left.T @ right).sum()
    return _outcome(total, _Traces.of_features(left), _Traces.of_features(right), len(x))


def hsic_d_sample_test(
    values: TableLike, groups: ColumnLike, *, bandwidth: float | None = None
) -> Outcome:
    """Test whether ``values`` have one distribution in all ``groups`` (a label per row).

    This is `hsic_test` between the values and the labels, whose kernel is 1 within a group and 0
    between groups.
    """
    groups, values = paired(groups, values, "groups"), read_numbers("values", values)
    codes, _ = read_groups("groups", groups, len(values))
    return against_labels(centred_features(values, bandwidth), codes)


def mmd_test(x: TableLike, y: TableLike, *, bandwidth: float | None = None) -> Outcome:
    """Test whether the samples ``x`` and ``y`` have one distribution.

    The statistic is the unbiased estimate (3.3) of the squared maximum mean discrepancy, which can
    be negative. The p-value is that of the biased estimate, a multiple of the D-sample statistic.
    """
    if hasattr(x, "columns") and hasattr(y, "columns") and not x.columns.equals(y.columns):
        if unmatched := list(set(x.columns) ^ set(y.columns)):
            raise ValueError(f"Only one of x and y has the columns {unmatched[:10]}. Drop them.")
        y = cast(pd.DataFrame, y)[x.columns]
    x, y = read_numbers("x", x), read_numbers("y", y)
    if x.shape[1] != y.shape[1] or min(len(x), len(y)) < 2:
        raise ValueError(
            f"x and y need the same columns and at least two rows each; got shapes {x.shape} and "
            f"{y.shape}."
        )
    features = centred_features(np.concatenate([x, y]), bandwidth)
    statistic = -2 * features[: len(x)].mean(axis=0) @ features[len(x) :].mean(axis=0)
    for part in np.split(features, [len(x)]):
        pairs = np.square(part.sum(axis=0)).sum() - np.einsum("ij,ij->", part, part)
        statistic += pairs / (len(part) * (len(part) - 1))
    codes = np.repeat([0, 1], [len(x), len(y)])
    return Outcome(float(statistic), against_labels(features, codes).pvalue)


def levene_test(values: TableLike, groups: ColumnLike) -> Outcome:
    """Test whether ``values`` have one variance in all ``groups`` (a label per row).

    The statistic is the F ratio of an analysis of variance of the distances to each group's mean.
    It does not see a difference in means, and rejects too often if the values are skewed.
    """
    groups, values = paired(groups, values, "groups"), read_numbers("values", values)
    if values.shape[1] != 1:
        raise ValueError(f"values must be one column; got shape {values.shape}.")
    codes, _ = read_groups("groups", groups, len(values))
    column = standardise(values)[0][:, 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        found = stats.levene(*(column[codes == code] for code in np.unique(codes)), center="mean")
    # Without any difference in the distances, there is no evidence against one variance.
    return Outcome(0.0, 1.0) if np.isnan(found.statistic) else Outcome(*map(float, found))


class _Traces(NamedTuple):
    """The traces of a centred kernel matrix's first three powers, and its sum(diagonal²)."""

    first: float
    second: float
    third: float
    diagonal: float

    @classmethod
    def of_features(cls, centred: np.ndarray) -> Self:
        gram = centred.T @ centred
        diagonal = np.einsum("ij,ij->i", centred, centred)
        return cls(gram.trace(), np.sum(gram**2), np.sum(gram @ gram * gram), diagonal @ diagonal)

    @classmethod
    def of_labels(cls, counts: np.ndarray) -> Self:
        n = counts.sum()
        shares = counts / n
        s2, s3, s4 = (np.sum(shares**power) for power in (2, 3, 4))
        return cls(
            n * (1 - s2),
            n**2.0 * (s2 - 2 * s3 + s2**2),
            n**3.0 * (s3 - 3 * s4 + 3 * s3 * s2 - s2**3),
            counts @ (1 - 2 * shares + s2) ** 2,
        )


def _shuffled_moments(a: _Traces, b: _Traces, n: int) -> tuple[float, float, float]:
    """Mean, variance and skewness of ``trace(A P B P')`` over permutations ``P``."""
    spread, skew, unevenness = 1.0, 1.0, 1.0
    for side in (a, b):
        level = side.first / (n - 1)
        spread *= max(side.second - level * side.first, 0)
        skew *= side.third - 3 * level * side.second + 2 * level**2 * side.first
        unevenness *= n * (n + 1) * side.diagonal - (n - 1) * (side.first**2 + 2 * side.second)
    variance = 2 * spread / ((n + 1) * (n - 2))
    variance += unevenness / ((n + 1) * n * (n - 1) * (n - 2) * (n - 3))
    skewness = 8 * skew / (2 * spread) ** 1.5 if spread > 0 else 0.0
    return a.first * b.first / (n - 1), variance, float(np.clip(skewness, 0, 8**0.5))


def _outcome(total: float, a: _Traces, b: _Traces, n: int) -> Outcome:
    if n < _LEAST_ROWS:
        raise ValueError(f"A kernel test needs at least {_LEAST_ROWS} rows; got {n}.")
    mean, variance, skewness = _shuffled_moments(a, b, n)
    if variance <= 1e-12 * mean**2:
        return Outcome(float(total / n**2), 1.0)
    pvalue = stats.pearson3.sf((total - mean) / np.sqrt(variance), skewness)
    return Outcome(float(total / n**2), float(pvalue))


def against_labels(centred: np.ndarray, codes: np.ndarray) -> Outcome:
    """`hsic_d_sample_test`, given `centred_features` and each row's group as a position."""
    n = len(codes)
    members = sparse.csr_array((np.ones(n), (codes, np.arange(n))))
    total = sum(np.square(members @ feature).sum() for feature in centred.T)
    return _outcome(total, _Traces.of_features(centred), _Traces.of_labels(np.bincount(codes)), n)


def centred_features(values: np.ndarray, bandwidth: float | None = None) -> np.ndarray:
    """`gaussian_features` at mean zero, by default of standardised columns at median distance."""
    if bandwidth is None:
        values = standardise(values)[0]
        bandwidth = median_distance(values)
    features = gaussian_features(values, positive_number("bandwidth", bandwidth))
    features -= features.mean(axis=0)
    return features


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
