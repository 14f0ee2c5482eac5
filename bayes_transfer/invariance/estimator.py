"""What the invariant regressor and classifier share: validate, fit, and label the results."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_transfer import storage
from bayes_transfer.data import validation
from bayes_transfer.data.tables import gaps
from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.invariance import checks, pointwise, reporting, summary
from bayes_transfer.invariance.analysis import analyse
from bayes_transfer.invariance.base import BayesianEstimator
from bayes_transfer.invariance.fitted import Fitted
from bayes_transfer.runtime.files import PathLike, writable_path


class InvariantEstimator(BayesianEstimator[Fitted]):
    """The base of `InvariantRegressor` and `InvariantClassifier`, which document it."""

    _binary: ClassVar[bool]

    def fit(self, X: Any, y: Any, environment: Any = None) -> Self:
        """Learn from rows of two or more environments.

        Parameters
        ----------
        X
            A pandas or Dask DataFrame, or an array. Text and categorical columns are factors, and
            NaN is a missing value.
        y, environment
            The target and where each row comes from: one value per row, or the name of a column
            of ``X``, which is then no predictor. Rows without a target are left out.
        """
        options = self._options()
        table = GroupedTable.read(X, y, environment, categorical=self._binary)
        if len(table.groups) < 2:
            raise ValueError(
                "Invariance is found by comparing environments, so at least two are needed, but "
                f"the rows with a target (n_samples={table.counts.sum()}) come from "
                f"{table.groups}. Pass an `environment` that tells sites or periods apart."
            )
        if table.classes is not None and len(table.classes) != 2:
            raise ValueError(
                f"Only binary classification is supported, but the target has "
                f"{len(table.classes) if len(table.classes) < 100 else 'many'} class(es), such as "
                f"{table.classes[:6]}. Make it two, as in y > 0, or use InvariantRegressor for a "
                "continuous target."
            )
        return self._adopt(analyse(table, **options))

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior of `model_`, with its likelihood and predictive groups, for ArviZ."""
        return self._cached("idata", pointwise.complete)

    @property
    def model_(self) -> pm.Model:
        """The PyMC model of how coefficients and noise vary between environments."""
        return self._cached("model", pointwise.model)

    def summary(self) -> summary.Summary:
        """The verdict and its reasons in plain words: a string, with its tables as attributes."""
        return summary.summarise(self._state)

    def check_environments(self, prob: float = 0.9) -> pd.DataFrame:
        """Predictive checks of each environment against a fit to the others.

        ``bias`` is the mean residual and ``error`` its root mean square. ``bias_p`` and ``error_p``
        are the chances that a simulated new environment is as extreme. A regressor also has the
        ``coverage`` of its intervals. The sets, weights and spreads were learnt from all
        environments, so this flatters a little; `leave_one_environment_out` does not.
        """
        return checks.check_environments(self._state, validation.probability("prob", prob))

    def sample_posterior_predictive(
        self, X: Any = None, *, random_state: Any = None
    ) -> xr.DataTree:
        """Simulate ``y`` over ``row``: for ``X`` at a new environment, or for the rows of `model_`.

        Without ``X``, ``observed_data`` is there too. A classifier's ``y`` is the position in
        ``classes_``. By default the draws follow from the fit's seed.
        """
        fitted = self._state
        rng = validation.random_generator(fitted.seed + 1 if random_state is None else random_state)
        if X is None:
            return pointwise.replicate(fitted, rng)
        return pointwise.simulate(fitted, *self._design(X)[:2], rng)

    def plot_inclusion(self, ax: Axes | None = None) -> Axes:
        """Each predictor's probability of being invariant, irrelevant or unstable."""
        return reporting.plot_inclusion(self._state, ax)

    def plot_coefficients(self, terms: list[str] | None = None) -> Figure:
        """Each environment's own coefficient of some ``terms``; by default, of the 12 largest."""
        return reporting.plot_coefficients(self._state, terms)

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """Stated against observed probabilities, for each environment as `check_environments`."""
        return reporting.plot_coverage(self._state, ax)

    def report(self, path: PathLike, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: the verdict, plots, checks and convergence."""
        fitted, prob = self._state, validation.probability("prob", prob)
        writable_path(path)
        reporting.write_report(path, fitted, prob)

    def _contents(self, data: bool) -> Any:
        saved = self._state.to_saved("", {})
        return {"fit": saved.settings["fit"]}, saved.groups

    @classmethod
    def _fitted_from(cls, saved: storage.Saved) -> Fitted:
        return Fitted.from_saved(saved)

    def _adopt(self, fitted: Fitted) -> Self:
        super()._adopt(fitted)._name_features(fitted.schema.names, fitted.schema.named)
        self.verdict_, self.environments_ = fitted.verdict, list(fitted.environments)
        self.inclusion_ = summary.roles(fitted)["invariant"].rename("inclusion")
        self.sets_ = summary.sets(fitted)
        if fitted.classes is not None:
            self.classes_ = np.array(fitted.classes)
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        return summary.overview(self._state)

    def _design(self, X: Any) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """The design of new rows, the standard deviation that their gaps add, and their labels."""
        fitted = self._state
        new, encoding = NewRows.read(fitted.schema, X, type(self).__name__), fitted.arrays.encoding
        terms = encoding.terms(fitted.used.values(new.frame))
        unknown = gaps.variance(
            np.isnan(terms), encoding.precision, fitted.arrays.predictive.mean[1:]
        )
        return encoding.design(terms), np.sqrt(unknown), new.coords
