"""Domain-invariant component analysis (Muandet et al., 2013; thesis, 3.1.3.3)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg
from sklearn.kernel_approximation import Nystroem
from sklearn.utils import gen_batches

from bayes_transfer.data.samples import standardise
from bayes_transfer.data.validation import positive_integer, random_generator, within
from bayes_transfer.diagnostics.kernel_features import gaussian_features, median_distance
from bayes_transfer.invariance.classical.base import Line, TableRegressor, fit_line

_SMOOTHING = 1e-4
_BATCH = 8192


class DICARegressor(TableRegressor):
    """Least squares on kernel components that follow the target and not the environment.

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

    def __init__(
        self,
        *,
        n_components: int = 5,
        invariance: float = 1.0,
        n_landmarks: int = 200,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.invariance = invariance
        self.n_landmarks = n_landmarks
        self.random_state = random_state

    def fit(self, X: Any, y: Any, environment: Any = None) -> Self:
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
        self._keep(_KernelLine(centre, scale, kernel, line))
        return self


def _directions(
    features: np.ndarray, y: np.ndarray, codes: np.ndarray, invariance: float
) -> np.ndarray:
    """The components in feature space that carry any signal, best first.

    With ``G G'`` the centred kernel matrix ``L`` of y, smoothing on y is
    ``L (L + n eps)^-1 = G (G'G + n eps)^-1 G'``.
    """
    target = standardise(y[:, None])[0]
    outputs = gaussian_features(target, median_distance(target))
    outputs -= outputs.mean(axis=0)
    cross = outputs.T @ features
    gram = outputs.T @ outputs + len(y) * _SMOOTHING * np.eye(outputs.shape[1])
    explained = cross.T @ np.linalg.solve(gram, cross) / len(y)

    means = np.array([features[codes == k].mean(axis=0) for k in range(codes.max() + 1)])
    means -= means.mean(axis=0)
    penalty = np.eye(features.shape[1]) + invariance * means.T @ means / len(means)
    values, vectors = linalg.eigh(explained, penalty)
    return vectors[:, values > 1e-10 * values[-1]][:, ::-1]


@dataclass(frozen=True)
class _KernelLine:
    centre: np.ndarray
    scale: np.ndarray
    kernel: Nystroem
    line: Line

    def predict(self, X: np.ndarray) -> np.ndarray:
        scaled, predicted = (X - self.centre) / self.scale, np.empty(len(X))
        for rows in gen_batches(len(X), _BATCH) if len(X) else ():
            predicted[rows] = self.line.predict(self.kernel.transform(scaled[rows]))
        return predicted
