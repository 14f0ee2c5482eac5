"""Rows with gaps, reduced to sufficient statistics for each task and pattern of gaps.

A row is ``z = [1, columns]``, and a Gaussian is given by its second moments ``E[z z']``. The
expectation of a row's gaps is then linear in the row, so it serves for sums of rows as well.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Patterns:
    """Patterns are ordered by task, and rows by pattern.

    Attributes
    ----------
    task, missing, count : of each pattern
    rows : with zeros in their gaps. Those of a pattern have the cross-products of its real rows.
    owner : the pattern of each of ``rows``
    """

    task: np.ndarray
    missing: np.ndarray
    count: np.ndarray
    rows: np.ndarray
    owner: np.ndarray

    @classmethod
    def index(cls, rows: np.ndarray, task: np.ndarray) -> tuple[Patterns, np.ndarray]:
        """Rows with NaN in their gaps, all kept, and the order in which they were put."""
        missing = np.isnan(rows)
        first, owner = _distinct(task, missing)
        order = np.argsort(owner, kind="stable")
        known = np.where(missing, 0, rows)[order]
        return cls(task[first], missing[first], np.bincount(owner), known, owner[order]), order

    @classmethod
    def of(cls, rows: np.ndarray, task: np.ndarray) -> Patterns:
        """The statistics of rows with NaN in their gaps. Others can be added with ``+``."""
        return cls.index(rows, task)[0].merged()

    def __add__(self, other: Patterns) -> Patterns:
        shifted = vars(other) | {"owner": other.owner + len(self.task)}
        joined = {name: np.concatenate([own, shifted[name]]) for name, own in vars(self).items()}
        return Patterns(**joined).merged()

    def merged(self) -> Patterns:
        """With equal patterns made one, which keeps no more rows than there are columns."""
        first, new = _distinct(self.task, self.missing)
        order = np.argsort(new[self.owner], kind="stable")
        rows, owner, width = self.rows[order], new[self.owner][order], self.rows.shape[1]
        edges = np.searchsorted(owner, np.arange(len(first) + 1))
        for pattern in np.flatnonzero(np.diff(edges) > width):
            block = rows[edges[pattern] : edges[pattern + 1]]
            block[:width] = np.linalg.qr(block, mode="r")
        kept = np.arange(len(owner)) - edges[owner] < width
        count = np.bincount(new, self.count).astype(int)
        return Patterns(self.task[first], self.missing[first], count, rows[kept], owner[kept])

    def select(self, chosen: np.ndarray) -> Patterns:
        """The patterns in a mask."""
        kept = chosen[self.owner]
        owner = (np.cumsum(chosen) - 1)[self.owner[kept]]
        return Patterns(
            self.task[chosen], self.missing[chosen], self.count[chosen], self.rows[kept], owner
        )

    def seen(self, tasks: int) -> np.ndarray:
        """How many values each task has in each column."""
        return sum_by(self.task, self.count[:, None] * ~self.missing, tasks)

    def complete(self, moments: np.ndarray) -> Completion:
        """The law of the gaps under each task's Gaussian, which may leave out the last columns."""
        width, precision = moments.shape[1], np.linalg.inv(moments)
        filled, sizes = self.rows.copy(), self.missing[:, :width].sum(axis=1)
        pull = times_by(self.task[self.owner], filled[:, :width], precision)
        batches = []
        for size in np.unique(sizes[sizes > 0]):
            alike = np.flatnonzero(sizes == size)
            places = np.nonzero(self.missing[alike, :width])[1].reshape(-1, size)
            block = (self.task[alike, None, None], places[:, :, None], places[:, None])
            batches.append(Batch(alike, places, block, np.linalg.inv(precision[block])))
            found = np.flatnonzero(sizes[self.owner] == size)
            for rows in np.array_split(found, -(-len(found) * size**2 // 2**22)):
                which = np.searchsorted(alike, self.owner[rows])
                cells = (rows[:, None], places[which])
                filled[cells] = -np.matvec(batches[-1].covariance[which], pull[cells])
        return Completion(self, filled, batches)


class Batch(NamedTuple):
    """Patterns with equally many gaps: the gaps' columns, and their covariance given the rest.

    ``block`` picks the gaps' rows and columns from a matrix for each task.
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
    batches: list[Batch]

    def gram(self, group: np.ndarray, groups: int) -> np.ndarray:
        """The expected cross-products of whole rows, summed by each pattern's ``group``."""
        total = gram_by(group[self.patterns.owner], self.filled, groups)
        for patterns, _, (_, *cells), covariance in self.batches:
            flat = np.ravel_multi_index((group[patterns, None, None], *cells), total.shape)
            unknown = self.patterns.count[patterns, None, None] * covariance
            np.add.at(total.reshape(-1), flat.ravel(), unknown.ravel())
        return total

    def variance(self, products: np.ndarray) -> np.ndarray:
        """``E[b' C b]`` for each pattern, given each task's ``E[b b']``."""
        total = np.zeros(len(self.patterns.task))
        for patterns, _, block, covariance in self.batches:
            total[patterns] = (covariance * products[block]).sum(axis=(1, 2))
        return total

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """``C b`` for each pattern, given each task's ``b``."""
        total = np.zeros((len(self.patterns.task), vectors.shape[1]))
        for patterns, places, _, covariance in self.batches:
            own = vectors[self.patterns.task[patterns, None], places]
            total[patterns[:, None], places] = np.matvec(covariance, own)
        return total

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pattern's gaps and their covariance, padded with zeros to one size."""
        most = max((batch.places.shape[1] for batch in self.batches), default=1)
        count = len(self.patterns.task)
        places, covariance = np.zeros((count, most), int), np.zeros((count, most, most))
        for batch in self.batches:
            size = batch.places.shape[1]
            places[batch.patterns, :size] = batch.places
            covariance[batch.patterns, :size, :size] = batch.covariance
        return places, covariance


def complete_rows(
    rows: np.ndarray, task: np.ndarray, moments: np.ndarray
) -> tuple[Completion, np.ndarray]:
    """Complete rows that have NaN in their gaps. Also returns the order in which they were put."""
    patterns, order = Patterns.index(rows, task)
    return patterns.complete(moments), order


def sum_by(group: np.ndarray, values: np.ndarray, groups: int) -> np.ndarray:
    """The sum of each group's ``values``."""
    total = np.zeros((groups, *values.shape[1:]))
    np.add.at(total, group, values)
    return total


def gram_by(group: np.ndarray, rows: np.ndarray, groups: int) -> np.ndarray:
    """The cross-products of each group's rows."""
    blocks = np.split(rows[np.argsort(group)], np.cumsum(np.bincount(group, minlength=groups))[:-1])
    return np.array([block.T @ block for block in blocks])


def times_by(task: np.ndarray, rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each row times its task's matrix. The rows are ordered by task."""
    edges = pairwise(np.searchsorted(task, np.arange(len(matrices) + 1)))
    return np.concatenate([rows[a:b] @ m for (a, b), m in zip(edges, matrices, strict=True)])


def _distinct(task: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One example of each pair of task and pattern, and each one's place among those."""
    key = np.c_[task.astype(">u2")[:, None].view(np.uint8), np.packbits(missing, axis=1)]
    packed = np.ascontiguousarray(key).view(f"V{key.shape[1]}")[:, 0]
    return np.unique(packed, return_index=True, return_inverse=True)[1:]
