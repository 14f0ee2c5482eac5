"""The invariant regressor."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import RegressorMixin

from bayes_transfer.data import validation
from bayes_transfer.data.pairing import paired
from bayes_transfer.invariance.base import labelled_interval
from bayes_transfer.invariance.estimator import InvariantEstimator


class InvariantRegressor(RegressorMixin, InvariantEstimator):
    """Predict a number at a site, period or condition that is not in the data.

    It infers which sets of predictors relate to the target in the same way in every environment.
    If one is firmly established, predictions average over the posterior of such sets. Otherwise
    they blend those sets with pooled and varying-coefficient regressions, according to how each
    does in environments that it was not fitted to. Intervals come from a PyMC model in which the
    coefficients and the noise vary between environments.

    Parameters
    ----------
    nonlinear
        ``"auto"`` gives a smooth curve to each numeric predictor that bends within environments,
        True gives one to all, and False to none. Effects add up; there are no interactions.
    inference
        ``"nuts"``, ``"laplace"`` or ``"map"``, for the PyMC model. It affects only the intervals;
        MAP leaves the uncertainty about that model's parameters out of them.
    draws
        Draws in each of NUTS's four chains, or in all from the Laplace approximation.
    progressbar
        Show progress on steps that take more than a moment.
    random_state
        An int makes the fit repeatable.

    Attributes
    ----------
    verdict_ : str
        ``"invariant"``, ``"approximate"`` or ``"none"``; `summary` explains it.
    inclusion_ : pandas.Series
        Each predictor's probability of being in the invariant set.
    sets_ : pandas.DataFrame
        The most probable sets: ``predictors`` and ``probability``.
    environments_ : list of str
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

    _binary = False

    def predict(self, X: Any) -> np.ndarray:
        """The expected target at a new environment."""
        return self._state.arrays.predictive.expected(self._design(X)[0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination. A pandas ``y`` is paired with ``X`` by its index."""
        return super().score(X, paired(y, X, "y"), paired(sample_weight, X, "sample_weight"))

    def predict_interval(self, X: Any, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, for the target at a new environment.

        The interval includes the noise, the variation between environments, and the uncertainty
        about coefficients, sets and the row's missing values.
        """
        prob = validation.probability("prob", prob)
        design, unknown, coords = self._design(X)
        predictive = self._state.arrays.predictive
        mean, half = predictive.expected(design), predictive.half_width(design, unknown, prob)
        return labelled_interval((mean, mean - half, mean + half), coords, prob)
