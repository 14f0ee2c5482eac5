"""The multi-task regressor: validate, fit, and label the results."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.axes import Axes
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.pairing import paired
from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.invariance.base import BayesianEstimator, labelled_interval
from bayes_transfer.multitask import imputation, inputs, predictive, reporting, summary
from bayes_transfer.multitask.analysis import analyse
from bayes_transfer.multitask.fitted import Fitted
from bayes_transfer.multitask.models import multitask_model
from bayes_transfer.multitask.patterns import complete_rows
from bayes_transfer.runtime.files import PathLike, writable_path


class MultiTaskRegressor(RegressorMixin, BayesianEstimator[Fitted]):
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
    nonlinear
        ``"auto"`` gives a smooth curve to each numeric predictor that bends within tasks, True
        gives one to all, and False to none. Effects add up; there are no interactions.
    inference
        ``"nuts"``, ``"laplace"`` or ``"map"``. MAP's intervals leave out the uncertainty about the
        coefficients, so they are too narrow in a small task.
    draws
        Draws in each of NUTS's four chains, or in all from the Laplace approximation.
    progressbar
        Show progress on steps that take more than a moment.
    random_state
        An int makes the fit repeatable.

    Attributes
    ----------
    tasks_ : list of str
    sets_ : pandas.DataFrame
        The sets that are averaged over: their ``predictors``, ``probability`` and ``drift``. The
        last is how far the regression on the set differs between tasks, apart from its level, as
        a share of its noise. Near zero, the set is invariant.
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

    def __init__(
        self,
        *,
        invariant: Any = None,
        nonlinear: bool | str = "auto",
        inference: str = "nuts",
        draws: int = 1000,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            nonlinear=nonlinear,
            inference=inference,
            draws=draws,
            progressbar=progressbar,
            random_state=random_state,
        )
        self.invariant = invariant

    def fit(self, X: Any, y: Any, task: Any = None) -> Self:
        """Learn from the rows of two or more tasks, the one of interest among them.

        Parameters
        ----------
        X
            A pandas or Dask DataFrame, or an array. Text and categorical columns are factors, and
            NaN is a missing value.
        y, task
            The target, NaN in unlabelled rows, and each row's task: one value per row, or the name
            of a column of ``X``, which is then no predictor.
        """
        options = self._options()
        table = GroupedTable.read(X, y, task, role="task", keep_unlabelled=True)
        if len(table.groups) < 2:
            raise ValueError(
                f"Borrowing takes at least two tasks, but the rows (n_samples="
                f"{table.counts.sum()}) come from {table.groups}. Fit to the rows of all tasks "
                "together, with a `task` that tells them apart."
            )
        given = None if self.invariant is None else inputs.members(self.invariant, table.schema)
        column = task if isinstance(task, str) else None
        fitted = analyse(table, given, column, **options)
        if empty := [table.groups[k] for k in np.flatnonzero(fitted.arrays.seen[:, -1] == 0)]:
            warnings.warn(
                f"The task(s) {empty[:10]} have no labelled row. Predictions there rest on the "
                "other tasks alone, with intervals that allow for how tasks differ.",
                stacklevel=2,
            )
        return self._adopt(fitted)

    def predict(self, X: Any, task: Any = None) -> np.ndarray:
        """The expected target of each row.

        ``task`` is one task's name, one name per row, or a column of ``X`` that holds them. It may
        be left out if ``fit`` took the tasks from a column that ``X`` has too.
        """
        rows = inputs.read_new(self._state, X, task)
        return predictive.expected(self._state, rows.terms, rows.task)

    def predict_interval(self, X: Any, task: Any = None, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, for each row's target.

        The interval includes the noise, and the uncertainty about the task's coefficients, the set
        and the row's gaps. ``task`` is as in `predict`.
        """
        prob, rows = validation.probability("prob", prob), inputs.read_new(self._state, X, task)
        parts = predictive.interval(self._state, rows.terms, rows.task, prob)
        return labelled_interval(parts, rows.coords, prob)

    def score(self, X: Any, y: Any, task: Any = None, sample_weight: Any = None) -> float:
        """R² of the predictions, over the rows that have a target."""
        rows = inputs.read_new(self._state, X, task, y)
        known = ~np.isnan(rows.target)
        weights = paired(sample_weight, X, "sample_weight")
        weights = None if weights is None else np.asarray(weights)[known]
        predicted = predictive.expected(self._state, rows.terms[known], rows.task[known])
        return float(r2_score(rows.target[known], predicted, sample_weight=weights))

    def impute(
        self,
        X: Any,
        y: Any = None,
        task: Any = None,
        *,
        prob: float = 0.9,
        draws: int = 400,
        random_state: Any = None,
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
        rows = inputs.read_new(self._state, X, task, y)
        prob, rng = validation.probability("prob", prob), self._generator(random_state)
        draws = validation.positive_integer("draws", draws)
        return imputation.impute(self._state, rows, prob, draws, rng)

    def sample_posterior_predictive(
        self, X: Any = None, task: Any = None, *, random_state: Any = None
    ) -> xr.DataTree:
        """Simulate ``y`` over ``row``: for ``X`` in ``task``, or for the rows of `model_`.

        Without ``X``, ``observed_data`` is there too. By default the draws follow from the fit's
        seed.
        """
        fitted, rng = self._state, self._generator(random_state)
        if X is not None:
            rows = inputs.read_new(fitted, X, task)
            simulated = predictive.simulate(fitted, rows.terms, rows.task, rng)
            return xr.DataTree.from_dict(
                {"posterior_predictive": simulated.assign_coords(row=rows.samples)}
            )
        if task is not None:
            raise ValueError("`task` says where the rows of X belong. Pass X too, or neither.")
        checked, places = fitted.arrays.rows, fitted.arrays.task
        observed = xr.Dataset({"y": ("row", checked[:, -1])}, predictive.row_coords(fitted, places))
        simulated = predictive.simulate(fitted, checked[:, :-1], places, rng)
        return xr.DataTree.from_dict({"posterior_predictive": simulated, "observed_data": observed})

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior of `model_`, with its likelihood and predictive groups, for ArviZ."""
        return self._cached("idata", self._complete)

    @property
    def model_(self) -> pm.Model:
        """The PyMC model, on at most 5,000 of the labelled rows. `idata_` has learnt from all."""
        return self._cached("model", _model)

    def summary(self) -> summary.Summary:
        """What is shared and what that gained: a string, with its tables as attributes."""
        return summary.summarise(self._state, self.check_tasks())

    def check_tasks(self, prob: float = 0.9) -> pd.DataFrame:
        """Leave-one-out predictive checks of each task.

        ``error`` is the root mean square error, ``own_error`` that of a ridge regression on the
        task's own rows, and ``gain`` the share of squared error that borrowing removed. Then come
        the ``log_score`` per row, the ``coverage`` of intervals, and the ``pvalue`` of a test that
        the rows follow their predictive distributions. A task without labels has NaN.
        """
        return summary.check_tasks(self._state, validation.probability("prob", prob))

    def plot_gain(self, ax: Axes | None = None) -> Axes:
        """The leave-one-out error of the smallest tasks, with and without borrowing."""
        return reporting.plot_gain(summary.errors(self._state), ax)

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """Each task's leave-one-out coverage, against the probability of the interval."""
        return reporting.plot_coverage(self._state, ax)

    def report(self, path: PathLike, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: the summary, plots, checks and convergence."""
        writable_path(path)
        reporting.write_report(path, self._state, validation.probability("prob", prob))

    def _contents(self, data: bool) -> Any:
        saved = self._state.to_saved("", {})
        return {name: saved.settings[name] for name in ("schema", "fit")}, saved.groups

    def _saved_parameters(self) -> dict[str, Any]:
        invariant = None if self.invariant is None else list(self.invariant)
        return super()._saved_parameters() | {"invariant": invariant}

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        return Fitted.from_saved(saved)

    def _adopt(self, fitted: Fitted) -> Self:
        super()._adopt(fitted)._name_features(fitted.schema.names, fitted.schema.named)
        self.tasks_, self.sets_ = list(fitted.tasks), summary.sets(fitted)
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        return summary.overview(self._state)

    def _complete(self, fitted: Fitted) -> xr.DataTree:
        nodes = {**fitted.idata.children, **self.sample_posterior_predictive().children}
        groups = {name: node.to_dataset() for name, node in nodes.items()}
        return xr.DataTree.from_dict(groups | {"log_likelihood": predictive.log_likelihood(fitted)})

    def _generator(self, random_state: Any) -> np.random.Generator:
        seed = self._state.seed if random_state is None else random_state
        return validation.random_generator(seed)


def _model(fitted: Fitted) -> pm.Model:
    arrays = fitted.arrays
    return multitask_model(
        complete_rows(arrays.rows, arrays.task, arrays.joint.predictors)[0],
        arrays.priors,
        task_names=fitted.tasks,
        term_names=arrays.design.names(fitted.schema),
        centre=arrays.design.centre,
        unit=arrays.design.unit,
    )
