"""Lasso pre-selection (thesis, 3.2.6.2)."""

from __future__ import annotations

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path

from bayes_transfer.data.samples import standardise


def lasso_screen(X: np.ndarray, y: np.ndarray, keep: int | None) -> np.ndarray:
    """The positions of the first ``keep`` predictors to enter the Lasso path, in column order.

    With ``keep=None``, or no more predictors than that, all of them.
    """
    if keep is None or X.shape[1] <= keep:
        return np.arange(X.shape[1])
    scaled, target = standardise(X)[0], standardise(y[:, None])[0][:, 0]
    with warnings.catch_warnings():
        # Of duplicate columns the path takes one, and warns that it drops the other.
        warnings.simplefilter("ignore", ConvergenceWarning)
        # Some steps take a predictor out again, so there are more steps than predictors.
        path = lars_path(scaled, target, max_iter=2 * keep + 2, method="lasso", copy_X=False)[2]
    active = path != 0
    entered = np.flatnonzero(active.any(axis=1))
    return np.sort(entered[np.argsort(active[entered].argmax(axis=1), kind="stable")[:keep]])
