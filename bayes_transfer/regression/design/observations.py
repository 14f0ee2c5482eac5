"""The rows of a fit with all that belongs to each: target, site, exposure, group and label."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from bayes_transfer.data import columns
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables import grouped
from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.data.tables.identifiers import INDIVIDUALS
from bayes_transfer.data.tables.partitions import Part, map_parts, per_row

MAX_GROUPS = 50_000
# A row's group is a position among the training groups, or one of these.
NEW_GROUP, TYPICAL_GROUP = -1, -2
_SAMPLE_CELLS = 20_000_000


@dataclass(frozen=True)
class Observations:
    """
    Attributes
    ----------
    values : as `Schema.values` gives them
    site : a position among the sites. One past the last stands for a new site.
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
    def new(cls, values: np.ndarray, site: Any, exposure: Any = 1.0) -> Observations:
        """Rows to predict."""
        count, places = len(values), np.arange(len(values))
        site, exposure = np.broadcast_to(site, count), np.broadcast_to(exposure, count)
        unknown, group = np.full(count, np.nan), np.full(count, NEW_GROUP)
        return cls(
            values, unknown, site, exposure, group, places, places, np.zeros((count, 0), bool)
        )

    def __len__(self) -> int:
        return len(self.site)

    def __getitem__(self, rows: Any) -> Observations:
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
        ranks = grouped.sample_ranks(sizes, limit)
        return self[np.concatenate([*map(add, sizes.cumsum() - sizes, ranks)])]

    def spaced(self, limit: int) -> Observations:
        """At most so many rows, evenly spaced, so that each site keeps its share."""
        if len(self) <= limit:
            return self
        return self[((np.arange(limit) + 0.5) * len(self) / limit).astype(int)]

    def chunks(self, size: int) -> Iterator[Observations]:
        return (self[start : start + size] for start in range(0, max(len(self), 1), size))


@dataclass(frozen=True)
class Table:
    """A `GroupedTable` with its ``extras``: each partition's positions, exposures and groups.

    ``named`` says which column gave ``y``, the site or the exposure, where one did. With ``trials``
    the exposure is a number of trials. A table that is needed ``whole`` is never sampled.
    """

    grouped: GroupedTable
    extras: Sequence[np.ndarray]
    role: str
    named: dict[str, str]
    exposed: bool
    has_groups: bool
    trials: bool = False
    whole: bool = False

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        site: Any,
        group: Any,
        exposure: Any,
        trials: Any,
        *,
        role: str,
        **reading: Any,
    ) -> Table:
        """The arguments are those of an estimator's ``fit``."""
        if trials is not None and exposure is not None:
            raise ValueError("Pass `trials` for successes or `exposure` for a rate, but not both.")
        exposure = exposure if trials is None else trials
        given = {"exposure": exposure, "group": group}
        frame = X if columns.is_dask(X) else columns.as_frame(X)[0]
        called = {"exposure": "exposure" if trials is None else "trials", "group": "group"}
        series = {k: _column(frame, X, v, called[k]) for k, v in given.items() if v is not None}
        if taken := [value for value in given.values() if isinstance(value, str)]:
            X = frame.drop(columns=taken)
        table = GroupedTable.read(X, y, site, role=role, **reading)
        repeated = [name for name, fault in table.schema.left_out.items() if fault == INDIVIDUALS]
        if group is None and repeated:
            group = frame[repeated[0]]
            series["group"] = group.compute() if columns.is_dask(group) else group
            warnings.warn(
                f"{repeated[0]!r} is taken as `group`, so each of its individuals has an intercept "
                "of its own, and predictions are for new ones. If it is a factor, make it a pandas "
                "Categorical with another name than an identifier's.",
                columns.SuspectDataWarning,
                stacklevel=5,
            )
        lengths = map_parts(_length, table.parts)
        extras = np.c_[np.arange(sum(lengths)), np.full((sum(lengths), 2), [1.0, NEW_GROUP])]
        for name, values in series.items():
            if len(values) != len(extras):
                raise ValueError(f"{called[name]} must hold one value for each of the rows of X.")
        if exposure is not None:
            extras[:, 1] = columns.numbers(series["exposure"], f"The {called['exposure']}")
        if group is not None:
            extras[:, 2] = columns.encode(series["group"], "The group")[0]
        names = {"y": y, "site": site, called["exposure"]: exposure}
        named = {key: value for key, value in names.items() if isinstance(value, str)}
        if isinstance(getattr(y, "name", None), str):
            named["y"] = y.name
        pieces = np.split(extras, np.cumsum(lengths)[:-1])
        exposed, has_groups = exposure is not None, group is not None
        if has_groups:
            _check_measured_with_target(table)
        return cls(table, pieces, role, named, exposed, has_groups, trials is not None, has_groups)

    def sample(self) -> tuple[Observations, np.ndarray]:
        """All rows or a fixed sample, by site, and each site's labelled and unlabelled rows.

        Small sites are kept whole, and so are the labelled rows among many unlabelled ones.
        """
        table, reader = self.grouped, replace(self.grouped, parts=())
        counts = np.array(map_parts(partial(_count, reader), table.parts))
        limit = min(grouped.SAMPLE_ROWS, _SAMPLE_CELLS // len(table.schema.names))
        ranks = grouped.sample_ranks(counts.sum(axis=0), counts.sum() if self.whole else limit)
        wanted = [
            [r[(r >= s) & (r < s + n)] - s for r, s, n in zip(ranks, start, count, strict=True)]
            for start, count in zip(counts.cumsum(axis=0) - counts, counts, strict=True)
        ]
        pieces = map_parts(partial(_take, reader), table.parts, self.extras, wanted)
        fields = zip(*(vars(piece).values() for piece in pieces), strict=True)
        rows = Observations(*map(np.concatenate, fields))
        # Ordered by content, so that subsamples ignore the order of the table.
        rows = rows[np.lexsort([rows.target, rows.site])]
        if self.has_groups:
            rows = replace(rows, group=_nested_groups(rows))
        if self.trials:
            check_trials(rows.exposure, rows.label, rows.target)
        return rows, counts.sum(axis=0).reshape(-1, 2)

    def total(self, statistic: Callable[[Observations], Any]) -> Any:
        """The sum of ``statistic`` over chunks of all labelled rows, computed where they lie."""
        function = partial(_total, replace(self.grouped, parts=()), statistic)
        sums = map_parts(function, self.grouped.parts, self.extras)
        return reduce(add, (value for value in sums if value is not None))


def check_exposure(exposure: np.ndarray, labels: Any) -> np.ndarray:
    if (wrong := ~(exposure > 0)).any():
        raise ValueError(
            f"The exposure must be positive, but is {exposure[wrong.argmax()]:g} in row "
            f"{labels[wrong.argmax()]}. Correct it, or remove rows with no time at risk or trials."
        )
    return exposure


def check_trials(trials: np.ndarray, labels: Any, successes: Any = 0) -> None:
    if (wrong := (trials % 1 != 0) | (successes > trials)).any():
        raise ValueError(
            f"`trials` is {trials[wrong.argmax()]:g} in row {labels[wrong.argmax()]}, but must be "
            "a whole number, and no less than the row's successes. Correct it."
        )


def _check_measured_with_target(table: GroupedTable) -> None:
    """Exports of repeated measures often have a person's own values on a row without a target."""
    seen = reduce(add, map_parts(partial(_measured, replace(table, parts=())), table.parts))
    if names := seen.index[seen["all"].gt(0) & seen["labelled"].eq(0)].tolist():
        raise ValueError(
            f"{names[:10]} have values only in rows without a target. If they describe the "
            "individual, copy them to each of its rows, as in "
            f"X[{names[0]!r}] = X.groupby(the group)[{names[0]!r}].transform('first'). Otherwise "
            "leave them out."
        )


def _measured(table: GroupedTable, part: Part) -> pd.DataFrame:
    positions, target, _ = table.targets(part)
    labelled = part.X.iloc[positions[~np.isnan(target)]]
    return pd.DataFrame({"all": part.X.count(), "labelled": labelled.count()})


def _column(frame: Any, given: Any, value: Any, name: str) -> pd.Series:
    if not columns.is_dask(frame):
        return per_row(frame, paired(value, given, name), name)
    if not (isinstance(value, str) and value in frame.columns):
        raise TypeError(f"X is a Dask DataFrame, so {name} must be the name of one of its columns.")
    return frame[value].compute()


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


def _length(part: Part) -> int:
    return len(part.X)


def _strata(table: GroupedTable, part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Each row's site and whether it is labelled, as one number, and the rows' positions."""
    positions, target, site = table.targets(part)
    return 2 * site + np.isnan(target), positions


def _count(table: GroupedTable, part: Part) -> np.ndarray:
    return np.bincount(_strata(table, part)[0], minlength=2 * len(table.groups))


def _take(table: GroupedTable, part: Part, extras: np.ndarray, ranks: Any) -> Observations:
    strata, positions = _strata(table, part)
    order = np.argsort(strata, kind="stable")
    starts = np.searchsorted(strata[order], np.arange(len(ranks)))
    return _rows(table, part, extras, positions[order[np.concatenate([*map(add, starts, ranks)])]])


def _total(table: GroupedTable, statistic: Any, part: Part, extras: np.ndarray) -> Any:
    strata, positions = _strata(table, part)
    positions = positions[np.argsort(strata, kind="stable")][np.sort(strata) % 2 == 0]
    chunks = (positions[i : i + 100_000] for i in range(0, len(positions), 100_000))
    sums = [statistic(_rows(table, part, extras, chunk)) for chunk in chunks]
    return reduce(add, sums) if sums else None


def _rows(table: GroupedTable, part: Part, extras: np.ndarray, chosen: np.ndarray) -> Observations:
    rows = table.numbers(Part(*(values.iloc[chosen] for values in part)))[1]
    position, exposure, group = extras[chosen].T
    label = part.X.index[chosen].to_flat_index().to_numpy()
    check_exposure(exposure, label)
    return Observations(
        rows.values,
        rows.target,
        rows.group,
        exposure,
        group.astype(int),
        position.astype(int),
        label,
        np.zeros((len(label), 0), bool),
    )
