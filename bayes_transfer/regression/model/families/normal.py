"""The normal likelihood, which estimates a mean rightly whatever the shape of the noise."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import LEAST_NOISE, bounds
from bayes_transfer.regression.model.families.base import (
    LOG_ROOT,
    NUMPY,
    Family,
    Information,
    Local,
    Namespace,
    Tensor,
    namespace,
    normal_quantiles,
    standard_normal,
)

# The normal scores at which the shape's quantiles are given.
SCORES = np.linspace(-4, 4, 33)
# In standard deviations. Noise keeps some spread even where the mean is at its bound.
_NEAREST = 0.05


class Normal(Family):
    """The noise that it predicts has the residuals' ``shape``, and stays within the bounds.

    Neither moves the mean. The parameters are the mean, the log of the standard deviation that
    weighs the row in the likelihood, and the log of the one that its noise is drawn with.
    """

    name, title, support, link = "normal", "normal", "any number", "identity"
    quasi = True

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    @classmethod
    def of(cls, y: np.ndarray, exposure: np.ndarray, classes: int = 0) -> Self:
        lower, upper = bounds(y)
        whole = bool(0 <= y.min() <= 1 and (y == np.round(y)).all())
        return replace(super().of(y, exposure), lower=lower, upper=upper, whole=whole)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y[:, None]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp, added = local.xp, local.variance[0] + (LEAST_NOISE * self.scale) ** 2
        log_scale = log_drawn = xp.log(xp.exp(2 * local.log_noise) + added) / 2
        if local.log_relative is not None:
            log_drawn = xp.log(xp.exp(2 * (local.log_noise + local.log_relative)) + added) / 2
        return local.linear[0], log_scale, log_drawn

    def mean(self, local: Local) -> Tensor:
        if self.lower == -np.inf:
            return local.linear[0]
        return local.xp.clip(local.linear[0], self.lower, self.upper)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        mean, log_scale, _ = parameters
        return -(((y - mean) * namespace(mean).exp(-log_scale)) ** 2) / 2 - log_scale - LOG_ROOT

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        return {(0, 0): np.exp(-2 * parameters[1]), (1, 1): 2.0}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return np.where(y >= self.upper, 1, self._cdf(y + self.whole / 2, *parameters))

    def below(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return np.where(y > self.lower, self._cdf(y - self.whole / 2, *parameters), 0)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return self._outcome(NUMPY, standard_normal(rng, parameters[0].shape), *parameters)

    def simulated(self, *parameters: Tensor) -> Tensor:
        return self._outcome(pt, pm.Normal.dist(pt.zeros_like(parameters[0])), *parameters)

    def _cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, scale = self._placed(NUMPY, *parameters)
        z = (y - location) / scale
        return special.ndtr(np.interp(z, self._quantiles, SCORES) if self.shape else z)

    def _outcome(self, xp: Namespace, z: Tensor, *parameters: Tensor) -> Tensor:
        location, scale = self._placed(xp, *parameters)
        y = location + scale * (xp.interp(z, SCORES, self._quantiles) if self.shape else z)
        y = y if self.lower == -np.inf else xp.clip(y, self.lower, self.upper)
        return xp.floor(y + 0.5) if self.whole else y

    def _placed(
        self, xp: Namespace, mean: Tensor, _: Tensor, log_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The location and scale at which noise, once cut off at the bounds, has this mean."""
        location, scale = mean, xp.exp(log_scale)
        for side, bound in ((1, self.lower), (-1, self.upper)):
            if np.isfinite(bound):
                room = side * (mean - bound) / scale
                shift = xp.interp(room, *self._shifts[side]) + xp.maximum(_NEAREST - room, 0)
                location = location + side * scale * shift
        return location, scale

    @cached_property
    def _quantiles(self) -> np.ndarray:
        """Strictly increasing, and with a mean of zero."""
        quantiles = np.array(self.shape or SCORES) + 1e-6 * SCORES
        return quantiles - np.interp(normal_quantiles(20_000), SCORES, quantiles).mean()

    @cached_property
    def _shifts(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each side, distances of the mean from the bound, and the shift that each needs."""
        tables = {}
        for side in (1, -1):
            noise = side * np.interp(normal_quantiles(2000), SCORES, self._quantiles)
            places = -side * self._quantiles[::-side]
            rooms = np.maximum(places[:, None] + noise, 0).mean(axis=1)
            used = np.r_[_NEAREST, rooms[rooms > _NEAREST]]
            tables[side] = used, np.minimum(np.interp(used, rooms, places - rooms), 0)
        return tables
