"""Tests of independence, of equal distributions and of equal variances (thesis, 3.1.2).

The HSIC and MMD tests use a Gaussian kernel. By default each column is standardised and the
bandwidth is the median distance between rows; a ``bandwidth`` that you give is in the data's units.

Their p-values approximate those of a permutation test. They come from a shifted gamma distribution
with the exact mean and variance of the permuted statistic and its large-sample skewness, so they
are not random and need no permutations.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import sparse, stats

from bayes_transfer.data.pairing import paired
from bayes_transfer.data.samples import read_groups, read_numbers, standardise
from bayes_transfer.data.validation import positive_number
from bayes_transfer.diagnostics.kernel_features import gaussian_features, median_distance
from bayes_transfer.runtime.types import ColumnLike, TableLike

# The permutation variance divides by n - 3.
_LEAST_ROWS = 4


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
    left, right = _centre(_features(x, bandwidth)), _centre(_features(y, bandwidth))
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
    return compare_groups(values, codes, bandwidth)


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
    features = _features(np.concatenate([x, y]), bandwidth)
    statistic = -2 * features[: len(x)].mean(axis=0) @ features[len(x) :].mean(axis=0)
    for part in np.split(features, [len(x)]):
        pairs = np.square(part.sum(axis=0)).sum() - np.einsum("ij,ij->", part, part)
        statistic += pairs / (len(part) * (len(part) - 1))
    codes = np.repeat([0, 1], [len(x), len(y)])
    return Outcome(float(statistic), _against_labels(_centre(features), codes).pvalue)


def compare_groups(values: np.ndarray, codes: np.ndarray, bandwidth: float | None) -> Outcome:
    """`hsic_d_sample_test` on a validated table and group positions."""
    return _against_labels(_centre(_features(values, bandwidth)), codes)


class _Traces(NamedTuple):
    """The traces of a centred kernel matrix's first three powers, and its sum(diagonal²)."""

    first: float
    second: float
    third: float
    diagonal: float

    @classmethod
    def of_features(cls, centred: np.ndarray) -> _Traces:
        gram = centred.T @ centred
        diagonal = np.einsum("ij,ij->i", centred, centred)
        return cls(gram.trace(), np.sum(gram**2), np.sum(gram @ gram * gram), diagonal @ diagonal)

    @classmethod
    def of_labels(cls, counts: np.ndarray) -> _Traces:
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
    mean, variance, skewness = _shuffled_moments(a, b, n)
    if variance <= 1e-12 * mean**2:
        return Outcome(float(total / n**2), 1.0)
    pvalue = stats.pearson3.sf((total - mean) / np.sqrt(variance), skewness)
    return Outcome(float(total / n**2), float(pvalue))


def _against_labels(centred: np.ndarray, codes: np.ndarray) -> Outcome:
    n = len(codes)
    members = sparse.csr_array((np.ones(n), (codes, np.arange(n))))
    total = sum(np.square(members @ feature).sum() for feature in centred.T)
    return _outcome(total, _Traces.of_features(centred), _Traces.of_labels(np.bincount(codes)), n)


def _features(values: np.ndarray, bandwidth: float | None) -> np.ndarray:
    if len(values) < _LEAST_ROWS:
        raise ValueError(f"A kernel test needs at least {_LEAST_ROWS} rows; got {len(values)}.")
    if bandwidth is None:
        values = standardise(values)[0]
        return gaussian_features(values, median_distance(values))
    return gaussian_features(values, positive_number("bandwidth", bandwidth))


def _centre(features: np.ndarray) -> np.ndarray:
    features -= features.mean(axis=0)
    return features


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
