"""Noise that is a mixture of two normals. Unlike a Student-t, it keeps a skewed target's mean."""

from __future__ import annotations

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive, normal_shortfall
from bayes_transfer.regression.model.families.base import (
    LOG_ROOT,
    NUMPY,
    Namespace,
    Shape,
    Tensor,
    namespace,
    standard_normal,
)


class Skewed(Additive):
    """A share of the rows have their noise shifted and widened. In all it has variance one."""

    name, title = "skewed", "a mixture of two normals, for its skew"

    @property
    def shapes(self) -> list[Shape]:
        return [
            Shape("tail_share", "logit", -1.2, 0.8),
            Shape("tail_shift", "identity", 0.0, 1.5),
            Shape("tail_width", "log", 0.6, 0.5),
        ]

    def noise_log_density(self, z: Tensor, *shapes: Tensor) -> Tensor:
        xp = namespace(z)
        parts = [xp.log(w / s) - ((z - m) / s) ** 2 / 2 for w, m, s in _components(xp, *shapes)]
        return xp.logaddexp(*parts) - LOG_ROOT

    def noise_cdf(self, z: Tensor, *shapes: Tensor) -> Tensor:
        return sum(w * special.ndtr((z - m) / s) for w, m, s in _components(NUMPY, *shapes))

    def noise_draw(
        self, rng: np.random.Generator, size: tuple[int, ...], *shapes: Tensor
    ) -> Tensor:
        (weight, *body), (_, *tail) = _components(NUMPY, *shapes)
        mean, deviation = np.where(rng.random(size) < weight, body, tail)
        return mean + deviation * standard_normal(rng, size)

    def shortfall(self, xp: Namespace, bound: Tensor, *shapes: Tensor) -> Tensor:
        parts = _components(xp, *shapes)
        return sum(w * s * normal_shortfall(xp, (bound - m) / s) for w, m, s in parts)

    def log_noise_mean(self, xp: Namespace, scale: Tensor, *shapes: Tensor) -> Tensor:
        """The logarithm of the mean of ``exp(scale * z)``."""
        parts = _components(xp, *shapes)
        return xp.logaddexp(*(xp.log(w) + scale * m + (scale * s) ** 2 / 2 for w, m, s in parts))

    def unbounded(self, location: Tensor, log_scale: Tensor, *shapes: Tensor) -> Tensor:
        parts = zip(*_components(pt, *shapes), strict=True)
        weights, means, deviations = (pt.stack(part, axis=-1) for part in parts)
        scale = pt.exp(log_scale)[..., None]
        return pm.NormalMixture.dist(
            weights, location[..., None] + scale * means, sigma=scale * deviations
        )


def _components(xp: Namespace, *shapes: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The weight, mean and standard deviation of each."""
    share, shift, width = xp.sigmoid(shapes[0]), shapes[1], xp.exp(shapes[2])
    unit = (1 - share + share * width**2 + share * (1 - share) * shift**2) ** -0.5
    return [
        (1 - share, -share * shift * unit, unit),
        (share, (1 - share) * shift * unit, width * unit),
    ]
