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
    distinct = _distinct(scaled)
    if len(distinct) < X.shape[1]:
        scaled = scaled[:, distinct]
    with warnings.catch_warnings():
        # The path warns when it drops a column that is a combination of others.
        warnings.simplefilter("ignore", ConvergenceWarning)
        # Some steps take a predictor out again, so there are more steps than predictors.
        path = lars_path(scaled, target, max_iter=2 * keep + 2, method="lasso", copy_X=False)[2]
    active = path != 0
    entered = np.flatnonzero(active.any(axis=1))
    order = np.argsort(active[entered].argmax(axis=1), kind="stable")
    return np.sort(distinct[entered[order[:keep]]])


def _distinct(scaled: np.ndarray) -> np.ndarray:
    """The first of each group of columns that are equal up to sign, so that none is kept twice."""
    # Projections on a few arbitrary directions serve as a hash of each column.
    directions = np.random.default_rng(0).normal(size=(4, len(scaled))) / len(scaled) ** 0.5
    hashes = np.abs(directions @ scaled).round(5)
    return np.sort(np.unique(hashes, axis=1, return_index=True)[1])
