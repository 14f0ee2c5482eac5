"""The baselines of the thesis's section 3.1.3: pooling, importance weighting, DICA and mSDA."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Self

import numpy as np
from scipy import linalg, special
from sklearn.base import BaseEstimator, clone
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.utils import Tags

from bayes_transfer.data.validation import (
    one_of,
    positive_integer,
    probability,
    random_generator,
    standardise,
    within,
)
from bayes_transfer.diagnostics.hypothesis_tests import centred_features, median_distance
from bayes_transfer.invariance.classical.base import (
    COLLINEAR,
    FeatureLine,
    Line,
    TableRegressor,
    fit_line,
)
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

# Beyond this many predictors, the default density-ratio classifier omits their products.
_MOST_FOR_PRODUCTS = 15
# The ridge epsilon in DICA's kernel regression on y.
_SMOOTHING = 1e-4


class PooledRegressor(TableRegressor):
    """Least squares on all predictors and all rows; see ``coef_`` and ``intercept_``."""

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """``environment`` is ignored."""
        return self._keep(fit_line(*self._read(X, y)))


class MeanRegressor(TableRegressor):
    """The training mean of the target, whatever the predictors."""

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """``environment`` is ignored."""
        X, y = self._read(X, y)
        return self._keep(Line(np.zeros(X.shape[1]), float(y.mean())))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags


@with_constructor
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

    _: KW_ONLY
    classifier: BaseEstimator | None = None

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        environment: ColumnLike = None,
        unlabelled: TableLike | None = None,
    ) -> Self:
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
            scaled, p = standardise(both)[0], X.shape[1]
            i, j = np.triu_indices(p) if p <= _MOST_FOR_PRODUCTS else np.diag_indices(p)
            features = np.c_[scaled, standardise(scaled[:, i] * scaled[:, j])[0]]
            classifier = LogisticRegression(max_iter=1000).fit(features, is_new)
            log_odds = classifier.decision_function(features[: len(X)])
        else:
            chance = clone(self.classifier).fit(both, is_new).predict_proba(X)[:, 1]
            log_odds = special.logit(chance.clip(1e-12, 1 - 1e-12))
        self.weights_ = len(X) * special.softmax(log_odds)
        self.effective_rows_ = float(len(X) ** 2 / np.square(self.weights_).sum())
        return self._keep(fit_line(X, y, weights=self.weights_))


@with_constructor
class DICARegressor(TableRegressor):
    """Least squares on domain-invariant components (Muandet et al., 2013; thesis, 3.1.3.3).

    These are kernel components that follow the target and not the environment.

    A component ``f`` maximises ``Var E[f | y]`` relative to ``|f|² + invariance * V(f)``, where
    ``V`` is the variance of the environments' means of ``f``: equation (3.5). Both kernels are
    Gaussian, on standardised columns, with the median distance as their bandwidth.

    Parameters
    ----------
    n_components
        How many components the regression sees.
    invariance
        The weight of ``V``. The paper's is 1; a larger one makes the components more alike across
        environments, and less informative.
    n_landmarks, random_state
        Components are combinations of kernels at this many random rows, so that time and memory
        grow linearly with the rows. With as many landmarks as rows, the solution is exact.
    """

    _: KW_ONLY
    n_components: int = 5
    invariance: float = 1.0
    n_landmarks: int = 200
    random_state: Seed = None

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """``environment`` has one label per row."""
        n_components = positive_integer("n_components", self.n_components)
        n_landmarks = positive_integer("n_landmarks", self.n_landmarks)
        invariance = within("invariance", self.invariance, 0)
        X, y, codes, _ = self._read_grouped(X, y, environment)
        scaled, centre, scale = standardise(X)
        kernel = Nystroem(
            gamma=0.5 / median_distance(scaled) ** 2,
            n_components=min(n_landmarks, len(X)),
            random_state=int(random_generator(self.random_state).integers(2**31)),
        )
        features = kernel.fit_transform(scaled)
        directions = _directions(features, y, codes, invariance)[:, :n_components]
        line = fit_line(features @ directions, y)
        line = Line(directions @ line.slopes, line.intercept)
        return self._keep(FeatureLine(centre, scale, kernel.transform, line))


def _directions(
    features: np.ndarray, y: np.ndarray, codes: np.ndarray, invariance: float
) -> np.ndarray:
    """The components in feature space that carry any signal, best first.

    With ``G G'`` the centred kernel matrix ``L`` of y, smoothing on y is
    ``L (L + n eps)^-1 = G (G'G + n eps)^-1 G'``.
    """
    outputs = centred_features(y[:, None])
    cross = outputs.T @ features
    gram = outputs.T @ outputs + len(y) * _SMOOTHING * np.eye(outputs.shape[1])
    explained = cross.T @ np.linalg.solve(gram, cross) / len(y)

    means = np.array([features[codes == k].mean(axis=0) for k in range(codes.max() + 1)])
    means -= means.mean(axis=0)
    penalty = np.eye(features.shape[1]) + invariance * means.T @ means / len(means)
    values, vectors = linalg.eigh(explained, penalty)
    return vectors[:, values > 1e-10 * values[-1]][:, ::-1]


@with_constructor
class MSDARegressor(TableRegressor):
    """Least squares on the features of a marginalised denoising autoencoder (Chen et al., 2012).

    The features reconstruct the predictors when some are blanked out (thesis, 3.1.3.2).

    Parameters
    ----------
    corruption
        The chance that each standardised predictor is blanked.
    layers
        How many reconstructions are stacked. The regression sees the last.
    activation
        ``"tanh"``, or ``"linear"`` as in the thesis's Table 3.2. A linear layer is invertible, so
        it predicts exactly as `PooledRegressor` does.
    """

    _: KW_ONLY
    corruption: float = 0.5
    layers: int = 1
    activation: str = "tanh"

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        environment: ColumnLike = None,
        unlabelled: TableLike | None = None,
    ) -> Self:
        """The features are learnt from ``X`` and ``unlabelled``; ``environment`` is ignored."""
        corruption = probability("corruption", self.corruption)
        activation = one_of("activation", self.activation, ("tanh", "linear"))
        X, y = self._read(X, y)
        rows = X if unlabelled is None else np.concatenate([X, self._read_new(unlabelled)])
        hidden, centre, scale = standardise(rows)
        maps = []
        for _ in range(positive_integer("layers", self.layers)):
            maps.append(denoising_map(hidden, corruption))
            hidden = _features(maps[-1:], activation, hidden)
        features = partial(_features, maps, activation)
        return self._keep(FeatureLine(centre, scale, features, fit_line(hidden[: len(X)], y)))


def denoising_map(X: np.ndarray, corruption: float) -> np.ndarray:
    """The ``W`` that minimises ``E |X - [blanked X, 1] W|²`` over all ways of blanking."""
    padded = np.c_[X, np.ones(len(X))]
    scatter, kept = padded.T @ padded, np.append(np.full(X.shape[1], 1 - corruption), 1)
    corrupted = scatter * np.outer(kept, kept)
    np.fill_diagonal(corrupted, scatter.diagonal() * kept)
    return np.linalg.lstsq(corrupted, kept[:, None] * scatter[:, :-1], rcond=COLLINEAR)[0]


def _features(maps: list[np.ndarray], activation: str, hidden: np.ndarray) -> np.ndarray:
    """Pass rows through the layers ``maps``, whose last rows are their biases."""
    for weights in maps:
        hidden = hidden @ weights[:-1] + weights[-1]
        hidden = np.tanh(hidden) if activation == "tanh" else hidden
    return hidden
