"""Positive targets: gamma, or with additive noise on their logarithm."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Tensor,
    namespace,
    squared_variation,
)
from bayes_transfer.regression.model.families.skewed import Skewed
from bayes_transfer.regression.model.families.tobit import Tobit


class Positive(Family):
    """A family of positive targets, whose linear predictor is the logarithm of their mean."""

    link, ratio, support = "log", "ratio", "positive numbers"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return y > 0

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return np.log(y / exposure)[:, None]

    def mean(self, local: Local) -> Tensor:
        return local.xp.exp(self.log_mean(local))


class Gamma(Positive):
    """The noise is the coefficient of variation."""

    name, title, quasi = "gamma", "gamma", True

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        return self.log_mean(local), 1 / squared_variation(local)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        (log_mean, shape), xp = parameters, namespace(*parameters)
        scaled = xp.log(shape) + xp.log(y) - log_mean
        return shape * scaled - xp.exp(scaled) - xp.gammaln(shape) - xp.log(y)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        shape = parameters[1]
        return {(0, 0): shape, (1, 1): special.polygamma(1, shape) - 1 / shape}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        log_mean, shape = parameters
        return special.gammainc(shape, np.maximum(y, 0) * shape * np.exp(-log_mean))

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        log_mean, shape = parameters
        return rng.gamma(shape, np.exp(log_mean) / shape)

    def simulated(self, *parameters: Tensor) -> Tensor:
        log_mean, shape = parameters
        return pm.Gamma.dist(shape, shape * pt.exp(-log_mean))


class Logged(Positive, Additive):
    """Mixed in before an additive family, it applies that to the logarithm of the target."""

    log_noise_mean: Callable[..., Tensor]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        _, log_scale, *shapes = super().parameters(local)
        excess = self.log_noise_mean(local.xp, local.xp.exp(log_scale), *shapes)
        return self.log_mean(local) - excess, log_scale, *shapes

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        logs = namespace(*parameters).log(y)
        return super().log_density(logs, *parameters) - logs

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return super().cdf(np.log(np.maximum(y, 1e-300)), *parameters)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return np.exp(super().draw(rng, *parameters))

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pt.exp(self.unbounded(*parameters))


class LogNormal(Logged, Tobit):
    name, title = "lognormal", "log-normal"


class LogSkewed(Logged, Skewed):
    name, title = "logskewed", "a mixture of two log-normals"
