"""Normal noise that is censored at the target's bounds: the Tobit model."""

from __future__ import annotations

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive, normal_shortfall
from bayes_transfer.regression.model.families.base import (
    LOG_ROOT,
    Information,
    Namespace,
    Tensor,
    namespace,
    standard_normal,
)


class Tobit(Additive):
    name, title, support = "normal", "normal, censored at its bounds", "any number"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return -(z**2) / 2 - LOG_ROOT

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return special.ndtr(z)

    def noise_draw(
        self, rng: np.random.Generator, size: tuple[int, ...], *shapes: Tensor
    ) -> Tensor:
        return standard_normal(rng, size)

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        return normal_shortfall(xp, bound)

    def log_noise_mean(self, xp: Namespace, scale: Tensor, *shapes: Tensor) -> Tensor:
        """The logarithm of the mean of ``exp(scale * z)``."""
        return scale**2 / 2

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        return pm.Normal.dist(location, pt.exp(log_scale))

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        inside, xp = super().log_density(y, *parameters), namespace(*parameters)
        if not self.censored:
            return inside
        side = (y <= self.lower) * 1.0 - (y >= self.upper)
        z = side * (y - parameters[0]) * xp.exp(-parameters[1])
        near = xp.maximum(z, -30)  # Further out the probability would underflow.
        beyond = xp.log(xp.erfc(-near * 0.5**0.5) / 2) - (z**2 - near**2) / 2
        return xp.where(xp.eq(side, 0), inside, beyond)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        location, inverse = parameters[0], np.exp(-parameters[1])
        level, cross, spread = 1.0, 0.0, 2.0
        for side, bound in ((1, self.lower), (-1, self.upper)):
            if self.censored and np.isfinite(bound):
                a = np.clip(side * (bound - location) * inverse, -30, 6)
                density, mass = np.exp(self.noise_log_density(a)), special.ndtr(a)
                shared = density * (a + density / mass)
                level = level + shared - mass
                cross = cross + side * (a * shared + density)
                spread = spread + a * (a * shared + density) - 2 * mass
        return {(0, 0): level * inverse**2, (0, 1): cross * inverse, (1, 1): spread}
