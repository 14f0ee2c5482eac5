"""Positive targets whose logarithm has additive noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_transfer.inference.deferred import pt
from bayes_transfer.regression.model.families.additive import Additive
from bayes_transfer.regression.model.families.base import Local, namespace
from bayes_transfer.regression.model.families.skewed import Skewed
from bayes_transfer.regression.model.families.tobit import Tobit


class Logged(Additive):
    """The linear predictor is the logarithm of the mean, and not the mean of the logarithm."""

    link, ratio, support = "log", "ratio", "positive numbers"
    log_noise_mean: Any

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return y > 0

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return np.log(y / exposure)[:, None]

    def parameters(self, local: Local) -> tuple[Any, ...]:
        _, log_scale, *shapes = super().parameters(local)
        excess = self.log_noise_mean(local.xp, local.xp.exp(log_scale), *shapes)
        return self.log_mean(local) - excess, log_scale, *shapes

    def mean(self, local: Local) -> Any:
        return local.xp.exp(self.log_mean(local))

    def log_density(self, y: Any, *parameters: Any) -> Any:
        logs = namespace(*parameters).log(y)
        return super().log_density(logs, *parameters) - logs

    def cdf(self, y: Any, *parameters: Any) -> Any:
        return super().cdf(np.log(np.maximum(y, 1e-300)), *parameters)

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        return np.exp(super().draw(rng, *parameters))

    def simulated(self, *parameters: Any) -> Any:
        return pt.exp(self.unbounded(*parameters))


class LogNormal(Logged, Tobit):
    name, title = "lognormal", "log-normal"


class LogSkewed(Logged, Skewed):
    name, title = "logskewed", "a mixture of two log-normals"
