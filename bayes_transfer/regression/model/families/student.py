"""Student-t noise, for heavy tails."""

from __future__ import annotations

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive
from bayes_transfer.regression.model.families.base import (
    Namespace,
    Shape,
    Tensor,
    namespace,
    standard_normal,
)


class Student(Additive):
    """There are ``1 + extra_degrees`` degrees of freedom, so that the mean exists."""

    name, title = "student", "Student-t, for its heavy tails"

    @property
    def shapes(self) -> list[Shape]:
        return [Shape("extra_degrees", "log", np.log(6), 0.9)]

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Winsorise, so that outliers set neither the priors' scales nor the start."""
        low, high = np.quantile(y, [0.1, 0.9])
        return (y.clip(2 * low - high, 2 * high - low) if low < high else y)[:, None]

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return _log_density(xp := namespace(z), z, 1 + xp.exp(shapes[0]))

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return special.stdtr(1 + np.exp(shapes[0]), z)

    def noise_draw(
        self, rng: np.random.Generator, size: tuple[int, ...], *shapes: Tensor
    ) -> Tensor:
        degrees = 1 + np.exp(shapes[0])
        return standard_normal(rng, size) * np.sqrt(degrees / rng.chisquare(degrees, size))

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        """It uses Wallace's approximation to the distribution function, which is quick."""
        degrees = 1 + xp.exp(shapes[0])
        score = (8 * degrees + 1) / (8 * degrees + 3)
        score = score * xp.sqrt(degrees * xp.log1p(bound**2 / degrees) + 1e-12)
        density = xp.exp(_log_density(xp, bound, degrees))
        tail = (degrees + bound**2) / (degrees - 1) * density
        tail = tail - xp.abs(bound) * xp.erfc(score * 0.5**0.5) / 2
        return xp.maximum(bound, 0) + xp.maximum(tail, 0)

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        return pm.StudentT.dist(1 + pt.exp(shapes[0]), mu=location, sigma=pt.exp(log_scale))


def _log_density(xp: Namespace, z: Tensor, degrees: Tensor) -> Tensor:
    constant = xp.gammaln((degrees + 1) / 2) - xp.gammaln(degrees / 2) - xp.log(np.pi * degrees) / 2
    return constant - (degrees + 1) / 2 * xp.log1p(z**2 / degrees)
