"""From a table to standardised terms, their statistics by pattern, and a sample for checks."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from bayes_transfer.data.tables.columns import Schema
from bayes_transfer.data.tables.encoding import Encoding, informative
from bayes_transfer.data.tables.grouped import GroupedTable, Rows
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.screening import bent
from bayes_transfer.multitask.patterns import Patterns

MAX_TERMS = 300
MAX_COEFFICIENTS = 20_000
CHECKED_ROWS = 5000
_SURVEYED_ROWS = 40_000
# If the cross-products of all possible curves would be larger than this, none is tested for.
_MAX_TESTED_CELLS = 20_000_000


@dataclass(frozen=True)
class Design:
    """How rows become ``z = [1, terms, (y - centre) / unit]``.

    Attributes
    ----------
    kept : the predictors that vary, which ``encoding`` covers
    constants : the value of each other predictor, or NaN if it has none
    unit, scale : the size of the noise within a task, and the target's deviation in that unit
    """

    kept: np.ndarray
    constants: np.ndarray
    encoding: Encoding
    centre: float
    unit: float
    scale: float

    def terms(self, values: np.ndarray) -> np.ndarray:
        """``[1, terms]`` from the values of all the predictors, with NaN for gaps."""
        return np.c_[np.ones(len(values)), self.encoding.terms(values[:, self.kept])]

    def rows(self, rows: Rows) -> np.ndarray:
        return np.c_[self.terms(rows.values), (rows.target - self.centre) / self.unit]

    def names(self, schema: Schema) -> list[str]:
        """Of the coefficients."""
        names = self.encoding.names(schema.select(self.kept))
        return ["(intercept)" if "intercept" in names else "intercept", *names]


@dataclass(frozen=True)
class _Survey:
    """Each predictor's range, and at most ``limit`` labelled rows of each task.

    They are those with the lowest hashes, so that the choice ignores how a table is partitioned.
    """

    limit: int
    extremes: np.ndarray
    rows: Rows

    @classmethod
    def of(cls, limit: int, rows: Rows) -> _Survey:
        return cls(limit, rows.values, rows[~np.isnan(rows.target)]).reduced()

    def __add__(self, other: _Survey) -> _Survey:
        rows = Rows.join([self.rows, other.rows])
        return _Survey(self.limit, np.r_[self.extremes, other.extremes], rows).reduced()

    def reduced(self) -> _Survey:
        extremes = np.array([np.fmin.reduce(self.extremes), np.fmax.reduce(self.extremes)])
        return _Survey(self.limit, extremes, thin(self.rows, self.limit))


def thin(rows: Rows, limit: int) -> Rows:
    """At most ``limit`` rows of each task, chosen by their hashes, and ordered by task."""
    rows = rows[np.argsort(rows.group, kind="stable")]
    if np.bincount(rows.group, minlength=1).max() <= limit:
        return rows
    hashes = pd.util.hash_pandas_object(pd.DataFrame(np.c_[rows.values, rows.target]), index=False)
    order = np.lexsort([hashes.to_numpy(), rows.group])
    rank = np.arange(len(order)) - np.searchsorted(rows.group, rows.group)
    return rows[np.sort(order[rank < limit])]


def reduce_table(table: GroupedTable, nonlinear: bool | str) -> tuple[Design, Patterns, Rows]:
    """The design, the statistics of all rows, and a sample of the labelled ones."""
    schema, tasks = table.schema, len(table.groups)
    _check_size(len(schema.names), tasks)
    survey = table.total(partial(_Survey.of, max(_SURVEYED_ROWS // tasks, 200)))
    labelled, varies = survey.rows, informative(survey.extremes)
    _check_values(schema, labelled.target, survey.extremes[0], varies)

    kept, sample = np.flatnonzero(varies), table.sample().values
    # A rare value may be in neither sample, and its column still needs a scale.
    rare = ~informative(sample) & varies
    sample = np.r_[sample, np.where(rare, survey.extremes, np.nan)]
    encoding = Encoding.learn(sample[:, kept], schema.select(kept))
    _check_size(len(encoding.owner), tasks)
    centre, deviation = labelled.target.mean(), labelled.target.std()
    design = Design(kept, survey.extremes[0], encoding, centre, deviation, 1.0)
    if nonlinear:
        design = _with_curves(design, labelled, tasks, everywhere=nonlinear != "auto")
        _check_size(len(design.encoding.owner), tasks)
    noise = _noise(_moments(design, labelled, tasks))
    design = replace(design, unit=deviation * noise, scale=1 / noise)

    counts = np.bincount(labelled.group)
    most = max(n for n in range(1, CHECKED_ROWS + 1) if np.minimum(counts, n).sum() <= CHECKED_ROWS)
    return design, table.total(partial(_patterns, design)), thin(labelled, most)


def _patterns(design: Design, rows: Rows) -> Patterns:
    return Patterns.of(design.rows(rows), rows.group)


def _moments(design: Design, rows: Rows, tasks: int) -> Moments:
    """Rough ones, with each gap at its column's mean."""
    z = np.nan_to_num(design.rows(rows))
    return Moments.of(z[:, :-1], z[:, -1], rows.group, tasks).settled()


def _with_curves(design: Design, rows: Rows, tasks: int, everywhere: bool) -> Design:
    values = rows.values[:, design.kept]
    measured = np.flatnonzero(informative(values)).tolist()
    curved = replace(design, encoding=design.encoding.with_curves(values, measured))
    if everywhere or not curved.encoding.curves:
        return curved
    if len(curved.encoding.owner) ** 2 * tasks > _MAX_TESTED_CELLS:
        return design
    chosen = bent(_moments(curved, rows, tasks), curved.encoding)
    return replace(design, encoding=design.encoding.with_curves(values, chosen))


def _noise(moments: Moments) -> float:
    """Of each task's own regression, leaning on the target's deviation if few rows are spare."""
    squares, ranks = moments.least_squares()
    spare = np.maximum(moments.count - ranks, 0).sum()
    return max(float(np.sqrt((squares.sum() + 0.5 / (1 + spare)) / (spare + 1))), 1e-3)


def _check_size(terms: int, tasks: int) -> None:
    if terms > MAX_TERMS or terms * tasks > MAX_COEFFICIENTS:
        raise ValueError(
            f"The predictors make at least {terms:,} terms (numbers, levels and curves) in each of "
            f"{tasks} tasks. The limits are {MAX_TERMS} terms, and {MAX_COEFFICIENTS:,} over all "
            "tasks. Leave out some predictors, merge rare levels, or pass nonlinear=False."
        )


def _check_values(schema: Schema, target: np.ndarray, low: np.ndarray, varies: np.ndarray) -> None:
    if len(target) < 3:
        raise ValueError(
            f"Only {len(target)} row(s) have a target, and at least 3 are needed. Check that y is "
            "the right column, and that its values were read as numbers."
        )
    if not informative(target):
        raise ValueError(
            f"The target is {target[0]:g} in every labelled row, so there is nothing to learn. "
            "Check that y is the right column."
        )
    if not varies.any():
        raise ValueError(
            "Every predictor is constant or empty, so there is nothing to learn from. "
            "Check that the columns were read as intended."
        )
    if empty := [name for name, value in zip(schema.names, low, strict=True) if np.isnan(value)]:
        warnings.warn(
            f"The column(s) {empty[:10]} are empty in every task, so they are not used.",
            stacklevel=5,
        )
