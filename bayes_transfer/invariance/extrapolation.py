"""Far from the training rows, only an invariant relation is followed."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayes_transfer.regression.design.disclosure import rounded, rounded_distance
from bayes_transfer.regression.design.matrix import Design
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.design.terms import Terms

# In standard deviations. A normal residual lies further out in one row of 16,000.
_IMPLAUSIBLE = 4.0


@dataclass(frozen=True)
class Extrapolation:
    """How a new row's numbers are read if they are unlike those of training.

    Attributes
    ----------
    reach : for each predictor, the ends beyond which it grows only logarithmically
    stable, unstable : the straight columns of the invariant set, and those of unstable numbers
    weights, limit : the regression of the latter on the former, and its largest plausible residual
    """

    reach: np.ndarray
    stable: np.ndarray
    unstable: np.ndarray
    weights: np.ndarray
    limit: np.ndarray

    @classmethod
    def learn(
        cls, design: Design, rows: Observations, invariant: np.ndarray, unstable: np.ndarray
    ) -> Self:
        """The masks are over the predictors that the design uses."""
        terms, encoding = design.terms, design.terms.encoding
        low, high = np.fmin.reduce(rows.values), np.fmax.reduce(rows.values)
        reach = np.array([low - (high - low) / 2, high + (high - low) / 2])
        reach[:, terms.kept[invariant]] = np.nan
        stable = np.flatnonzero(np.r_[True, invariant[encoding.source]])
        watched = 1 + np.flatnonzero(unstable[encoding.source] & (encoding.level < 0))
        x, z = _columns(design, rows, stable, watched)
        weights, limit = np.zeros((len(stable), len(watched))), np.full(len(watched), np.inf)
        for j, known in enumerate(~np.isnan(z.T)):
            if known.sum() > 3 * len(stable):
                weights[:, j] = np.linalg.lstsq(x[known], z[known, j])[0]
                residuals = z[known, j] - x[known] @ weights[:, j]
                limit[j] = max(_IMPLAUSIBLE * residuals.std(), np.abs(residuals).max()) + 1e-6
        return cls(reach, stable, watched, weights, limit).rounded(terms, len(rows))

    def rounded(self, terms: Terms, rows: int) -> Self:
        """So that it holds neither an extreme value nor the mean of a rare level.

        Distances from a predictor's mean move by at most 9%, and weights by half a standard error.
        """
        encoding, reach = terms.encoding, np.full_like(self.reach, np.nan)
        numbers = encoding.level < 0
        places, centre = terms.kept[encoding.source[numbers]], encoding.centre[numbers]
        distance = (self.reach[:, places] - centre) / encoding.scale[numbers]
        reach[:, places] = centre + rounded_distance(distance) * encoding.scale[numbers]

        rarest = np.ones(len(numbers))
        for factor in np.unique(encoding.source[~numbers]):
            shares = encoding.centre[encoding.source == factor]
            rarest[encoding.source == factor] = max(min(*shares, 1 - shares.sum()), 1 / rows)
        limit = 2 ** (np.ceil(8 * np.log2(self.limit)) / 8)
        deviation = np.where(np.isfinite(limit), limit / _IMPLAUSIBLE, 1)
        errors = deviation / np.sqrt(rows * np.r_[1, rarest][self.stable, None])
        return replace(self, reach=reach, weights=rounded(self.weights, errors), limit=limit)

    def implausible(self, design: Design, rows: Observations) -> np.ndarray:
        """Row x predictor: the unstable values that no training site came near, given the set."""
        found = np.zeros(rows.values.shape, bool)
        if len(self.unstable) and len(rows):
            x, z = _columns(design, rows, self.stable, self.unstable)
            predictors = design.terms.kept[design.terms.encoding.source[self.unstable - 1]]
            found[:, predictors] = np.abs(z - x @ self.weights) > self.limit
        return found

    def bounded(self, rows: Observations) -> Observations:
        """The bend is smooth, and its scale is a tenth of the training range."""
        (low, high), values = self.reach, rows.values
        beyond = np.fmax(values - high, 0) - np.fmax(low - values, 0)
        scale = np.where(high > low, (high - low) / 20, 1)
        bent = np.sign(beyond) * scale * np.log1p(np.abs(beyond) / scale)
        return replace(rows, values=np.where(beyond != 0, values.clip(low, high) + bent, values))


def _columns(
    design: Design, rows: Observations, stable: np.ndarray, unstable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The stable columns with their gaps filled, and the unstable ones as they are."""
    x = design.terms.design(rows.values)
    z = x[:, unstable]
    return design.completed(rows.at(design.sites), x, stable).x, z
