"""A Gaussian for each site's columns, which says what values missing at random may be.

Each is the posterior mean under a prior that is worth a few rows of a typical site. So a small site
leans on the others, and one that lacks a column takes from them how it goes with the rest.

A row is ``z = [1, columns]``, and a Gaussian is given by its second moments ``E[z z']``. The
expectation of a row's gaps is then linear in the row, so it serves for sums of rows as well, and
the rows reduce to sufficient statistics for each site and pattern of gaps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayes_transfer.data.tables.moments import gram_by, sum_by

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


def updated(moments: np.ndarray, rows: float, z: np.ndarray) -> np.ndarray:
    """One site's Gaussian, which rests on so many ``rows``, after further ones ``z`` with gaps."""
    centre, weight = np.outer(moments[0], moments[0]), prior_rows(len(moments)) + rows
    prior = weight * (moments - centre) + (_PRIOR_ROWS_OF_MEAN + rows) * centre
    return _maximise(Patterns.of(z, np.zeros(len(z), int)), prior, weight, moments[None])[0]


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


@dataclass(frozen=True)
class Patterns:
    """Patterns are ordered by site, and rows by pattern.

    Attributes
    ----------
    site, missing, count : of each pattern
    rows : with zeros in their gaps. Those of a pattern have the cross-products of its real rows.
    owner : the pattern of each of ``rows``
    """

    site: np.ndarray
    missing: np.ndarray
    count: np.ndarray
    rows: np.ndarray
    owner: np.ndarray

    @classmethod
    def index(cls, rows: np.ndarray, site: np.ndarray) -> tuple[Patterns, np.ndarray]:
        """Rows with NaN in their gaps, all kept, and the order in which they were put."""
        missing = np.isnan(rows)
        first, owner = _distinct(site, missing)
        order = np.argsort(owner, kind="stable")
        known = np.where(missing, 0, rows)[order]
        return cls(site[first], missing[first], np.bincount(owner), known, owner[order]), order

    @classmethod
    def of(cls, rows: np.ndarray, site: np.ndarray) -> Patterns:
        """The statistics of rows with NaN in their gaps."""
        return cls.index(rows, site)[0].merged()

    def merged(self) -> Patterns:
        """Merge equal patterns. By a QR decomposition, each keeps no more rows than columns."""
        first, new = _distinct(self.site, self.missing)
        order = np.argsort(new[self.owner], kind="stable")
        rows, owner, width = self.rows[order], new[self.owner][order], self.rows.shape[1]
        edges = np.searchsorted(owner, np.arange(len(first) + 1))
        for pattern in np.flatnonzero(np.diff(edges) > width):
            block = rows[edges[pattern] : edges[pattern + 1]]
            block[:width] = np.linalg.qr(block, mode="r")
        kept = np.arange(len(owner)) - edges[owner] < width
        count = np.bincount(new, self.count).astype(int)
        return Patterns(self.site[first], self.missing[first], count, rows[kept], owner[kept])

    def seen(self, sites: int) -> np.ndarray:
        """How many values each site has in each column."""
        return sum_by(self.site, self.count[:, None] * ~self.missing, sites)

    def complete(self, moments: np.ndarray) -> Completion:
        """The law of the gaps under each site's Gaussian, which may leave out the last columns."""
        width, precision = moments.shape[1], np.linalg.inv(moments)
        filled, sizes = self.rows.copy(), self.missing[:, :width].sum(axis=1)
        pull = times_by(self.site[self.owner], filled[:, :width], precision)
        blocks = []
        for size in np.unique(sizes[sizes > 0]):
            alike = np.flatnonzero(sizes == size)
            places = np.nonzero(self.missing[alike, :width])[1].reshape(-1, size)
            block = (self.site[alike, None, None], places[:, :, None], places[:, None])
            blocks.append(GapBlock(alike, places, block, np.linalg.inv(precision[block])))
            found = np.flatnonzero(sizes[self.owner] == size)
            for rows in np.array_split(found, -(-len(found) * size**2 // 2**22)):
                which = np.searchsorted(alike, self.owner[rows])
                cells = (rows[:, None], places[which])
                filled[cells] = -np.matvec(blocks[-1].covariance[which], pull[cells])
        return Completion(self, filled, blocks)


class GapBlock(NamedTuple):
    """Patterns with equally many gaps: the gaps' columns, and their covariance given the rest.

    ``block`` picks the gaps' rows and columns from a matrix for each site.
    """

    patterns: np.ndarray
    places: np.ndarray
    block: tuple[np.ndarray, np.ndarray, np.ndarray]
    covariance: np.ndarray


@dataclass(frozen=True)
class Completion:
    """The rows of ``patterns`` with expectations in their gaps, and each pattern's covariance C."""

    patterns: Patterns
    filled: np.ndarray
    blocks: list[GapBlock]

    def gram(self, group: np.ndarray, groups: int) -> np.ndarray:
        """The expected cross-products of whole rows, summed by each pattern's ``group``."""
        total = gram_by(group[self.patterns.owner], self.filled, groups)
        for patterns, _, (_, *cells), covariance in self.blocks:
            flat = np.ravel_multi_index((group[patterns, None, None], *cells), total.shape)
            unknown = self.patterns.count[patterns, None, None] * covariance
            np.add.at(total.reshape(-1), flat.ravel(), unknown.ravel())
        return total


def complete_rows(
    rows: np.ndarray, site: np.ndarray, moments: np.ndarray
) -> tuple[Completion, np.ndarray]:
    """Complete rows that have NaN in their gaps. Also returns the order in which they were put."""
    patterns, order = Patterns.index(rows, site)
    return patterns.complete(moments), order


def times_by(site: np.ndarray, rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each row times its site's matrix. The rows are ordered by site."""
    edges = pairwise(np.searchsorted(site, np.arange(len(matrices) + 1)))
    return np.concatenate([rows[a:b] @ m for (a, b), m in zip(edges, matrices, strict=True)])


def _distinct(site: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One example of each pair of site and pattern, and each one's place among those."""
    key = np.c_[site.astype(">u2")[:, None].view(np.uint8), np.packbits(missing, axis=1)]
    packed = np.ascontiguousarray(key).view(f"V{key.shape[1]}")[:, 0]
    return np.unique(packed, return_index=True, return_inverse=True)[1:]
