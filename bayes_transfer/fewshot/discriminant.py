"""The centre of the hierarchical prior: class means, read through the within-class scatter.

A class's softmax weights align with its mean activation (thesis, Remark 18). If features are
Gaussian about the class means, with an inverse-Wishart covariance, the weights are those means
times the inverse of ``scatter + ridge``. With one example per class they are the means alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_transfer.fewshot.embedding import unit_rows

# The least ridge, in units of the total within-class variance.
_RIDGE = 0.6
# A mean of few examples is long because it is noisy, and its distance term would then hand its
# images to the larger classes. This multiple of the noise variance is given back.
_NOISE_REFUND = 0.2
MAX_FOLDS = 10


@dataclass(frozen=True)
class Discriminant:
    """Linear class scores of embedded rows, on the scale of cosine similarities.

    ``within`` is the within-class share of the variance (NaN without two examples of any class),
    and ``gain`` the factor that restored the scores' scale after the ridge had shrunk them. Rows
    with a leading axis are a batch of tasks that share their labels; every array then has it too.
    """

    directional: bool
    origin: np.ndarray
    radius: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    within: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(
        cls, rows: np.ndarray, labels: np.ndarray, directional: bool, width: int | None = None
    ) -> Discriminant:
        """Fit to rows whose ``labels`` include each of 0 to C - 1.

        ``width`` is the number of features, if the rows are given in a basis of their own span.
        """
        counts = np.bincount(labels)
        averaging = (labels == np.arange(len(counts))[:, None]) / counts[:, None]
        origin = averaging.mean(axis=0) @ rows
        offsets = rows - origin[..., None, :]
        radius = np.sqrt(np.vecdot(offsets, offsets) @ averaging.mean(axis=0))
        radius = np.where(radius > 0, radius, 1.0)
        centred = _centre(rows, origin, radius, directional)
        means = averaging @ centred
        residuals = centred - means[..., labels, :]
        freedom = len(labels) - len(counts)
        within, length = _inner(residuals, residuals) / max(freedom, 1), _inner(means, means)

        weights, gain = means, np.ones_like(within)
        if (varied := (within > 1e-12) & (length > 1e-12)).any():
            weights = means.copy()
            weights[varied] = _solve_scatter(residuals[varied], means[varied], freedom, width)
            gain[varied] = length[varied] / _inner(weights, means)[varied]
            weights *= gain[..., None, None]
        trust = counts / (counts + 1)
        bias = _NOISE_REFUND * within[..., None] / counts
        bias -= trust**2 * np.vecdot(weights, means) / (2 * trust.mean())
        bias -= bias.mean(axis=-1, keepdims=True)
        weights = weights * (trust / trust.mean())[:, None]
        within = np.where(within > 1e-12, within, np.nan)
        return cls(directional, origin, radius, weights, bias, within, gain)

    def centre(self, rows: np.ndarray) -> np.ndarray:
        """Rows as seen from the middle of the classes, with a typical length of one."""
        return _centre(rows, self.origin, self.radius, self.directional)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """Row x class."""
        return self.centred_scores(self.centre(rows))

    def centred_scores(self, centred: np.ndarray) -> np.ndarray:
        """The same, of rows that have been through `centre`."""
        return centred @ self.weights.mT + self.bias[..., None, :]


def fold_order(embedded: np.ndarray) -> np.ndarray:
    """The key by which a class's rows are dealt out to the folds."""
    return np.abs(embedded).sum(axis=-1)


def folds(X: np.ndarray, embedded: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The fold in which each row is held out, or -1 where its class has no other example.

    A fold takes evenly from every class. It follows from the rows' content and not their order,
    and copies of a row share it, so that none vouches for another.
    """
    assigned = np.full(len(labels), -1)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        copies: dict[bytes, list[int]] = {}
        for row in members[np.argsort(fold_order(embedded[members]), kind="stable")]:
            copies.setdefault(X[row].tobytes(), []).append(row)
        if len(copies) > 1:
            for rank, rows in enumerate(copies.values()):
                assigned[rows] = rank % MAX_FOLDS
    return assigned


def _centre(
    rows: np.ndarray, origin: np.ndarray, radius: np.ndarray, directional: bool
) -> np.ndarray:
    offsets = rows - origin[..., None, :]
    return unit_rows(offsets) if directional else offsets / radius[..., None, None]


def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.vecdot(a, b).sum(axis=-1))


def _solve_scatter(
    residuals: np.ndarray, means: np.ndarray, freedom: int, width: int | None = None
) -> np.ndarray:
    """``means @ inv(I + scatter / ridge)``, by way of the smaller Gram matrix."""
    wide, width = residuals.shape[-2] < residuals.shape[-1], width or residuals.shape[-1]
    gram = residuals @ residuals.mT if wide else residuals.mT @ residuals
    trace, trace_of_square = np.linalg.trace(gram), _inner(gram, gram)
    # Where the scatter looks spherical, the oracle-approximating shrinkage of Chen et al. (2010)
    # asks for more ridge than the least, up to an infinite one that leaves the means as they are.
    excess = (freedom + 1) * (trace_of_square - trace**2 / width) - (trace_of_square + trace**2)
    inverse_ridge = np.clip(
        excess * width / ((trace_of_square + trace**2) * trace), 0, freedom / (_RIDGE * trace)
    )[..., None, None]
    system = np.eye(gram.shape[-1]) + inverse_ridge * gram
    if wide:
        return means - inverse_ridge * np.linalg.solve(system, residuals @ means.mT).mT @ residuals
    return np.linalg.solve(system, means.mT).mT
