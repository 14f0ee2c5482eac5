"""A Gaussian for each site's columns, which says what values missing at random may be.

Each is the posterior mean under a prior that is worth a few rows of a typical site. So a small site
leans on the others, and one that lacks a column takes from them how it goes with the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_transfer.regression.design.patterns import Patterns, sum_by

# The prior of a site's means is worth this many rows, so a single value outweighs it.
_PRIOR_ROWS_OF_MEAN = 0.1
_STEPS = 40
_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Joint:
    """The Gaussians of all sites.

    Attributes
    ----------
    moments : each site's ``E[z z']``, for ``z = [1, columns]``
    mean_variance : that of each site's mean of each column, which is large if it has no values
    """

    moments: np.ndarray
    mean_variance: np.ndarray

    @classmethod
    def fit(cls, patterns: Patterns, sites: int) -> Joint:
        """Fit by EM to roughly standardised columns, each of which has a value somewhere."""
        seen, width = patterns.seen(sites), patterns.rows.shape[1]
        sums = sum_by(patterns.site[patterns.owner], patterns.rows[:, :1] * patterns.rows, sites)
        means = sums / np.maximum(seen, 1)
        trust = seen / (seen + 5)
        centre = (trust * means).sum(axis=0) / trust.sum(axis=0)
        within = _within_sites(patterns, means)

        rows = prior_rows(width)
        prior = rows * within + _PRIOR_ROWS_OF_MEAN * np.outer(centre, centre)
        start = np.where(seen > 0, means, centre)
        moments = _maximise(patterns, prior, rows, within + start[:, :, None] * start[:, None])

        spread = (trust * (means - centre) ** 2).sum(axis=0) + within.diagonal() / 2
        between = spread / np.maximum(trust.sum(axis=0), 1)
        return cls(moments, between / (1 + seen * between / (within.diagonal() + 1e-12)))


def prior_rows(width: int) -> float:
    """How many rows the prior of a site's covariance is worth."""
    return float(max(width, 8))


def typical_weights(sizes: np.ndarray) -> np.ndarray:
    """The sites' weights in a typical one. They are nearly equal, unless a site is very small."""
    return sizes / (sizes + 10)


def _within_sites(patterns: Patterns, means: np.ndarray) -> np.ndarray:
    """The covariance about each site's own means, shrunk a little towards its diagonal."""
    shift = (means[patterns.site] * ~patterns.missing)[patterns.owner]
    shift[:, 0] = 0
    centred = patterns.rows - patterns.rows[:, :1] * shift
    pooled = replace(patterns, site=0 * patterns.site, rows=centred).merged()
    variance = np.diag(((centred**2).sum(axis=0) + 1) / (pooled.seen(1)[0] + 1))
    rows = max(len(variance) / 2, 2)
    (moments,) = _maximise(pooled, rows * variance, rows, variance[None])
    return moments - np.outer(moments[0], moments[0])


def _maximise(
    patterns: Patterns, prior: np.ndarray, rows: float, moments: np.ndarray
) -> np.ndarray:
    """EM, with the Gaussian as a chain of regressions from the fullest column to the emptiest.

    A row enters only the regressions up to its last value, so gaps beyond that are never filled.
    Unlabelled rows and absent columns, which would slow plain EM without bound, then cost no steps.
    """
    sites, width, _ = moments.shape
    order = np.argsort(-patterns.seen(sites), axis=1, kind="stable")
    known = ~np.take_along_axis(patterns.missing, order[patterns.site], axis=1)
    length = width - known[:, ::-1].argmax(axis=1)
    stages, stage = np.unique(np.c_[patterns.site, length], axis=0, return_inverse=True)
    counts = np.bincount(stage, patterns.count)
    for _ in range(_STEPS if (known.sum(axis=1) < length).any() else 1):
        grams, before = patterns.complete(moments).gram(stage, len(stages)), moments
        moments = np.empty_like(before)
        for site, places in enumerate(np.ix_(columns, columns) for columns in order):
            own = stages[:, 0] == site
            moments[site][places] = _chain(
                prior[places], rows, grams[own][:, *places], counts[own], stages[own, 1]
            )
        if np.abs(moments - before).max() < _TOLERANCE:
            break
    return moments


def _chain(
    total: np.ndarray, rows: float, grams: np.ndarray, counts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """The moments from regressing each column on those before it, in the rows that reach it."""
    root = np.linalg.inv(np.linalg.cholesky(total)) * np.sqrt(rows)
    for gram, count, end in zip(grams[::-1], counts[::-1], lengths[::-1], strict=True):
        total, rows = total + gram, rows + count
        root[:end, :end] = np.linalg.inv(np.linalg.cholesky(total[:end, :end])) * np.sqrt(rows)
    root[0, 0] = 1
    factor = np.linalg.inv(root)
    return factor @ factor.T
