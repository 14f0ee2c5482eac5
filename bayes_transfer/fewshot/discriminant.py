"""The centre of the hierarchical prior: class means, read through the within-class scatter.

A class's softmax weights align with its mean activation (thesis, Remark 18). If features are
Gaussian about the class means, with an inverse-Wishart covariance, the weights are those means
times the inverse of ``scatter + ridge``. With one example per class they are the means alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_transfer.fewshot.embedding import unit_rows

# The least ridge, in units of the total within-class variance.
_RIDGE = 0.6
# A mean of few examples is long because it is noisy, and its distance term would then hand its
# images to the larger classes. This multiple of the noise variance is given back.
_NOISE_REFUND = 0.2
_MAX_FOLDS = 10


@dataclass(frozen=True)
class Discriminant:
    """Linear class scores of embedded rows, on the scale of cosine similarities.

    ``within`` is the within-class share of the variance (NaN without two examples of any class),
    and ``gain`` the factor that restored the scores' scale after the ridge had shrunk them.
    """

    directional: bool
    origin: np.ndarray
    radius: float
    weights: np.ndarray
    bias: np.ndarray
    within: float
    gain: float

    @classmethod
    def fit(cls, rows: np.ndarray, labels: np.ndarray, directional: bool) -> Discriminant:
        """Fit to rows whose ``labels`` include each of 0 to C - 1."""
        counts = np.bincount(labels)
        averaging = (labels == np.arange(len(counts))[:, None]) / counts[:, None]
        origin = averaging.mean(axis=0) @ rows
        radius = np.sqrt(averaging.mean(axis=0) @ np.square(rows - origin).sum(axis=1)) or 1.0
        centred = _centre(rows, origin, radius, directional)
        means = averaging @ centred
        residuals = centred - means[labels]
        freedom = len(labels) - len(counts)
        within = np.square(residuals).sum() / freedom if freedom else 0.0

        weights, gain = means, 1.0
        if within > 1e-12 and np.square(means).sum() > 1e-12:
            weights = _solve_scatter(residuals, means, freedom)
            gain = np.square(means).sum() / (weights * means).sum()
            weights = gain * weights
        trust = counts / (counts + 1)
        bias = _NOISE_REFUND * within / counts - trust**2 * (weights * means).sum(axis=1) / (
            2 * trust.mean()
        )
        weights = weights * (trust / trust.mean())[:, None]
        within = within if within > 1e-12 else np.nan
        return cls(directional, origin, radius, weights, bias - bias.mean(), within, gain)

    def centre(self, rows: np.ndarray) -> np.ndarray:
        """Rows as seen from the middle of the classes, with a typical length of one."""
        return _centre(rows, self.origin, self.radius, self.directional)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """Row x class."""
        return self.centre(rows) @ self.weights.T + self.bias


def folds(X: np.ndarray, embedded: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The fold in which each row is held out, or -1 where its class has no other example.

    A fold takes evenly from every class. It follows from the rows' content and not their order,
    and copies of a row share it, so that none vouches for another.
    """
    assigned = np.full(len(labels), -1)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        copies: dict[bytes, list[int]] = {}
        for row in members[np.argsort(np.abs(embedded[members]).sum(axis=1), kind="stable")]:
            copies.setdefault(X[row].tobytes(), []).append(row)
        if len(copies) > 1:
            for rank, rows in enumerate(copies.values()):
                assigned[rows] = rank % _MAX_FOLDS
    return assigned


def _centre(rows: np.ndarray, origin: np.ndarray, radius: float, directional: bool) -> np.ndarray:
    return unit_rows(rows - origin) if directional else (rows - origin) / radius


def _solve_scatter(residuals: np.ndarray, means: np.ndarray, freedom: int) -> np.ndarray:
    """``means @ inv(I + scatter / ridge)``, by way of the smaller Gram matrix."""
    n, width = residuals.shape
    gram = residuals @ residuals.T if n < width else residuals.T @ residuals
    trace, trace_of_square = np.trace(gram), np.square(gram).sum()
    # Where the scatter looks spherical, the oracle-approximating shrinkage of Chen et al. (2010)
    # asks for more ridge than the least, and the weights stay at the means.
    excess = (freedom + 1) * (trace_of_square - trace**2 / width) - (trace_of_square + trace**2)
    if excess <= 0:
        return means
    ridge = max(_RIDGE * trace / freedom, (trace_of_square + trace**2) / excess * trace / width)
    factor = linalg.cho_factor(gram + ridge * np.eye(len(gram)))
    if n < width:
        return means - linalg.cho_solve(factor, residuals @ means.T).T @ residuals
    return ridge * linalg.cho_solve(factor, means.T).T
