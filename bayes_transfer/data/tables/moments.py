"""Sums and cross-products by site, which are all that a linear model needs of the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

# Per row, on standardised columns. Eigenvalues below `RANK_TOLERANCE` count as zero.
_GRID = 2.0**-32
_RIDGE = 1e-8
RANK_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Moments:
    """``gram[k]`` is the sum over site k of ``z z'``, where ``z = [1, terms, y]``."""

    gram: np.ndarray
    count: np.ndarray

    @classmethod
    def of(cls, design: np.ndarray, target: np.ndarray, site: np.ndarray, sites: int) -> Moments:
        """The moments of some rows; those of other rows can be added with ``+``."""
        count = np.bincount(site, minlength=sites)
        return cls(gram_by(site, np.c_[design, target], sites), count.astype(float))

    def __add__(self, other: Moments) -> Moments:
        return Moments(self.gram + other.gram, self.count + other.count)

    def settled(self) -> Moments:
        """Positive definite, and rounded so that the order of summation leaves no trace."""
        rows = np.maximum(self.count, 1)[:, None, None]
        mean = np.round(self.gram / rows / _GRID) * _GRID
        return Moments(rows * (mean + _RIDGE * np.eye(mean.shape[1])), self.count)

    def select(self, terms: np.ndarray) -> Moments:
        """Keep the intercept, the terms in a mask, and the target."""
        kept = np.flatnonzero(np.r_[True, terms, True])
        return Moments(self.gram[:, kept[:, None], kept], self.count)

    def scaled(self, factor: np.ndarray | float) -> Moments:
        """The moments as they would be if each site had ``factor`` times its rows."""
        return Moments(self.gram * np.reshape(factor, (-1, 1, 1)), self.count * factor)

    def pooled(self) -> Moments:
        """All sites as one."""
        return Moments(self.gram.sum(axis=0, keepdims=True), self.count.sum(keepdims=True))

    def centred(self) -> Moments:
        """About each site's own means. The intercept's row and column are dropped."""
        sums = self.gram[:, 1:, :1]
        return Moments(self.gram[:, 1:, 1:] - sums * sums.mT / self.gram[:, :1, :1], self.count)

    def least_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each site's residual sum of squares, and the rank of its design."""
        values, vectors = np.linalg.eigh(self.gram[:, :-1, :-1])
        real = values > RANK_TOLERANCE * self.count[:, None]
        explained = np.einsum("gij,gi->gj", vectors, self.gram[:, :-1, -1]) ** 2
        residual = self.gram[:, -1, -1] - (real * explained / np.where(real, values, 1)).sum(axis=1)
        return np.maximum(residual, _RIDGE * self.count), real.sum(axis=1)


def gram_by(group: np.ndarray, rows: np.ndarray, groups: int) -> np.ndarray:
    """The cross-products of each group's rows."""
    if (np.diff(group) < 0).any():
        rows = rows[np.argsort(group, kind="stable")]
    blocks = np.split(rows, np.cumsum(np.bincount(group, minlength=groups))[:-1])
    return np.array([block.T @ block for block in blocks])


def sum_by(group: np.ndarray, values: np.ndarray, groups: int) -> np.ndarray:
    """The sum of each group's ``values``."""
    member = sparse.csc_array(
        (np.ones(len(group)), group, np.arange(len(group) + 1)), (groups, len(group))
    )
    width = int(np.prod(values.shape[1:]))
    return (member @ values.reshape(len(group), width)).reshape(groups, *values.shape[1:])


def within(values: np.ndarray, group: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Rows less the mean of their group, perhaps a weighted one."""
    weights = np.ones(len(group)) if weights is None else weights
    shares = weights / (np.bincount(group, weights)[group] + 1e-300)
    return values - sum_by(group, (shares * values.T).T, group.max() + 1)[group]


def aliased(gram: np.ndarray, rows: int) -> np.ndarray:
    """Which standardised columns are linear combinations of the others, given their products."""
    values, vectors = np.linalg.eigh(gram)
    return (vectors[:, values < 1e-10 * rows] ** 2).sum(axis=1) > 1e-6
