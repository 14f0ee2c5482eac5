"""The rows of a fit with all that belongs to each: target, site, exposure, group and label."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.tables.partitions import Rows, whole_column
from bayes_transfer.data.tables.screening import INDIVIDUALS
from bayes_transfer.data.tables.sites import SiteTable, sample_ranks
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, TableLike

MAX_GROUPS = 50_000
# A row's group is a position among the training groups, or one of these.
NEW_GROUP, TYPICAL_GROUP = -1, -2


class Sizes(TypedDict, total=False):
    """The columns that the methods which predict take as keywords, beside the predictors."""

    exposure: ColumnLike
    trials: ColumnLike


class PerRow(Sizes, total=False):
    """Those that ``fit`` takes. Each becomes the field of `Observations` that has its name."""

    group: ColumnLike


@dataclass(frozen=True)
class Observations:
    """Rows as numbers, from reading to prediction.

    Attributes
    ----------
    values : as `Schema.values` gives them
    site : a position among the sites. One past the last stands for a new site.
    exposure : the time at risk, or the number of trials
    position, label : each row's place in the user's table, and its name there
    far : row x level, whether the row is at each level that far values have
    """

    values: np.ndarray
    target: np.ndarray
    site: np.ndarray
    exposure: np.ndarray
    group: np.ndarray
    position: np.ndarray
    label: np.ndarray
    far: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, site: np.ndarray | int, **given: np.ndarray) -> Observations:
        """The fields that are not ``given`` are those of plain rows whose target is not known."""
        count = len(values)
        defaults = {
            "target": np.full(count, np.nan),
            "exposure": np.ones(count),
            "group": np.full(count, NEW_GROUP),
            "position": np.arange(count),
            "label": np.arange(count),
            "far": np.zeros((count, 0), bool),
        }
        return cls(values, site=np.full(count, site), **defaults | given)

    @classmethod
    def from_rows(cls, rows: Rows) -> Observations:
        """Some rows of a `Table`, with their exposure checked."""
        extras = rows.extras.rename(columns={"trials": "exposure"}).reset_index(names="position")
        arrays = {name: values.to_numpy() for name, values in extras.items()}
        found = cls.of(rows.values, rows.site, target=rows.target, **arrays)
        check_exposure(found.exposure, found.label)
        return found

    def __len__(self) -> int:
        return len(self.site)

    def __getitem__(self, rows: np.ndarray | slice) -> Observations:
        return Observations(*(values[rows] for values in vars(self).values()))

    @property
    def labelled(self) -> Observations:
        known = ~np.isnan(self.target)
        return self if known.all() else self[known]

    def individuals(self, sites: int) -> np.ndarray:
        """How many each site has. A row that is in no group is one by itself."""
        first = np.unique(self.group, return_index=True)[1]
        counted = (self.group < 0) | np.isin(np.arange(len(self)), first)
        return np.bincount(self.site[counted], minlength=sites)

    def at(self, site: int) -> Observations:
        """The same rows, as if of new individuals at ``site``."""
        return replace(self, site=np.full(len(self), site), group=np.full(len(self), NEW_GROUP))

    def thinned(self, limit: int) -> Observations:
        """At most so many rows, with small sites whole. The rows must be ordered by site."""
        sizes = np.bincount(self.site)
        if len(self) <= limit:
            return self
        ranks = sample_ranks(sizes, limit)
        return self[np.concatenate([*map(add, sizes.cumsum() - sizes, ranks)])]

    def spaced(self, limit: int) -> Observations:
        """At most so many rows, evenly spaced, so that each site keeps its share."""
        if len(self) <= limit:
            return self
        return self[((np.arange(limit) + 0.5) * len(self) / limit).astype(int)]

    def chunks(self, size: int) -> Iterator[Observations]:
        return (self[start : start + size] for start in range(0, max(len(self), 1), size))


@dataclass(frozen=True)
class Table(SiteTable):
    """The arguments of ``fit``, read and checked. A table that is needed ``whole`` is not sampled.

    ``named`` says which column gave ``y``, the site, the exposure or the trials, where one did.
    """

    named: dict[str, str] = field(default_factory=dict)
    whole: bool = False

    @classmethod
    def of(
        cls, X: TableLike, y: ColumnLike, site: ColumnLike, per_row: PerRow, **reading: Any
    ) -> Table:
        """``reading`` are the options of `SiteTable.read`."""
        given = given_columns(per_row, PerRow)
        if "trials" in given and "exposure" in given:
            raise ValueError("Pass `trials` for successes or `exposure` for a rate, but not both.")
        series = {name: whole_column(X, value, name) for name, value in given.items()}
        frame: pd.DataFrame = X if columns.is_dask(X) else columns.as_frame(X)[0]
        if taken := [value for value in given.values() if isinstance(value, str)]:
            X = frame.drop(columns=taken)
        table = cls.read(X, y, site, **reading)
        repeated = [name for name, fault in table.schema.left_out.items() if fault == INDIVIDUALS]
        if repeated and "group" not in given:
            column = frame[repeated[0]]
            series["group"] = column.compute() if columns.is_dask(column) else column
            warn(
                f"{repeated[0]!r} is taken as `group`, so each of its individuals has an intercept "
                "of its own, and predictions are for new ones. If it is a factor, make it a pandas "
                "Categorical with another name than an identifier's.",
                columns.SuspectDataWarning,
            )
        extras = {
            name: columns.encode(values, "The group")[0]
            if name == "group"
            else columns.numbers(values, f"The {name}")
            for name, values in series.items()
        }
        if "group" in extras:
            _check_measured_with_target(table)
        names = {"y": y if isinstance(y, str) else getattr(y, "name", None), "site": site, **given}
        named = {k: v for k, v in names.items() if isinstance(v, str) and k != "group"}
        pieces = [
            piece.assign(**{name: values[piece.index] for name, values in extras.items()})
            for piece in table.extras
        ]
        return replace(table, extras=pieces, named=named, whole="group" in extras)

    def has(self, *names: str) -> bool:
        """Whether any of these columns of `PerRow` was given."""
        return any(name in self.extras[0] for name in names)

    @property
    def exposed(self) -> bool:
        return self.has("exposure", "trials")

    def observations(self) -> Observations:
        """All rows or a fixed sample, ordered by site."""
        rows = Observations.from_rows(self.sample(self.whole))
        # Within a site they are ordered by target, so that subsamples ignore the table's order.
        rows = rows[np.lexsort([rows.target, rows.site])]
        if self.has("trials"):
            check_trials(rows.exposure, rows.label, rows.target)
        return replace(rows, group=_nested_groups(rows)) if self.has("group") else rows


def given_columns(keywords: Mapping[str, object], kind: type) -> dict[str, ColumnLike]:
    """Those of a method's ``keywords`` that are not None. All must be keys of ``kind``."""
    if unknown := [name for name in keywords if name not in kind.__annotations__]:
        raise TypeError(
            f"Got an unexpected keyword argument {unknown[0]!r}. The columns that it takes are "
            f"{[*kind.__annotations__]}."
        )
    return {name: value for name, value in keywords.items() if value is not None}


def check_exposure(exposure: np.ndarray, labels: np.ndarray) -> None:
    if (wrong := ~(exposure > 0)).any():
        raise ValueError(
            f"The exposure must be positive, but is {exposure[wrong.argmax()]:g} in row "
            f"{labels[wrong.argmax()]}. Correct it, or remove rows with no time at risk or trials."
        )


def check_trials(trials: np.ndarray, labels: np.ndarray, successes: np.ndarray | int = 0) -> None:
    if (wrong := (trials % 1 != 0) | (successes > trials)).any():
        raise ValueError(
            f"`trials` is {trials[wrong.argmax()]:g} in row {labels[wrong.argmax()]}, but must be "
            "a whole number, and no less than the row's successes. Correct it."
        )


def _check_measured_with_target(table: SiteTable) -> None:
    """Exports of repeated measures often have a person's own values on a row without a target."""
    seen = table.measured()
    if names := seen.index[seen["all"].gt(0) & seen["labelled"].eq(0)].tolist():
        raise ValueError(
            f"{names[:10]} have values only in rows without a target. If they describe the "
            "individual, copy them to each of its rows, as in "
            f"X[{names[0]!r}] = X.groupby(the group)[{names[0]!r}].transform('first'). Otherwise "
            "leave them out."
        )


def _nested_groups(rows: Observations) -> np.ndarray:
    """Groups of one name at two sites are two. A row without a group is one by itself."""
    own = np.where(rows.group < 0, -1 - np.arange(len(rows)), rows.group)
    group = np.unique(np.c_[rows.site, own], axis=0, return_inverse=True)[1]
    if not group.max() < min(MAX_GROUPS, len(rows) - 1):
        raise ValueError(
            f"`group` makes {group.max() + 1:,} groups of {len(rows):,} rows. It must name the "
            f"individuals that were measured repeatedly, and at most {MAX_GROUPS:,} of them."
        )
    return group
