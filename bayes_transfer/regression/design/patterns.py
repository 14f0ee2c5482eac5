"""Rows with gaps, reduced to sufficient statistics for each site and pattern of gaps.

A row is ``z = [1, columns]``, and a Gaussian is given by its second moments ``E[z z']``. The
expectation of a row's gaps is then linear in the row, so it serves for sums of rows as well.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayes_transfer.data.tables.moments import gram_by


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


def times_by(site: np.ndarray, rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each row times its site's matrix. The rows are ordered by site."""
    edges = pairwise(np.searchsorted(site, np.arange(len(matrices) + 1)))
    return np.concatenate([rows[a:b] @ m for (a, b), m in zip(edges, matrices, strict=True)])


def _distinct(site: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One example of each pair of site and pattern, and each one's place among those."""
    key = np.c_[site.astype(">u2")[:, None].view(np.uint8), np.packbits(missing, axis=1)]
    packed = np.ascontiguousarray(key).view(f"V{key.shape[1]}")[:, 0]
    return np.unique(packed, return_index=True, return_inverse=True)[1:]
