"""The multi-task regressor and classifier."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import validation
from bayes_transfer.diagnostics.site_validation import Validation
from bayes_transfer.inference.changes import Changes
from bayes_transfer.multitask import imputation, inputs, summary
from bayes_transfer.multitask.checks import Checks, Findings
from bayes_transfer.multitask.sharing import stack
from bayes_transfer.regression.design.observations import PerRow, Sizes
from bayes_transfer.regression.estimator import Candidate, Classifier, Regressor, TableEstimator
from bayes_transfer.regression.preparation import Prepared
from bayes_transfer.regression.results.effects import Drawn
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.withholding import blanked
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@with_constructor
class MultiTaskEstimator(TableEstimator[Findings, Checks]):
    """The base of `MultiTaskRegressor` and `MultiTaskClassifier`, which document it."""

    _role, _findings = "task", Findings

    _: KW_ONLY
    invariant: Collection[Hashable] | None = None

    def fit(
        self, X: TableLike, y: ColumnLike, task: ColumnLike = None, **per_row: Unpack[PerRow]
    ) -> Self:
        """Learn from the rows of two or more tasks, the one of interest among them.

        The arguments are those of `InvariantRegressor.fit`, with each row's ``task`` in place of
        its environment. Rows without a target are kept, as unlabelled ones.
        """
        return self._fit(X, y, task, per_row)

    def predict(self, X: TableLike, task: ColumnLike = None, **sizes: Unpack[Sizes]) -> np.ndarray:
        """The expected target of each row, or its most probable class.

        ``task`` is one task's name, one name per row, or a column of ``X`` that holds them. It may
        be left out if ``fit`` took the tasks from a column that ``X`` has too.
        """
        return self._query(X, sizes, task).predicted()

    def predict_interval(
        self, X: TableLike, task: ColumnLike = None, prob: float = 0.9, **sizes: Unpack[Sizes]
    ) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, from `predict_draws`.

        A regressor's interval is for each row's target, with its noise and its gaps. A classifier's
        is for each class's probability, and is also over ``class``.
        """
        return self._query(X, sizes, task).interval(prob)

    def predict_draws(
        self, X: TableLike, task: ColumnLike = None, **sizes: Unpack[Sizes]
    ) -> xr.Dataset:
        """``expected`` and ``outcome`` over ``(draw, sample)``; a classifier's also over ``class``.

        One draw is one state of the world for all rows, under the ``member`` that it names.
        """
        return self._query(X, sizes, task).draws()

    def score(
        self,
        X: TableLike,
        y: ColumnLike,
        task: ColumnLike = None,
        sample_weight: ColumnLike = None,
        **sizes: Unpack[Sizes],
    ) -> float:
        """R², or the share of classes predicted rightly, over the rows that have a target."""
        return self._query(X, sizes, task).score(y, sample_weight)

    def validate(
        self,
        X: TableLike,
        y: ColumnLike,
        task: ColumnLike = None,
        *,
        prob: float = 0.9,
        **per_row: Unpack[PerRow],
    ) -> Validation:
        """By task, the quality of predictions for rows that the fit has not seen.

        The table is that of `InvariantRegressor.validate`.
        """
        group = per_row.pop("group", None)
        query = self._query(X, per_row, task)
        return query.validate(y, np.array(self.tasks_)[query.rows.site], group, prob)

    def effects(
        self, prob: float = 0.9, task: Hashable = None, *, by: Hashable = None
    ) -> pd.DataFrame:
        """As `InvariantRegressor.effects`, or with ``task`` those in that task alone."""
        return super().effects(prob, by=by) if task is None else self._effects_in(task, prob, by)

    def impute(
        self,
        X: TableLike,
        y: ColumnLike = None,
        task: ColumnLike = None,
        *,
        prob: float = 0.9,
        draws: int = 400,
        random_state: Seed = None,
        **sizes: Unpack[Sizes],
    ) -> xr.Dataset:
        """What the gaps in ``X`` may hold, given the rest of their rows and any known targets.

        Returns
        -------
        xarray.Dataset
            ``mean``, ``lower`` and ``upper`` over ``sample`` and ``column``, in which measured
            values stay as they are. ``draws`` is over ``draw`` and ``cell``: the gaps only, placed
            by ``cell_sample`` and ``cell_column``. A factor has a column of zeros and ones for each
            level, such as ``sex[male]``, whose mean is that level's probability.
        """
        if self._changes.structural:
            raise ValueError("impute knows only the default model. Fit again without model=.")
        query = self._query(X, sizes, task).with_target(y)
        prob = validation.probability("prob", prob)
        draws = validation.positive_integer("draws", draws)
        return imputation.impute(query, prob, draws, self._generator(random_state))

    def model_data(
        self, X: TableLike, task: ColumnLike = None, **sizes: Unpack[Sizes]
    ) -> dict[str, np.ndarray]:
        """What ``pm.set_data`` needs to put these rows into `model_`, or into any member."""
        query = self._query(X, sizes, task)
        return query.fitted.model_data(query.rows, query.fitted.members[0])

    def sample_prior_predictive(
        self,
        X: TableLike,
        y: ColumnLike,
        task: ColumnLike = None,
        *,
        draws: int = 500,
        random_state: Seed = None,
        **per_row: Unpack[PerRow],
    ) -> xr.DataTree:
        """Draws of the parameters and of ``y`` from the priors that `fit` would use."""
        return self._prior_predictive(self._prepare(X, y, task, per_row), draws, random_state)

    def sample_posterior_predictive(
        self,
        X: TableLike | None = None,
        task: ColumnLike = None,
        *,
        random_state: Seed = None,
        **sizes: Unpack[Sizes],
    ) -> xr.DataTree:
        """Simulate ``y`` over ``row``: for ``X`` in ``task``, or for the training rows.

        Without ``X``, ``observed_data`` is there too. By default the draws follow from the fit's
        seed.
        """
        if X is None and task is not None:
            raise ValueError("`task` says where the rows of X belong. Pass X too, or neither.")
        return self._simulate(None if X is None else self._query(X, sizes, task), random_state)

    def summary(self) -> summary.Summary:
        """What is shared and what that gained: a string, with its tables as attributes."""
        found = None if self._state.caveat else self._effects()
        return summary.summarise(self._state, self._site_checks(), found)

    def check_tasks(self, prob: float = 0.9) -> pd.DataFrame:
        """Leave-one-out predictive checks of each task.

        ``error`` is the root mean square error, which for classes is the root of the Brier score.
        ``own_error`` is that of a ridge regression on the task's own rows, and ``gain`` the share
        of squared error that borrowing removed. Then come the ``log_score`` per row, the
        ``coverage`` of intervals, and the ``pvalue`` of a test that the rows follow their
        predictive distributions. A task without labels has NaN.
        """
        return self._site_checks().table(self._state, validation.probability("prob", prob))

    def plot_gain(self, ax: Axes | None = None) -> Axes:
        """The leave-one-out error of the smallest tasks, with and without borrowing."""
        from bayes_transfer.multitask import reporting

        return reporting.plot_gain(self.check_tasks(), ax)

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """Each task's leave-one-out coverage, against the probability of the interval."""
        from bayes_transfer.multitask import reporting

        return reporting.plot_coverage(self._state, self._site_checks(), ax)

    def report(self, path: PathLike, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: the summary, effects, plots and checks."""
        from bayes_transfer.multitask import reporting

        _, prob = self._state, validation.probability("prob", prob)
        writable_path(path)
        reporting.write_report(path, *self._without_rows(), prob)

    def _candidates(
        self, prepared: Prepared, rng: np.random.Generator
    ) -> tuple[list[Candidate], Findings]:
        problem, counts = prepared.problem, prepared.facts.counts
        schema, kept = problem.labels.schema, problem.design.terms.kept
        given = None if self.invariant is None else inputs.members(self.invariant, schema)[kept]
        if empty := np.array(problem.labels.sites)[counts[:, 0] == 0].tolist():
            warn(
                f"The task(s) {empty[:10]} have no labelled row. Predictions there rest on the "
                "other tasks alone, with intervals that allow for how tasks differ.",
            )
        if empty := np.array(schema.names, object)[~prepared.facts.measured.any(axis=0)].tolist():
            warn(f"The column(s) {empty[:10]} are empty in every task, so they are not used.")
        members, sets = stack(problem, prepared.full, prepared.facts, given)
        weighted = [(fit.shaped(), weight) for _, weight, fit in members if weight]
        fits, weights = zip(*weighted, strict=True)
        return members, Findings(sets, Checks.of(list(fits), np.array(weights)))

    def _site_checks(self) -> Checks:
        if self._changes:
            return self._stored("checks", Checks, Checks.by_reweighting)
        return self._state.findings.checks

    def _without_rows(self, saving: bool = False) -> tuple[Fitted[Findings], Checks, Drawn | None]:
        fitted, checks, drawn = super()._without_rows(saving)
        default = blanked(fitted.findings.checks, fitted.facts.withheld)
        return replace(fitted, findings=Findings(fitted.findings.sets, default)), checks, drawn

    def _saved_parameters(self) -> dict[str, object]:
        invariant = None if self.invariant is None else list(self.invariant)
        return super()._saved_parameters() | {"invariant": invariant}

    def _adopt(self, fitted: Fitted[Findings], changes: Changes | None = None) -> Self:
        super()._adopt(fitted, changes)
        self.tasks_, self.sets_ = list(fitted.labels.sites), summary.sets(fitted)
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        gains = self.check_tasks()[["labelled", "error", "own_error", "gain"]]
        return summary.describe_sharing(self._state), summary.smallest(gains)


class MultiTaskRegressor(MultiTaskEstimator, Regressor):
    """Predict in a task with few labelled rows, by borrowing from related tasks.

    Each task, such as a site or a period, has its own regression. The tasks share the regression
    on an invariant set of predictors, as far as the data allow; what the other predictors add is
    each task's own. A task that disagrees with the rest borrows less.

    Any cell may be missing, in ``fit`` and afterwards. Gaps are integrated out, on the assumption
    that they are missing at random given the task and the rest of their row.

    Parameters
    ----------
    invariant
        The names of the predictors in the invariant set, or their positions in an array. By
        default the set is uncertain, and the probable ones are averaged over.
    family, nonlinear, interactions, missing_values, screen, priors, model, inference
        As in `InvariantRegressor`.
    draws, tune, chains, target_accept, device, progressbar, random_state
        Likewise.

    Attributes
    ----------
    tasks_ : list of str
    sets_ : pandas.DataFrame
        The sets that are averaged over: their ``predictors``, ``probability`` and ``drift``. The
        last is how far the regression on the set differs between tasks, apart from its level, as
        a share of its noise. Near zero, the set is invariant.
    family_ : str
    members_ : list
        Each has a ``name``, a ``weight``, a ``model`` and its ``idata``.
    model_ : pymc.Model
    idata_ : xarray.DataTree
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a DataFrame with named columns.

    Examples
    --------
    >>> mtl = MultiTaskRegressor(random_state=0).fit(X, y, task=site)  # doctest: +SKIP
    >>> mtl.predict_interval(X_new, task="Basel", prob=0.9)  # doctest: +SKIP
    """


class MultiTaskClassifier(MultiTaskEstimator, Classifier):
    """Predict a class in a task with few labelled rows, by borrowing from related tasks.

    It is `MultiTaskRegressor` for two classes, several, or an ordered Categorical. It has the same
    parameters and attributes, and ``classes_``. Of two classes, the second is the event.

    Examples
    --------
    >>> clf = MultiTaskClassifier(random_state=0).fit(X, ill, task=site)  # doctest: +SKIP
    >>> clf.predict_proba(X_new, task="Basel")  # doctest: +SKIP
    """

    def predict_proba(self, X: TableLike, task: ColumnLike = None) -> np.ndarray:
        """Probabilities (sample x class); columns follow ``classes_``."""
        return self._query(X, {}, task).mean()
