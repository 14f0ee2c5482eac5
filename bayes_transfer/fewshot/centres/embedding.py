"""The space in which the hierarchical prior compares images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# Fewer columns than this, or columns on scales this far apart, are measurements, not an embedding.
_MIN_EMBEDDING_WIDTH = 32
_MAX_SCALE_RATIO = 1000
# Rectified activations are skewed; a root evens out the weight of rare, large ones.
_ROOT = 0.6


@dataclass(frozen=True)
class Embedding:
    """A label-free map of feature rows.

    Only the direction of a network's features matters. They get a power transform if they are all
    positive, are scaled to unit length, and are shrunk along ``nuisance``, the directions in which
    they tend to vary within any class. A table of measurements has its columns standardised.
    """

    directional: bool
    power: float
    column_scale: np.ndarray
    nuisance: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, nuisance: np.ndarray | None = None) -> Self:
        """Choose the map for the labelled rows ``X``.

        ``nuisance`` (direction x feature) has orthogonal rows, whose squared lengths are the
        shares to remove.
        """
        none = np.zeros((0, X.shape[1]))
        spread = X.std(axis=0)
        varies = spread > 1e-12 * np.abs(X).max(axis=0)
        if not varies.any():
            raise ValueError(
                "All labelled examples are identical, so the classes cannot be told apart. "
                "Check that the images or features were loaded as intended."
            )
        mixed_units = spread[varies].max() > _MAX_SCALE_RATIO * np.median(spread[varies])
        if nuisance is None and (X.shape[1] < _MIN_EMBEDDING_WIDTH or mixed_units):
            return cls(False, 1.0, np.divide(1, spread, np.zeros_like(spread), where=varies), none)
        power = _ROOT if X.min() >= 0 else 1.0
        return cls(True, power, np.ones(X.shape[1]), none if nuisance is None else nuisance)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.without_nuisance(self.whole(X))

    def whole(self, X: np.ndarray) -> np.ndarray:
        """The map's first step, which leaves the nuisance directions in."""
        if not self.directional:
            return X * self.column_scale
        return unit_rows(X if self.power == 1 else np.copysign(np.abs(X) ** self.power, X))

    def without_nuisance(self, rows: np.ndarray) -> np.ndarray:
        """The map's second step, which shrinks them."""
        return rows - (rows @ self.nuisance.T) @ self.nuisance


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scale each row to length one; a row of zeros stays."""
    length = np.sqrt(np.vecdot(rows, rows))[..., None]
    return rows / np.where(length > 0, length, 1)
