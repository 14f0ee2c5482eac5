"""Baselines that assume covariate shift, or nothing (thesis, 3.1.3.1)."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from bayes_transfer.data.samples import standardise
from bayes_transfer.data.validation import positive_integer
from bayes_transfer.invariance.classical.base import Line, TableRegressor, fit_line

_MOST_FOR_PRODUCTS = 15


class PooledRegressor(TableRegressor):
    """Least squares on all predictors and all rows; see ``coef_`` and ``intercept_``."""

    def fit(self, X: Any, y: Any, environment: Any = None) -> Self:
        """``environment`` is ignored."""
        self._keep(fit_line(*self._read(X, y)))
        return self


class MeanRegressor(TableRegressor):
    """The training mean of the target, whatever the predictors."""

    def fit(self, X: Any, y: Any, environment: Any = None) -> Self:
        """``environment`` is ignored."""
        X, y = self._read(X, y)
        self._keep(Line(np.zeros(X.shape[1]), float(y.mean())))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags


class ImportanceWeightedRegressor(TableRegressor):
    """Least squares with each row weighted by p(x | new environment) / p(x | training).

    The ratio is the odds of a classifier that tells unlabelled rows of the new environment from the
    training rows. This helps if y given all of X is the same everywhere, but not quite linear.

    Parameters
    ----------
    classifier
        Anything with ``predict_proba``. By default, logistic regression on the predictors, their
        squares and (up to 15 predictors) their products, which is right for Gaussian predictors.

    Attributes
    ----------
    weights_, effective_rows_
        The weights, with mean 1, and how many equally weighted rows they are worth. Few effective
        rows mean that the environments hardly overlap, and that the fit is unreliable.
    """

    def __init__(self, *, classifier: Any = None) -> None:
        self.classifier = classifier

    def fit(self, X: Any, y: Any, environment: Any = None, unlabelled: Any = None) -> Self:
        """``unlabelled`` is the predictors in the new environment; ``environment`` is ignored."""
        X, y = self._read(X, y)
        if unlabelled is None:
            raise ValueError(
                "Importance weighting needs predictors from the new environment. "
                "Pass them as fit(X, y, unlabelled=X_new)."
            )
        both = np.concatenate([X, self._read_new(unlabelled)])
        positive_integer("The number of unlabelled rows", len(both) - len(X))
        is_new = np.arange(len(both)) >= len(X)
        if self.classifier is None:
            features = _quadratic(both)
            classifier = LogisticRegression(max_iter=1000).fit(features, is_new)
            log_odds = classifier.decision_function(features[: len(X)])
        else:
            chance = clone(self.classifier).fit(both, is_new).predict_proba(X)[:, 1]
            log_odds = special.logit(chance.clip(1e-12, 1 - 1e-12))
        self.weights_ = len(X) * special.softmax(log_odds)
        self.effective_rows_ = float(len(X) ** 2 / np.square(self.weights_).sum())
        self._keep(fit_line(X, y, weights=self.weights_))
        return self


def _quadratic(X: np.ndarray) -> np.ndarray:
    scaled, p = standardise(X)[0], X.shape[1]
    i, j = np.triu_indices(p) if p <= _MOST_FOR_PRODUCTS else np.diag_indices(p)
    return np.c_[scaled, standardise(scaled[:, i] * scaled[:, j])[0]]
