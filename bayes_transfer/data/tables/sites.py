"""A table whose rows belong to sites (environments or tasks), in memory or on Dask's workers.

Both kinds go through the same code, one partition at a time, so they give the same answer. Only
counts, a bounded sample of rows and whatever `SiteTable.total` adds up leave the workers.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from operator import add
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.columns import MAX_LEVELS, MAX_PREDICTORS, Schema
from bayes_transfer.data.tables import missing
from bayes_transfer.data.tables.partitions import Part, Partition, Rows, map_parts, split
from bayes_transfer.data.tables.suspects import (
    SUMMARY,
    RowScreen,
    leave_out_columns,
    leave_out_rows,
)
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, TableLike

MAX_SITES = 500
SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 20_000_000
_CHUNK_ROWS = 100_000


@dataclass(frozen=True)
class _Survey:
    """What one pass over a partition finds."""

    length: int
    counts: Counter[str]
    unlabelled: int
    levels: dict[Hashable, list[str]]
    identifiers: set[Hashable]
    classes: dict[str, str | float]
    dtypes: tuple[np.dtype, np.dtype]
    categories: dict[Hashable, pd.Index]


@dataclass(frozen=True)
class SiteTable:
    """The rows that have a target or, with ``keep_unlabelled``, all rows.

    Attributes
    ----------
    extras : for each of ``parts``, further numbers by row, as in `Rows`
    sites : their labels, sorted
    counts : rows by partition and site
    classes : the values of a categorical target, sorted; None for a numeric one
    ordered : whether the target is an ordered Categorical, whose order ``classes`` then has
    role : the word for a site in messages
    """

    parts: Sequence[Partition]
    extras: Sequence[pd.DataFrame]
    schema: Schema
    sites: list[str]
    counts: np.ndarray
    classes: Sequence[Hashable] | None
    keep_unlabelled: bool
    ordered: bool
    role: str

    @classmethod
    def read(
        cls,
        X: TableLike,
        y: ColumnLike,
        site: ColumnLike,
        *,
        role: str = "environment",
        categorical: bool = False,
        keep_unlabelled: bool = False,
        missing_values: missing.MissingValues = None,
        screen: bool = True,
        predictor_codes: bool = True,
    ) -> Self:
        """Validate a table. ``y`` and ``site`` hold a value per row, or name columns of ``X``.

        Rows of sums, codes for missing values, identifiers and copies of the target or the site are
        named in warnings and left out, unless ``screen`` is off. Without ``predictor_codes``, a
        number such as -999 stays in a predictor, though not in the target, and a date such as
        1900-01-01 is still a code. ``missing_values`` are the user's own codes: one, a list, or a
        dict of those by column.
        """
        parts, example, named = split(X, y, site, role)
        if not 1 <= example.shape[1] <= MAX_PREDICTORS:
            raise ValueError(
                f"X has {example.shape[1]:,} feature(s) (shape={example.shape}) while a minimum of "
                f"1 is required, and at most {MAX_PREDICTORS:,}. Pass one column per predictor."
            )
        codes, missing_target = missing.named_codes(missing_values, example.columns.tolist(), y)
        if codes or missing_target:
            parts, example = missing.blank_parts(parts, example, codes, missing_target)
        factors = [name for name, column in example.items() if columns.is_factor(column)]
        row_screen = RowScreen(factors, categorical, keep_unlabelled, screen, predictor_codes)
        parts, details = leave_out_rows(parts, row_screen)
        surveys = map_parts(partial(_survey, factors, role, categorical, keep_unlabelled), parts)
        y_dtype, site_dtype = surveys[0].dtypes
        spellings = [name for survey in surveys for name in survey.counts]
        sites = columns.distinct(spellings, f"The {role}", site_dtype)
        if len(sites) > MAX_SITES:
            raise ValueError(
                f"There are {len(sites):,} {role}s; the limit is {MAX_SITES}. Check that "
                f"`{role}` names a site or period rather than a measurement, or merge some."
            )
        if unlabelled := sum(survey.unlabelled for survey in surveys):
            warn(f"The target is missing in {unlabelled:,} row(s), which are left out.")
        levels = {name: {x for s in surveys for x in s.levels[name]} for name in factors}
        for name in set.intersection(*(survey.identifiers for survey in surveys)):
            many = len(levels[name]) > MAX_LEVELS
            if screen and many and not columns.holds_numbers(levels[name]):
                levels[name], details[name] = set(), {"left_out": "an identifier"}
        counts = np.zeros((len(surveys), len(sites)), int)
        for row, survey in zip(counts, surveys, strict=True):
            places = columns.positions(pd.Series([*survey.counts], dtype=object), sites)[0]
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
        ends = np.cumsum([0, *(survey.length for survey in surveys)])
        extras = [pd.DataFrame(index=range(*span)) for span in pairwise(ends)]
        table = cls(parts, extras, schema, sites, counts, classes, keep_unlabelled, ordered, role)
        if not (screen and counts.sum()):
            return table
        declared = example.select_dtypes("category").columns
        return replace(table, schema=leave_out_columns(schema, table.sample(), role, declared))

    @cached_property
    def strata(self) -> np.ndarray:
        """Partition x site x 2: the numbers of rows with a target and without."""
        if not self.keep_unlabelled:
            return np.dstack([self.counts, 0 * self.counts])
        return np.array(map_parts(self._reader._count, self.parts))

    def sample(self, whole: bool = False) -> Rows:
        """The rows by site. Of a large table that is not wanted ``whole``, a fixed random sample.

        That keeps small sites whole, and so the labelled rows among many unlabelled ones. It
        depends on the order of the rows, but not on how they are partitioned.
        """
        counts = self.strata.reshape(len(self.parts), -1)
        limit = min(SAMPLE_ROWS, _SAMPLE_CELLS // len(self.schema.names))
        ranks = sample_ranks(counts.sum(axis=0), counts.sum() if whole else limit)
        wanted = [
            [r[(r >= s) & (r < s + n)] - s for r, s, n in zip(ranks, start, count, strict=True)]
            for start, count in zip(counts.cumsum(axis=0) - counts, counts, strict=True)
        ]
        pieces = map_parts(self._reader._take, self.parts, self.extras, wanted)
        *arrays, extras = zip(*(vars(piece).values() for piece in pieces), strict=True)
        values, target, site = map(np.concatenate, arrays)
        rows = Rows(values, target, site, pd.concat(extras))
        return rows[np.lexsort([rows.extras.index, rows.site])]

    def total[T](self, statistic: Callable[[Rows], T]) -> T:
        """The sum of ``statistic`` over chunks of all labelled rows, computed where they lie."""
        sums = map_parts(partial(self._reader._total, statistic), self.parts, self.extras)
        return reduce(add, (value for values in sums for value in values))

    def measured(self) -> pd.DataFrame:
        """Each predictor's number of values in ``all`` rows, and in the ``labelled`` ones."""
        return reduce(add, map_parts(self._reader._measured, self.parts))

    @property
    def _reader(self) -> Self:
        """A copy without the data, whose methods can be sent to Dask's workers."""
        return replace(self, parts=(), extras=())

    def _located(self, part: Part) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's target, site and stratum. The last two are NaN for a row that is not used."""
        if self.classes is None:
            target = columns.numbers(part.y, "The target")
        else:
            target = columns.positions(part.y, [*map(columns.label, self.classes)])[0]
        site = columns.positions(part.site, self.sites)[0]
        site = np.where(np.isnan(target) & (not self.keep_unlabelled), np.nan, site)
        return target, site, 2 * site + np.isnan(target)

    def _count(self, part: Part) -> np.ndarray:
        strata = self._located(part)[2]
        strata = strata[~np.isnan(strata)].astype(int)
        return np.bincount(strata, minlength=2 * len(self.sites)).reshape(-1, 2)

    def _measured(self, part: Part) -> pd.DataFrame:
        labelled = part.X[self._located(part)[2] % 2 == 0]
        return pd.DataFrame({"all": part.X.count(), "labelled": labelled.count()})

    def _take(self, part: Part, extras: pd.DataFrame, ranks: list[np.ndarray]) -> Rows:
        """The rows that have these ``ranks`` within each stratum."""
        order = np.argsort(strata := self._located(part)[2], kind="stable")
        starts = np.searchsorted(strata[order], np.arange(len(ranks)))
        return self._rows(part, extras, order[np.concatenate([*map(add, starts, ranks)])])

    def _total[T](
        self, statistic: Callable[[Rows], T], part: Part, extras: pd.DataFrame
    ) -> list[T]:
        """The sum over one partition in a list, which is empty if it has no labelled row."""
        order = np.argsort(strata := self._located(part)[2], kind="stable")
        order = order[strata[order] % 2 == 0]
        chunks = (order[i : i + _CHUNK_ROWS] for i in range(0, len(order), _CHUNK_ROWS))
        sums = (statistic(self._rows(part, extras, chunk)) for chunk in chunks)
        return [reduce(add, sums)] if len(order) else []

    def _rows(self, part: Part, extras: pd.DataFrame, chosen: np.ndarray) -> Rows:
        part = Part(*(values.iloc[chosen] for values in part))
        target, site, _ = self._located(part)
        extras = extras.iloc[chosen].assign(label=part.X.index.to_flat_index().to_numpy())
        values = self.schema.values(part.X[self.schema.names])
        return Rows(values, target, site.astype(int), extras)


def sample_ranks(sizes: np.ndarray, limit: int) -> list[np.ndarray]:
    """For each site, which of its rows to keep so that all come to at most ``limit``."""
    ordered = np.sort(sizes)
    shares = (limit - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)
    cap = max(shares.max(), 1)
    rng = np.random.default_rng(0)
    return [
        np.arange(n) if n <= cap else np.sort(rng.choice(n, cap, replace=False, shuffle=False))
        for n in sizes
    ]


def _survey(
    factors: list[Hashable], role: str, categorical: bool, keep_unlabelled: bool, part: Part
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
    summaries = (part.site == SUMMARY).fillna(False).to_numpy(bool)
    unlabelled, labelled = int((~labelled & ~summaries).sum()), labelled & ~summaries
    codes, names = columns.factorize(part.site[labelled])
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
    declared = [n for n in factors if part.X[n].dtype == "category"]
    categories = {n: part.X[n].cat.categories for n in declared if len(levels[n]) <= MAX_LEVELS}
    dtypes = part.y.dtype, part.site.dtype
    length = len(part.X)
    return _Survey(length, counts, unlabelled, levels, identifiers, classes, dtypes, categories)


def _orders(surveys: Sequence[_Survey]) -> dict[Hashable, pd.CategoricalDtype]:
    """Each Categorical's order. Partitions that sorted their own categories are sorted as one."""
    orders = {}
    for name in surveys[0].categories:
        own = [survey.categories[name] for survey in surveys if name in survey.categories]
        joint = reduce(pd.Index.append, own).unique()
        if all(categories.is_monotonic_increasing for categories in own):
            joint = joint.sort_values()
        orders[name] = pd.CategoricalDtype(joint, ordered=True)
    return orders
