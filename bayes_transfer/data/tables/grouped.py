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
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import MAX_LEVELS, MAX_PREDICTORS, Schema
from bayes_transfer.data.tables import missing
from bayes_transfer.data.tables.partitions import Part, map_parts, split
from bayes_transfer.data.tables.suspects import SUMMARY, leave_out_columns, leave_out_rows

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
    identifiers: set[Any]
    classes: dict[str, Any]
    dtypes: tuple[Any, Any]
    categories: dict[Any, pd.Index]


@dataclass(frozen=True)
class GroupedTable:
    """The rows that have a target or, with ``keep_unlabelled``, all rows.

    Attributes
    ----------
    parts : each a `Part`, or a Dask task that makes one
    groups : their labels, sorted
    counts : rows by partition and group
    classes : the values of a categorical target, sorted; None for a numeric one
    ordered : whether the target is an ordered Categorical, whose order ``classes`` then has
    """

    parts: Sequence[Any]
    schema: Schema
    groups: list[str]
    counts: np.ndarray
    classes: list[Any] | None
    keep_unlabelled: bool = False
    ordered: bool = False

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
        missing_values: Any = None,
        screen: bool = True,
        predictor_codes: bool = True,
    ) -> GroupedTable:
        """Validate a table. ``y`` and ``group`` hold a value per row, or name columns of ``X``.

        ``role`` is the word for a group in messages. Rows of sums, codes for missing values,
        identifiers and copies of the target or the group are named in warnings and left out,
        unless ``screen`` is off. Without ``predictor_codes``, a number such as -999 stays in a
        predictor, though not in the target, and a date such as 1900-01-01 is still a code.
        ``missing_values`` are the user's own codes: one, a list, or a dict of those by column.
        """
        parts, example, named = split(X, y, group, role)
        if not 1 <= example.shape[1] <= MAX_PREDICTORS:
            raise ValueError(
                f"X has {example.shape[1]:,} feature(s) (shape={example.shape}) while a minimum of "
                f"1 is required, and at most {MAX_PREDICTORS:,}. Pass one column per predictor."
            )
        codes, missing_target = missing.named_codes(missing_values, example.columns.tolist(), y)
        if codes or missing_target:
            parts, example = missing.blank_parts(parts, example, codes, missing_target)
        factors = [name for name, column in example.items() if columns.is_factor(column)]
        parts, details = leave_out_rows(
            parts, factors, categorical, keep_unlabelled, screen, predictor_codes
        )
        surveys = map_parts(partial(_survey, factors, role, categorical, keep_unlabelled), parts)
        y_dtype, group_dtype = surveys[0].dtypes
        spellings = [name for survey in surveys for name in survey.counts]
        groups = columns.distinct(spellings, f"The {role}", group_dtype)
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
        for name in set.intersection(*(survey.identifiers for survey in surveys)):
            if (
                screen
                and len(levels[name]) > MAX_LEVELS
                and not columns.holds_numbers(levels[name])
            ):
                levels[name], details[name] = set(), {"left_out": "an identifier"}
        counts = np.zeros((len(surveys), len(groups)), int)
        for row, survey in zip(counts, surveys, strict=True):
            places = columns.positions(pd.Series([*survey.counts], dtype=object), groups)[0]
            np.add.at(row, places.astype(int), [*survey.counts.values()] or 0)
        found = {name: value for survey in surveys for name, value in survey.classes.items()}
        if len(found) >= MAX_LEVELS:
            raise ValueError(
                f"The target has {MAX_LEVELS} or more classes. Use a regressor if it is continuous."
            )
        if len({isinstance(value, str) for value in found.values()}) > 1:
            raise TypeError("y mixes text and numbers. Convert all labels to one of them.")
        classes, ordered = None, categorical and bool(getattr(y_dtype, "ordered", False))
        if categorical:
            classes = [found[name] for name in columns.distinct(found, "y", y_dtype)]
            classes = classes if ordered else sorted(classes)
        schema = Schema.of(example.astype(_orders(surveys)), levels, named).with_details(details)
        schema = schema.with_details({name: {"missing": own} for name, own in codes.items()})
        table = cls(parts, schema, groups, counts, classes, keep_unlabelled, ordered)
        if not (screen and counts.sum()):
            return table
        rows = table.sample()
        declared = example.select_dtypes("category").columns
        schema = leave_out_columns(schema, rows.values, rows.target, rows.group, role, declared)
        return replace(table, schema=schema)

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

    def targets(self, part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions of the rows that `numbers` gives, their targets and their groups."""
        return self._reader().labelled(part)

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
        classes = {columns.label(x): columns.label(x) if isinstance(x, str) else x for x in found}
        labelled = labelled | keep_unlabelled
    elif part.y.dtype.kind == "M":
        raise ValueError("The target must be numeric, but holds dates. Subtract a starting date.")
    else:
        labelled = ~np.isnan(columns.numbers(part.y, "The target")) | keep_unlabelled
    summaries = (part.group == SUMMARY).fillna(False).to_numpy(bool)
    unlabelled, labelled = int((~labelled & ~summaries).sum()), labelled & ~summaries
    codes, names = columns.factorize(part.group[labelled])
    if (codes < 0).any():
        raise ValueError(
            f"The {role} is missing in {(codes < 0).sum():,} row(s), the first being row "
            f"{part.X.index[labelled][codes.argmin()]}. Fill it in or remove those rows. If one "
            "is called 'NA', read the file with keep_default_na=False."
        )
    counts = Counter(dict(zip(names, np.bincount(codes).tolist(), strict=True)))
    levels = {n: columns.factorize(part.X[n][labelled])[1] for n in factors}
    identifiers = {n for n in factors if len(levels[n]) >= 0.95 * part.X[n][labelled].count()}
    levels = {name: found[: 5 * MAX_LEVELS] for name, found in levels.items()}
    declared = [
        n for n in factors if part.X[n].dtype == "category" and len(levels[n]) <= MAX_LEVELS
    ]
    categories = {name: part.X[name].cat.categories for name in declared}
    dtypes = part.y.dtype, part.group.dtype
    return _Survey(counts, unlabelled, levels, identifiers, classes, dtypes, categories)


def _orders(surveys: Sequence[_Survey]) -> dict[Any, pd.CategoricalDtype]:
    """Each Categorical's order. Partitions that sorted their own categories are sorted as one."""
    orders = {}
    for name in surveys[0].categories:
        own = [survey.categories[name] for survey in surveys if name in survey.categories]
        joint = reduce(pd.Index.append, own).unique()
        if all(categories.is_monotonic_increasing for categories in own):
            joint = joint.sort_values()
        orders[name] = pd.CategoricalDtype(joint, ordered=True)
    return orders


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
        group = columns.positions(part.group, self.groups)[0]
        rows = np.flatnonzero((~np.isnan(target) | self.keep_unlabelled) & ~np.isnan(group))
        return rows, target[rows], group[rows].astype(int)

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
