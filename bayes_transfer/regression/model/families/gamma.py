"""Positive targets with a gamma distribution. The noise is its coefficient of variation."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    namespace,
    squared_variation,
)


class Gamma(Family):
    name, title, support = "gamma", "gamma", "positive numbers"
    link, ratio, quasi = "log", "ratio", True

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return y > 0

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return np.log(y / exposure)[:, None]

    def parameters(self, local: Local) -> tuple[Any, ...]:
        return self.log_mean(local), 1 / squared_variation(local)

    def mean(self, local: Local) -> Any:
        return local.xp.exp(self.log_mean(local))

    def log_density(self, y: Any, *parameters: Any) -> Any:
        (log_mean, shape), xp = parameters, namespace(*parameters)
        scaled = xp.log(shape) + xp.log(y) - log_mean
        return shape * scaled - xp.exp(scaled) - xp.gammaln(shape) - xp.log(y)

    def information(self, y: Any, *parameters: Any) -> Information:
        shape = parameters[1]
        return {(0, 0): shape, (1, 1): special.polygamma(1, shape) - 1 / shape}

    def cdf(self, y: Any, *parameters: Any) -> Any:
        log_mean, shape = parameters
        return special.gammainc(shape, np.maximum(y, 0) * shape * np.exp(-log_mean))

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        log_mean, shape = parameters
        return rng.gamma(shape, np.exp(log_mean) / shape)

    def simulated(self, *parameters: Any) -> Any:
        log_mean, shape = parameters
        return pm.Gamma.dist(shape, shape * pt.exp(-log_mean))
