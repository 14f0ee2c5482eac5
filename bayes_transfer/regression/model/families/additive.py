"""Families in which standardised noise is scaled and added to the linear predictor."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from bayes_transfer.inference.deferred import pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Namespace,
    Tensor,
    namespace,
)

# Of the target's deviation. It keeps the density of an exact fit finite.
LEAST_NOISE = 1e-5
_GRID = np.linspace(-5, 5, 401)


class Additive(Family):
    """``y = location + scale * z``. A subclass gives the law of ``z``, which has mean zero.

    A target that is never negative is censored at 0, and one within [0, 1] at 1 too.
    """

    link = "identity"
    support = "any number, with no row exactly at 0 or 1 if that is the target's bound"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return ~np.isin(y, bounds(y))

    @classmethod
    def of(cls, y: np.ndarray, exposure: np.ndarray, classes: int = 0) -> Self:
        family = super().of(y, exposure)
        if cls.link != "identity":
            return family
        lower, upper = bounds(y)
        censored = bool(np.isin(y, [lower, upper]).any())
        return replace(family, lower=lower, upper=upper, censored=censored)

    def in_support(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) if self.link == "identity" else self.accepts(y)

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        raise NotImplementedError

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        raise NotImplementedError

    def noise_draw(
        self, rng: np.random.Generator, size: tuple[int, ...], *shapes: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        """The mean of ``max(bound - z, 0)``."""
        raise NotImplementedError

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        """The PyMC distribution before censoring."""
        raise NotImplementedError

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return y[:, None]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        xp, least = local.xp, (LEAST_NOISE * self.scale) ** 2
        variance = xp.exp(2 * local.log_noise) + (local.variance[0] + least)
        return local.linear[0], xp.log(variance) / 2, *local.shapes

    def mean(self, local: Local) -> Tensor:
        if self.lower == -np.inf:
            return local.linear[0]
        (location, log_scale, *shapes), xp = self.parameters(local), local.xp
        scale = xp.exp(log_scale)
        mean = location + scale * self.shortfall(xp, (self.lower - location) / scale, *shapes)
        if self.upper < np.inf:
            above = (self.upper - location) / scale
            mean = mean - scale * (self.shortfall(xp, above, *shapes) - above)
        return xp.clip(mean, self.lower, self.upper)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, log_scale, *shapes = parameters
        z = (y - location) * namespace(location).exp(-log_scale)
        return self.noise_log_density(z, *shapes) - log_scale

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        """Integrate over the standardised noise once, since all rows share its shape."""
        point = np.array([0, 0, *(np.ravel(shape)[0] for shape in parameters[2:])], float)
        z, step = np.sinh(_GRID), 1e-6
        logs = Additive.log_density(self, z, *point)
        moved = [Additive.log_density(self, z, *x) for x in point + step * np.eye(len(point))]
        scores = (np.array(moved) - logs) / step
        matrix = scores * (np.exp(logs) * np.gradient(z)) @ scores.T
        units = [np.exp(-parameters[1]), *[1] * (len(point) - 1)]
        pairs = combinations_with_replacement(range(len(point)), 2)
        return {(a, b): matrix[a, b] * units[a] * units[b] for a, b in pairs}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        location, log_scale, *shapes = parameters
        return self.noise_cdf((y - location) * np.exp(-log_scale), *shapes)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        location, log_scale, *shapes = parameters
        drawn = location + np.exp(log_scale) * self.noise_draw(rng, location.shape, *shapes)
        return drawn if self.lower == -np.inf else drawn.clip(self.lower, self.upper)

    def simulated(self, *parameters: Tensor) -> Tensor:
        drawn = self.unbounded(*parameters)
        return drawn if self.lower == -np.inf else pt.clip(drawn, self.lower, self.upper)


def bounds(y: np.ndarray) -> tuple[float, float]:
    """The limits that a target's values suggest."""
    if y.min() < 0:
        return -np.inf, np.inf
    return 0.0, 1.0 if y.max() <= 1 else np.inf


def normal_shortfall(xp: Namespace, bound: Tensor) -> Tensor:
    """The mean of ``max(bound - z, 0)`` for a standard normal."""
    return bound * xp.erfc(-bound * 0.5**0.5) / 2 + xp.exp(-(bound**2) / 2) * (2 * np.pi) ** -0.5
