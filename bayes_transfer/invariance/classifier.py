"""The invariant classifier."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from scipy.special import expit
from sklearn.base import ClassifierMixin

from bayes_transfer.data import validation
from bayes_transfer.data.pairing import paired
from bayes_transfer.invariance.estimator import InvariantEstimator


class InvariantClassifier(ClassifierMixin, InvariantEstimator):
    """Predict a binary target at a site, period or condition that is not in the data.

    It is `InvariantRegressor` with logistic regressions, and has the same parameters and
    attributes, and ``classes_``: the two labels, sorted. Coefficients are log odds of the second.
    Probabilities average over the PyMC model's posterior, so ``inference`` affects them too.

    Examples
    --------
    >>> clf = InvariantClassifier(random_state=0).fit(X, ill, environment=site)  # doctest: +SKIP
    >>> clf.predict_proba(X_new)  # doctest: +SKIP
    """

    _binary = True

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (sample x class) at a new environment; columns follow ``classes_``."""
        design, unknown, _ = self._design(X)
        predictive = self._state.arrays.predictive
        second = predictive.chances(predictive.expected(design), design, unknown)
        return np.c_[1 - second, second]

    def predict(self, X: Any) -> np.ndarray:
        """The more probable class of each sample."""
        second = self._state.arrays.predictive.expected(self._design(X)[0]) > 0
        return self.classes_[second.astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows predicted rightly. A pandas ``y`` is paired with ``X`` by its index."""
        return super().score(X, paired(y, X, "y"), paired(sample_weight, X, "sample_weight"))

    def predict_interval(self, X: Any, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` of each probability, over ``(sample, class)``.

        The interval says where the probability may lie at a new environment. It is widened to the
        mean where that lies outside it.
        """
        prob = validation.probability("prob", prob)
        design, unknown, coords = self._design(X)
        predictive = self._state.arrays.predictive
        logits, half = predictive.expected(design), predictive.half_width(design, unknown, prob)
        mean = predictive.chances(logits, design, unknown)
        lower, upper = (
            np.minimum(expit(logits - half), mean),
            np.maximum(expit(logits + half), mean),
        )
        parts = {"mean": (1 - mean, mean), "lower": (1 - upper, lower), "upper": (1 - lower, upper)}
        return xr.Dataset(
            {name: (("sample", "class"), np.column_stack(pair)) for name, pair in parts.items()},
            {**coords, "class": self.classes_},
            {"prob": prob},
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
