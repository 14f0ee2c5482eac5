"""What the classical multi-task estimators share: their input, and the choice of a set."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import Schema, label
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.samples import standardise
from bayes_transfer.invariance.classical.base import COLLINEAR, Line, TableRegressor
from bayes_transfer.invariance.classical.search import SubsetSearch
from bayes_transfer.multitask.inputs import members
from bayes_transfer.runtime.constructors import with_constructor
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike


@dataclass(frozen=True)
class Tasks:
    """Standardised rows ``[1, X, y]``, with NaN for an unknown ``y``, and each one's task."""

    rows: np.ndarray
    task: np.ndarray
    target: int

    @property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.rows[:, -1])

    @property
    def own(self) -> np.ndarray:
        """The labelled rows of the target task."""
        return self.rows[self.labelled & (self.task == self.target)]


@with_constructor
class TaskRegressor(TableRegressor):
    """A linear regression for ``target_task``, learnt from the rows of several tasks."""

    target_task: Hashable = None

    def fit(self, X: TableLike, y: ColumnLike, task: ColumnLike = None) -> Self:
        """``X`` is numeric and complete, and ``y`` is NaN in unlabelled rows."""
        given = np.asarray(y := paired(y, X, "y"))
        unknown = pd.isna(given) if given.shape else np.zeros(1, bool)
        y = np.where(unknown, 0, given) if unknown.any() else y
        X, y, codes, names = self._read_grouped(X, y, task, "task", unknown.reshape(-1))
        names, known = [label(name) for name in names], ~np.isnan(y)
        if self.target_task is None or label(self.target_task) not in names:
            raise ValueError(
                f"target_task is {self.target_task!r}, but the tasks are {names[:30]}. Name the "
                "one to predict in."
            )
        if not known.any():
            raise ValueError("No row has a target. Check that y is the right column.")
        columns, centre, scale = standardise(X)
        _, (mean,), (deviation,) = standardise(y[known, None])
        rows = np.c_[np.ones(len(y)), columns, np.where(known, (y - mean) / deviation, np.nan)]
        found = self._coefficients(Tasks(rows, codes, names.index(label(self.target_task))))
        slopes = deviation * found[1:] / scale
        return self._keep(Line(slopes, float(mean + deviation * found[0] - centre @ slopes)))

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        """The intercept and the slopes, in standardised units."""
        raise NotImplementedError

    def _require(self, tasks: Tasks, least: int) -> None:
        if len(tasks.own) < least:
            raise ValueError(
                f"{type(self).__name__} needs at least {least} labelled row(s) in the task "
                f"{self.target_task!r}, which has {len(tasks.own)}. MultiTaskRegressor works with "
                "any number."
            )


@with_constructor
class SetRegressor(TaskRegressor):
    """A `TaskRegressor` that models the covariance of ``[X, y]``, given an invariant set."""

    _: KW_ONLY
    invariant: Collection[Hashable] | None = None
    random_state: Seed = None

    def _shared_columns(self, tasks: Tasks) -> np.ndarray:
        """Set ``subset_``, and return it with the intercept as a mask over ``[1, X]``."""
        names, own = self._names(), tasks.own
        self._require(tasks, own.shape[1])
        sizes, directions = np.linalg.eigh(own.T @ own / len(own))
        if sizes[0] < COLLINEAR:
            involved = np.abs(directions[1:, 0]) > 0.05
            raise ValueError(
                f"In the labelled rows of {self.target_task!r}, "
                f"{np.array([*names, 'the target'], object)[involved].tolist()} are constant or "
                "determine each other, so their covariance is singular. Leave one out, or use "
                "MultiTaskRegressor."
            )
        if self.invariant is None:
            rows, task = tasks.rows[tasks.labelled], tasks.task[tasks.labelled]
            search = SubsetSearch(target_environment=tasks.target, random_state=self.random_state)
            found = search.fit(rows[:, 1:-1], rows[:, -1], task).subset_
            chosen = np.isin(np.arange(len(names)), found)
        else:
            chosen = members(self.invariant, Schema(names.tolist(), [None] * len(names), True))
        self.subset_ = names[chosen].tolist()
        return np.r_[True, chosen]


def regression(moments: np.ndarray) -> np.ndarray:
    """The coefficients of the last column on the others, from their second moments."""
    return np.linalg.lstsq(moments[:-1, :-1], moments[:-1, -1], rcond=COLLINEAR / 100)[0]
