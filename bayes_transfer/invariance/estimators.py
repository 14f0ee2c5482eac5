"""The invariant regressor and classifier."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from bayes_transfer.data import columns, validation
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.inference.changes import Changes
from bayes_transfer.invariance import summary
from bayes_transfer.invariance.checks import Checks
from bayes_transfer.invariance.stacking import SETS, stack
from bayes_transfer.invariance.verdict import Findings, Search
from bayes_transfer.regression.design.observations import PerRow, Sizes
from bayes_transfer.regression.estimator import Candidate, Classifier, Regressor
from bayes_transfer.regression.one_site import OneSiteEstimator
from bayes_transfer.regression.preparation import Prepared
from bayes_transfer.regression.results.effects import between
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.results.queries import Query
from bayes_transfer.runtime.files import PathLike, writable_path
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class InvariantEstimator(OneSiteEstimator[Findings, Checks]):
    """The base of `InvariantRegressor` and `InvariantClassifier`, which document it."""

    _role, _findings = "environment", Findings

    def fit(
        self, X: TableLike, y: ColumnLike, environment: ColumnLike = None, **per_row: Unpack[PerRow]
    ) -> Self:
        """Learn from rows of two or more environments.

        Parameters
        ----------
        X
            A pandas or Dask DataFrame, or an array. Text and categorical columns are factors, and
            NaN is a missing value.
        y, environment
            The target and where each row comes from: one value per row, or the name of a column
            of ``X``, which is then no predictor. Rows without a target are left out.
        group
            Likewise, the individual that each row measures, if some were measured repeatedly.
        exposure
            Likewise, the time at risk or the size to which a count or an amount is proportional.
        trials
            Likewise, the number of trials, if a regressor's target counts the successes in them.
        """
        return self._fit(X, y, environment, per_row)

    def predict_draws(self, X: TableLike, **sizes: Unpack[Sizes]) -> xr.Dataset:
        """``expected`` and ``outcome`` over ``(draw, sample)``; a classifier's also over ``class``.

        One draw is one new environment for all rows, under the ``member`` that it names. So
        ``draws["outcome"].mean("sample")`` is the distribution of that environment's mean. A row's
        predictors also hint at its environment's level, so compare two tables by `contrast`.
        """
        query = self._query(X, sizes)
        if self._stacked and (names := listed(query.held_fixed())):
            warn(
                f"All these rows have the same {names}. If you set that to compare two "
                "predictions, use contrast() instead: their difference is not the effect, since it "
                "includes how the environments with more of it differ in other ways."
            )
        return query.draws()

    def contrast(self, X: TableLike, baseline: TableLike, **sizes: Unpack[Sizes]) -> xr.DataArray:
        """Draws of how each row's expected outcome changes from ``baseline`` to ``X``.

        Both rows of a pair are at the same new environment, so this is a difference within
        environments, as `effects` are. It is over ``(draw, sample)``, and a classifier's is also
        over ``class``.
        """
        after, before = super()._query(X, sizes), super()._query(baseline, sizes)
        return after.labelled(between(after.fitted, after.rows, before.rows), "contrast")

    def effects(
        self, prob: float = 0.9, environment: Hashable = None, *, by: Hashable = None
    ) -> pd.DataFrame:
        """Each predictor's association with the outcome within sites, adjusted for all the others.

        Parameters
        ----------
        environment
            One of ``environments_``, for that one's own effects in place of the average.
        by
            A factor, or a predictor with two values. The model is then fitted again with its
            interactions, which needs the training rows. The table has the effects in each of its
            levels, such as ``"no"`` and ``"yes"``, and their differences, such as ``"yes - no"``.

        Returns
        -------
        pandas.DataFrame
            By term, such as ``age`` or ``health[poor]``, and with several classes also by class.
            ``mean``, ``lower`` and ``upper`` are the average difference in the expected outcome,
            or in the event's probability, for one unit more or against the ``reference`` level.
            They hold for the average site; ``new_lower`` and ``new_upper`` are the range to expect
            at a new one. Under a log or logit link, a ratio and its interval follow. A ``note``
            marks any effect that is one between sites, or is not estimable and so is NaN.
        """
        if environment is None:
            return super().effects(prob, by=by)
        return self._effects_in(environment, prob, by)

    def sample_prior_predictive(
        self,
        X: TableLike,
        y: ColumnLike,
        environment: ColumnLike = None,
        *,
        draws: int = 500,
        random_state: Seed = None,
        **per_row: Unpack[PerRow],
    ) -> xr.DataTree:
        """Draws of the parameters and of ``y`` from the priors that `fit` would use."""
        prepared = self._prepare(X, y, environment, per_row)
        return self._prior_predictive(prepared, draws, random_state)

    def summary(self) -> summary.Summary:
        """The verdict and its reasons in plain words: a string, with its tables as attributes."""
        return summary.summarise(self._state, None if self._state.caveat else self._effects())

    def check_environments(self, prob: float = 0.9) -> pd.DataFrame:
        """Predictive checks of each environment against a fit to the others.

        ``bias`` is the mean residual and ``error`` its root mean square. ``bias_p`` and ``error_p``
        are the chances that a simulated new environment is as extreme. A regressor also has the
        ``coverage`` of its intervals. The sets, terms, weights and spreads were learnt from all
        environments, so this flatters a little; `leave_one_environment_out` does not.
        """
        return self._site_checks().table(self._state, validation.probability("prob", prob))

    def plot_inclusion(self, ax: Axes | None = None) -> Axes:
        """Each predictor's probability of being invariant, irrelevant or unstable."""
        from bayes_transfer.invariance import reporting

        return reporting.plot_inclusion(self._state, ax)

    def plot_coefficients(self, terms: list[str] | None = None, prob: float = 0.9) -> Figure:
        """Each environment's effect of some ``terms``; by default, of the 12 clearest."""
        from bayes_transfer.regression.results.plots import plot_by_site

        return plot_by_site(self._state, self._drawn(), terms, validation.probability("prob", prob))

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """Stated against observed probabilities, for each environment as `check_environments`."""
        from bayes_transfer.invariance import reporting

        return reporting.plot_coverage(self._state, self._site_checks(), ax)

    def report(self, path: PathLike, *, prob: float = 0.9) -> None:
        """Write one self-contained HTML page: the verdict, effects, plots and checks."""
        from bayes_transfer.invariance import reporting

        _, prob = self._state, validation.probability("prob", prob)
        writable_path(path)
        reporting.write_report(path, *self._without_rows(), prob)

    def _candidates(
        self, prepared: Prepared, rng: np.random.Generator
    ) -> tuple[list[Candidate], Findings]:
        search = Search(prepared.problem, prepared.full, rng, self.progressbar)
        # Priors are on the scale of the link, so with them all members keep to it.
        keep_link = self.family != "auto" or self.priors or self.model or prepared.table.exposed
        return stack(search, search.run(), least_squares=not keep_link)

    @property
    def _stacked(self) -> bool:
        """Whether anything but the invariant sets has a share in the predictions."""
        return any(m.weight and not m.name.startswith(SETS) for m in self._state.members)

    def _query(self, X: TableLike, sizes: Sizes, task: ColumnLike = None) -> Query:
        query, fitted = super()._query(X, sizes), self._state
        if (extrapolation := fitted.findings.extrapolation) is None:
            return query
        rows = extrapolation.bounded(query.rows)
        # A set that predicts alone never reads the unstable predictors.
        if self._stacked:
            unlike = extrapolation.implausible(fitted.design.for_new_rows, query.rows)
            rows = replace(rows, values=np.where(unlike, np.nan, rows.values))
            if unlike.any() and not query.given.out_of_range.any():
                names = np.array(fitted.schema.names, object)[unlike.any(axis=0)]
                warn(
                    f"In {unlike.any(axis=1).sum():,} row(s), the unstable {listed(names)} lies "
                    "further from what the invariant predictors suggest than in any training "
                    "environment, so it is treated as missing there.",
                    columns.ExtrapolationWarning,
                )
        return replace(query, rows=rows)

    def _site_checks(self) -> Checks:
        return self._stored("checks", Checks, Checks.of)

    def _adopt(self, fitted: Fitted[Findings], changes: Changes | None = None) -> Self:
        super()._adopt(fitted, changes)
        self.verdict_, self.environments_ = fitted.findings.verdict, list(fitted.labels.sites)
        self.inclusion_ = summary.roles(fitted)["invariant"].rename("inclusion")
        self.sets_ = summary.sets(fitted)
        return self

    def _overview(self) -> tuple[str, pd.DataFrame]:
        leading = summary.leading(summary.roles(self._state))
        return summary.describe_verdict(self._state), leading.round(2)


class InvariantRegressor(InvariantEstimator, Regressor):
    """Predict a number at a site, period or condition that is not in the data.

    It infers which sets of predictors relate to the target in the same way in every environment.
    Predictions come from a stack of PyMC models: the hierarchical regression on all predictors,
    the same on the probable sets, and pooled regressions. A firmly established set predicts alone.
    Otherwise the weights follow from how each model does in environments that it was not fitted to.

    Parameters
    ----------
    family
        The likelihood. ``"auto"`` takes one that estimates the mean rightly whatever the noise's
        shape: ``"normal"``, or a log link if that predicts better (``"gamma"``, ``"hurdle_gamma"``,
        ``"poisson"``, ``"negative_binomial"``); ``"bernoulli"`` for 0 and 1; ``"binomial"`` or
        ``"beta_binomial"`` with ``trials``. The others must be named: ``"student"``, ``"skewed"``,
        ``"tobit"``, ``"beta"``, ``"lognormal"``, ``"logskewed"``, and the last two after
        ``"hurdle_"``.
    nonlinear
        ``"auto"`` gives a smooth curve to each numeric predictor that bends within environments,
        True gives one to all, and False to none.
    interactions
        ``"auto"`` adds those that the data support, False adds none, and a list such as
        ``[("age", "sex")]`` adds exactly those. All have shrinkage priors.
    missing_values
        Codes that stand for a missing value: one, a list for all columns, or a dict by column.
    screen
        False takes the table as it is, with no search for totals, codes, identifiers or far values.
    priors
        Other priors by the names of the variables in ``model_``, such as
        ``{"slope_spread": pm.HalfNormal.dist(0.1)}``. ``"slope[dose]"`` names one term's slope,
        per unit and on the scale of the link.
    model
        A function from the default `pm.Model` to the one to fit and predict from.
    inference
        ``"auto"`` fits a ``"variational"`` approximation, checks it against the model's exact
        density, and goes on to ``"nuts"`` if it misses. ``"nuts"``, ``"hmc"`` and ``"pymc"`` sample
        the PyMC model itself. ``"laplace"`` is a rougher approximation, and is not checked.
        ``"map"`` leaves out the uncertainty about the parameters.
    draws, tune, chains, target_accept, device
        As in `bayes_transfer.sample`. The approximations always run on the CPU.
    progressbar
        Show progress on steps that take more than a moment.
    random_state
        An int makes the fit repeatable.

    Attributes
    ----------
    verdict_ : str
        ``"invariant"``, ``"approximate"`` or ``"none"``; `summary` explains it.
    inclusion_ : pandas.Series
        Each predictor's probability of being in the invariant set. If none holds, it is that of
        having the same slope in all environments, given the other predictors.
    sets_ : pandas.DataFrame
        The most probable sets: ``predictors`` and ``probability``.
    family_ : str
    environments_ : list of str
    members_ : list
        Each has a ``name``, a ``weight``, a ``model`` and its ``idata``.
    model_ : pymc.Model
    idata_ : xarray.DataTree
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only after a fit to a DataFrame with named columns.

    Examples
    --------
    >>> reg = InvariantRegressor(random_state=0).fit(X, y, environment=site)  # doctest: +SKIP
    >>> reg.predict_interval(X_new, prob=0.9)  # doctest: +SKIP
    """


class InvariantClassifier(InvariantEstimator, Classifier):
    """Predict a class at a site, period or condition that is not in the data.

    It is `InvariantRegressor` for two classes, several, or an ordered Categorical, whose families
    are ``"bernoulli"``, ``"categorical"`` and ``"ordinal"``. It has the same parameters and
    attributes, and ``classes_``. Of two classes, the second is the event.

    Examples
    --------
    >>> clf = InvariantClassifier(random_state=0).fit(X, ill, environment=site)  # doctest: +SKIP
    >>> clf.predict_proba(X_new)  # doctest: +SKIP
    """

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Probabilities (sample x class) at a new environment; columns follow ``classes_``."""
        return self._query(X, {}).mean()
