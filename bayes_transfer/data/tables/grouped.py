"""A table whose rows belong to groups (environments or tasks), in memory or on Dask's workers.

Both kinds go through the same code, one partition at a time, so they give the same answer. Only
counts, a bounded sample of rows and whatever `GroupedTable.total` adds up leave the workers.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from bayes_transfer.data.tables import columns
from bayes_transfer.data.tables.columns import MAX_LEVELS, MAX_PREDICTORS, Schema
from bayes_transfer.data.tables.partitions import Part, map_parts, split

MAX_GROUPS = 500
SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 20_000_000
_CHUNK_ROWS = 100_000


@dataclass(frozen=True)
class Rows:
    """Rows as numbers: the predictors' `Schema.values`, the target, and the group's position."""

    values: np.ndarray
    target: np.ndarray
    group: np.ndarray

    @classmethod
    def join(cls, pieces: Iterable[Rows]) -> Rows:
        """One below the other."""
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in pieces), strict=True)))

    def __getitem__(self, rows: Any) -> Rows:
        return Rows(self.values[rows], self.target[rows], self.group[rows])


@dataclass(frozen=True)
class _Survey:
    counts: Counter[str]
    unlabelled: int
    levels: dict[Any, list[str]]
    classes: dict[str, Any]


@dataclass(frozen=True)
class GroupedTable:
    """The rows that have a target or, with ``keep_unlabelled``, all rows.

    Attributes
    ----------
    parts : each a `Part`, or a Dask task that makes one
    groups : their labels, sorted
    counts : rows by partition and group
    classes : the values of a categorical target, sorted; None for a numeric one
    """

    parts: Sequence[Any]
    schema: Schema
    groups: list[str]
    counts: np.ndarray
    classes: list[Any] | None
    keep_unlabelled: bool = False

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        group: Any,
        *,
        role: str = "environment",
        categorical: bool = False,
        keep_unlabelled: bool = False,
    ) -> GroupedTable:
        """Validate a table. ``y`` and ``group`` hold a value per row, or name columns of ``X``.

        ``role`` is the word for a group in messages.
        """
        parts, example, named = split(X, y, group, role)
        if not 1 <= example.shape[1] <= MAX_PREDICTORS:
            raise ValueError(
                f"X has {example.shape[1]:,} feature(s) (shape={example.shape}) while a minimum of "
                f"1 is required, and at most {MAX_PREDICTORS:,}. Pass one column per predictor."
            )
        factors = [name for name, column in example.items() if columns.is_factor(column)]
        surveys = map_parts(partial(_survey, factors, role, categorical, keep_unlabelled), parts)
        groups = columns.sort_labels({name for survey in surveys for name in survey.counts})
        if len(groups) > MAX_GROUPS:
            raise ValueError(
                f"There are {len(groups):,} {role}s; the limit is {MAX_GROUPS}. Check that "
                f"`{role}` names a site or period rather than a measurement, or merge some."
            )
        if unlabelled := sum(survey.unlabelled for survey in surveys):
            warnings.warn(
                f"The target is missing in {unlabelled:,} row(s), which are left out.", stacklevel=4
            )
        levels = {name: {x for s in surveys for x in s.levels[name]} for name in factors}
        counts = np.array([[survey.counts[name] for name in groups] for survey in surveys], int)
        found = {name: value for survey in surveys for name, value in survey.classes.items()}
        if len({isinstance(value, str) for value in found.values()}) > 1:
            raise TypeError("y mixes text and numbers. Convert all labels to one of them.")
        classes = sorted(found.values()) if categorical else None
        return cls(
            parts, Schema.of(example, levels, named), groups, counts, classes, keep_unlabelled
        )

    def select(self, predictors: Sequence[int]) -> GroupedTable:
        """The same rows with fewer predictors."""
        return replace(self, schema=self.schema.select(predictors))

    def sample(self) -> Rows:
        """All rows or, of a large table, a fixed random sample that keeps small groups whole.

        It depends on the order of the rows, but not on how they are partitioned.
        """
        limit = min(SAMPLE_ROWS, _SAMPLE_CELLS // len(self.schema.names))
        ranks = sample_ranks(self.counts.sum(axis=0), limit)
        starts = np.cumsum(self.counts, axis=0) - self.counts
        wanted = [
            [r[(r >= s) & (r < s + n)] - s for r, s, n in zip(ranks, start, count, strict=True)]
            for start, count in zip(starts, self.counts, strict=True)
        ]
        pieces = map_parts(partial(_take, self._reader()), self.parts, wanted)
        rows = Rows.join(pieces)
        return rows[np.argsort(rows.group, kind="stable")]

    def total(self, statistic: Callable[[Rows], Any]) -> Any:
        """The sum of ``statistic`` over chunks of all the rows, computed where they lie."""
        sums = map_parts(partial(_total, self._reader(), statistic), self.parts)
        return reduce(add, (value for value in sums if value is not None))

    def numbers(self, part: Part) -> tuple[np.ndarray, Rows]:
        """The positions of a partition's rows that have a target, and those rows."""
        reader = self._reader()
        labelled = reader.labelled(part)
        return labelled[0], reader.rows(part, *labelled)

    def _reader(self) -> _Reader:
        classes = None if self.classes is None else [columns.label(x) for x in self.classes]
        return _Reader(self.schema, self.groups, classes, self.keep_unlabelled)


def sample_ranks(sizes: np.ndarray, limit: int) -> list[np.ndarray]:
    """For each group, which of its rows to keep so that all come to at most ``limit``."""
    ordered = np.sort(sizes)
    shares = (limit - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)
    cap = max(shares.max(), 1)
    rng = np.random.default_rng(0)
    return [
        np.arange(n) if n <= cap else np.sort(rng.choice(n, cap, replace=False, shuffle=False))
        for n in sizes
    ]


def _survey(
    factors: list[Any], role: str, categorical: bool, keep_unlabelled: bool, part: Part
) -> _Survey:
    classes = {}
    if categorical and part.y.dtype.kind != "c":
        labelled = columns.factorize(part.y)[0] >= 0
        found = part.y[labelled].drop_duplicates().head(MAX_LEVELS).tolist()
        classes = {columns.label(value): value for value in found}
    elif part.y.dtype.kind == "M":
        raise ValueError("The target must be numeric, but holds dates. Subtract a starting date.")
    else:
        labelled = ~np.isnan(columns.numbers(part.y, "The target")) | keep_unlabelled
    codes, names = columns.factorize(part.group[labelled])
    if (codes < 0).any():
        raise ValueError(
            f"The {role} is missing in {(codes < 0).sum():,} row(s), the first being row "
            f"{part.X.index[labelled][codes.argmin()]}. Fill it in or remove those rows. If one "
            "is called 'NA', read the file with keep_default_na=False."
        )
    counts = Counter(dict(zip(names, np.bincount(codes).tolist(), strict=True)))
    levels = {n: columns.factorize(part.X[n][labelled])[1][: 5 * MAX_LEVELS] for n in factors}
    return _Survey(counts, int((~labelled).sum()), levels, classes)


@dataclass(frozen=True)
class _Reader:
    schema: Schema
    groups: list[str]
    classes: list[str] | None
    keep_unlabelled: bool

    def labelled(self, part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions of the rows that have a target, their targets and their groups."""
        if self.classes is None:
            target = columns.numbers(part.y, "The target")
        else:
            target = columns.positions(part.y, self.classes)[0]
        rows = np.flatnonzero(~np.isnan(target) | self.keep_unlabelled)
        return rows, target[rows], columns.positions(part.group, self.groups)[0][rows].astype(int)

    def rows(self, part: Part, rows: np.ndarray, target: np.ndarray, group: np.ndarray) -> Rows:
        return Rows(self.schema.values(part.X[self.schema.names].iloc[rows]), target, group)


def _take(reader: _Reader, part: Part, ranks: list[np.ndarray]) -> Rows:
    rows, target, group = reader.labelled(part)
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(len(ranks)))
    chosen = order[np.concatenate([start + r for start, r in zip(starts, ranks, strict=True)])]
    return reader.rows(part, rows[chosen], target[chosen], group[chosen])


def _total(reader: _Reader, statistic: Callable[[Rows], Any], part: Part) -> Any:
    labelled, total = reader.labelled(part), None
    for start in range(0, len(labelled[0]), _CHUNK_ROWS):
        chunk = reader.rows(part, *(values[start : start + _CHUNK_ROWS] for values in labelled))
        total = statistic(chunk) if total is None else total + statistic(chunk)
    return total
