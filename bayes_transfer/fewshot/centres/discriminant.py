"""The centre of the hierarchical prior: class means, read through the within-class scatter.

A class's softmax weights align with its mean activation (thesis, Remark 18). If features are
Gaussian about the class means, with an inverse-Wishart covariance, the weights are those means
times the inverse of ``scatter + ridge``. With one example per class they are the means alone.
Embeddings lie on a sphere, where the same argument gives every class weights of one length.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_transfer.fewshot.centres.embedding import unit_rows

# The least ridge, in units of the total within-class variance.
_RIDGE = 0.5
# Noise in the mean of a small class lowers its scores, so it would lose images to larger classes.
# In a table, its bias is therefore raised by this multiple of the mean's variance.
_REFUND = 0.2
# Members of a tight class score it highly, so a middling score is evidence against it. A Gaussian
# discriminant lowers the bias by half the mean's squared length; embeddings suit this share.
_TIGHTNESS = 0.2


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
        cls,
        rows: np.ndarray,
        labels: np.ndarray,
        weight: np.ndarray,
        directional: bool,
        width: int | None = None,
        shift: np.ndarray | float = 0.0,
    ) -> Self:
        """Fit to rows that count by their ``weight``, and whose ``labels`` include 0 to C - 1.

        ``width`` is the number of features, if the rows are given in a basis of their own span.
        ``shift`` moves the origin towards any further classes, which have no rows.
        """
        counts = np.bincount(labels, weight)
        averaging = (labels == np.arange(len(counts))[:, None]) * weight / counts[:, None]
        origin = averaging.mean(axis=0) @ rows + shift
        offsets = rows - origin[..., None, :]
        radius = np.sqrt(np.vecdot(offsets, offsets) @ averaging.mean(axis=0))
        radius = np.where(radius > 0, radius, 1.0)
        centred = _centre(rows, origin, radius, directional)
        means = averaging @ centred
        residuals = (centred - means[..., labels, :]) * np.sqrt(weight)[:, None]
        degrees = round(counts.sum()) - len(counts)
        within = _inner(residuals, residuals) * (degrees > 0) / max(degrees, 1)
        within, length = np.asarray(within), _inner(means, means)

        weights, gain = means, np.ones_like(within)
        if (varied := (within > 1e-12) & (length > 1e-12)).any():
            weights = means.copy()
            weights[varied] = solve_scatter(residuals[varied], means[varied], degrees, width)
            gain[varied] = length[varied] / _inner(weights, means)[varied]
            weights *= gain[..., None, None]
        squares, noise = np.vecdot(weights, means), within[..., None] / counts
        if directional:
            lengths = np.sqrt(np.maximum(squares, 1e-12))
            weights = weights * (lengths.mean(axis=-1, keepdims=True) / lengths)[..., None]
            # The origin holds a share of each mean's noise, which lowers that class's scores.
            # One example says nothing of how tight its class is, and a few say little.
            bias = noise / len(counts) - _TIGHTNESS * (1 - 1 / counts) * (squares - noise)
        else:
            trust = counts / (counts + 1)
            bias = _REFUND * noise - trust**2 * squares / (2 * trust.mean())
            weights = weights * (trust / trust.mean())[:, None]
        bias -= bias.mean(axis=-1, keepdims=True)
        within = np.where(within > 1e-12, within, np.nan)
        return cls(directional, origin, radius, weights, bias, within, gain)

    def centre(self, rows: np.ndarray) -> np.ndarray:
        """Subtract the mean of the class means, and scale the rows to a typical length of one."""
        return _centre(rows, self.origin, self.radius, self.directional)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """The scores (row, class) of embedded rows."""
        return self.centred_scores(self.centre(rows))

    def centred_scores(self, centred: np.ndarray) -> np.ndarray:
        """The scores of rows that have been through `centre`."""
        return centred @ self.weights.mT + self.bias[..., None, :]


def _centre(
    rows: np.ndarray, origin: np.ndarray, radius: np.ndarray, directional: bool
) -> np.ndarray:
    offsets = rows - origin[..., None, :]
    return unit_rows(offsets) if directional else offsets / radius[..., None, None]


def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.vecdot(a, b).sum(axis=-1))


def solve_scatter(
    residuals: np.ndarray, means: np.ndarray, degrees: int, width: int | None = None
) -> np.ndarray:
    """``means @ inv(I + scatter / ridge)``, where ``scatter`` is that of the ``residuals``."""
    wide, width = residuals.shape[-2] < residuals.shape[-1], width or residuals.shape[-1]
    gram = residuals @ residuals.mT if wide else residuals.mT @ residuals
    trace, trace_of_square = np.linalg.trace(gram), _inner(gram, gram)
    # Where the scatter looks spherical, the oracle-approximating shrinkage of Chen et al. (2010)
    # asks for more ridge than the least, up to an infinite one that leaves the means as they are.
    excess = (degrees + 1) * (trace_of_square - trace**2 / width) - (trace_of_square + trace**2)
    inverse_ridge = np.clip(
        excess * width / ((trace_of_square + trace**2) * trace), 0, degrees / (_RIDGE * trace)
    )[..., None, None]
    system = np.eye(gram.shape[-1]) + inverse_ridge * gram
    if wide:
        return means - inverse_ridge * np.linalg.solve(system, residuals @ means.mT).mT @ residuals
    return np.linalg.solve(system, means.mT).mT
