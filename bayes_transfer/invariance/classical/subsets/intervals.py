"""The union of the accepted sets' prediction intervals (thesis, 3.2.6.3)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

from bayes_transfer.data.samples import standardise
from bayes_transfer.invariance.classical.base import COLLINEAR

MAX_SETS = 2**16


@dataclass(frozen=True)
class Moments:
    """All that least squares needs of some standardised predictors, with the target last."""

    rows: int
    centre: np.ndarray
    scale: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray) -> Moments:
        scaled, centre, scale = standardise(np.c_[X, y])
        return cls(len(y), centre, scale, scaled.T @ scaled)

    def union(self, masks: np.ndarray, X: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest ends of Student's prediction intervals of the sets ``masks``."""
        if len(masks) > MAX_SETS:
            raise ValueError(
                f"{len(masks):,} sets were accepted, and the limit for their union is "
                f"{MAX_SETS:,}. Fit again with screen=16."
            )
        scaled = (X - self.centre[:-1]) / self.scale[:-1]
        lower, upper = np.full(len(X), np.inf), np.full(len(X), -np.inf)
        for used in map(np.flatnonzero, masks):
            variances, axes = np.linalg.eigh(self.products[np.ix_(used, used)])
            kept = variances > COLLINEAR * self.rows
            whitening = axes[:, kept] / np.sqrt(variances[kept])
            slopes, new = self.products[-1, used] @ whitening, scaled[:, used] @ whitening
            half = np.inf
            if (degrees := self.rows - 1 - kept.sum()) > 0:
                noise = max(self.products[-1, -1] - slopes @ slopes, 0) / degrees
                spread = np.sqrt(noise * (1 + 1 / self.rows + np.square(new).sum(axis=1)))
                half = stats.t.ppf((1 + prob) / 2, degrees) * spread
            mean = new @ slopes
            lower, upper = np.minimum(lower, mean - half), np.maximum(upper, mean + half)
        return lower * self.scale[-1] + self.centre[-1], upper * self.scale[-1] + self.centre[-1]
