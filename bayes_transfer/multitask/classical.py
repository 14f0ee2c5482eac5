"""Multi-task learning as the thesis has it (section 3.3), and the baselines of its Table 3.3.

The baselines ignore unlabelled rows.
"""

from collections.abc import Collection, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayes_transfer.data.columns import Schema, label
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.data.validation import positive_number, standardise
from bayes_transfer.invariance.classical.base import COLLINEAR, Line, TableRegressor
from bayes_transfer.invariance.classical.least_squares import FOLDS
from bayes_transfer.invariance.classical.search import SubsetSearch
from bayes_transfer.multitask import solvers
from bayes_transfer.multitask.inputs import members
from bayes_transfer.multitask.solvers import Block, Known, regression
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

__all__ = [
    "ConstrainedRegressor",
    "EMRegressor",
    "FeatureLearningRegressor",
    "PlugInRegressor",
    "PooledRegressor",
    "TargetOnlyRegressor",
]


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

    def _known(self, tasks: Tasks) -> Known:
        """The moments from the target task's rows, and the regression from all labelled ones."""
        shared, x = self._shared_columns(tasks), tasks.rows[tasks.task == tasks.target, :-1]
        rows = tasks.rows[tasks.labelled][:, np.r_[shared, True]]
        alpha = regression(rows.T @ rows)
        variance = np.mean((rows[:, -1] - rows[:, :-1] @ alpha) ** 2)
        return Known(x.T @ x / len(x), shared, alpha, float(variance))


class EMRegressor(SetRegressor):
    """The regression in one Gaussian for ``[X, y]``, fitted by EM with some data hidden (3.3.1).

    The other tasks' predictors outside the invariant set are treated as missing, so those tasks
    lend only the law of the target and the set. The target task's unlabelled rows are used too.
    Unlike the thesis's, the Gaussian has a mean.

    Parameters
    ----------
    target_task
        The task to predict in. It needs two more labelled rows than there are predictors.
    invariant
        The predictors of the set. By default it is chosen among those that a test of invariance
        accepts, by five-fold cross-validation on the target task (section 3.3.2.1).
    random_state
        Seeds that choice.

    Attributes
    ----------
    coef_, intercept_, subset_
    log_likelihoods_ : ndarray
        Equation (3.20) for the standardised columns, at the start and after each cycle.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        shared, rows, own = self._shared_columns(tasks), tasks.rows, tasks.own
        target, everything = tasks.task == tasks.target, np.ones_like(shared)
        blocks = [
            Block.of(rows[~target & tasks.labelled], np.r_[shared, True]),
            Block.of(own, np.r_[everything, True]),
            Block.of(rows[target & ~tasks.labelled], np.r_[everything, False]),
        ]
        moments, self.log_likelihoods_ = solvers.maximise(blocks, own.T @ own / len(own))
        return regression(moments)


class PlugInRegressor(SetRegressor):
    """The thesis's naive estimator (3.3.1.1). It often does worse than the target's own rows.

    The covariances of the target with the invariant set are replaced by those that the shared
    regression implies, and its covariances with the other predictors are left as they were. The
    parameters and attributes are those of `EMRegressor`, less ``log_likelihoods_``.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        known = self._known(tasks)
        moments, shared = known.predictors, known.shared
        implied = moments[:, shared] @ known.alpha
        sampled = np.r_[0, np.cov(tasks.own[:, 1:].T, ddof=0)[-1, :-1]] + moments[0] * implied[0]
        return np.linalg.solve(moments, np.where(shared, implied, sampled))


class ConstrainedRegressor(SetRegressor):
    """`PlugInRegressor` with the remaining covariances chosen by maximum likelihood.

    It trusts the predictors' covariance, so it needs very many unlabelled rows. The parameters and
    attributes are those of `EMRegressor`, less ``log_likelihoods_``.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        return solvers.constrained(self._known(tasks), tasks.own)


class TargetOnlyRegressor(TaskRegressor):
    """Least squares on the labelled rows of ``target_task``; see ``coef_`` and ``intercept_``."""

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        self._require(tasks, 1)
        mean = tasks.own.mean(axis=0)
        centred = (tasks.own - mean)[:, 1:]
        slopes = regression(centred.T @ centred)
        return np.r_[mean[-1] - mean[1:-1] @ slopes, slopes]


class PooledRegressor(TaskRegressor):
    """Least squares on the labelled rows of all tasks; see ``coef_`` and ``intercept_``."""

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        rows = tasks.rows[tasks.labelled]
        return regression(rows.T @ rows)


@with_constructor
class FeatureLearningRegressor(TaskRegressor):
    """Multi-task feature learning (Argyriou, Evgeniou and Pontil, 2007).

    Each task has its own line. Their standardised slopes, as a matrix W, minimise the squared error
    plus ``penalty`` times the square of W's trace norm, which draws them into a common subspace.

    Parameters
    ----------
    target_task
        The task to predict in.
    penalty
        By default it is chosen by five-fold cross-validation on the target task.

    Attributes
    ----------
    coef_, intercept_, penalty_
    """

    _: KW_ONLY
    penalty: float | None = None

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        penalty = None if self.penalty is None else positive_number("penalty", self.penalty)
        self._require(tasks, FOLDS if penalty is None else 1)
        rows = tasks.rows[tasks.labelled]
        present, task = np.unique(tasks.task[tasks.labelled], return_inverse=True)
        grams = Moments.of(rows[:, :-1], rows[:, -1], task, len(present)).gram
        target = int(np.searchsorted(present, tasks.target))
        self.penalty_ = float(penalty or solvers.best_penalty(grams, target, tasks.own))
        return solvers.learn_features(grams, np.array(self.penalty_), 1e-7)[target]
