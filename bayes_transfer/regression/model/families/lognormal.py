"""Positive targets whose logarithm has additive noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive
from bayes_transfer.regression.model.families.base import Local
from bayes_transfer.regression.model.families.normal import Normal
from bayes_transfer.regression.model.families.skewed import Skewed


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
        return super().log_density(np.log(y), *parameters) - np.log(y)

    def cdf(self, y: Any, *parameters: Any) -> Any:
        return super().cdf(np.log(np.maximum(y, 1e-300)), *parameters)

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        return np.exp(super().draw(rng, *parameters))


class LogNormal(Logged, Normal):
    name, title, margin = "lognormal", "log-normal", 0.008

    def distribution(self, *parameters: Any) -> Any:
        return pm.LogNormal.dist(parameters[0], pt.exp(parameters[1]))


class LogSkewed(Logged, Skewed):
    name, title, margin = "logskewed", "a mixture of two log-normals", 0.011

    def distribution(self, *parameters: Any) -> Any:
        def logp(y: Any, *given: Any) -> Any:
            return pm.logp(self.unbounded(*given), pt.log(y)) - pt.log(y)

        return pm.CustomDist.dist(
            *parameters,
            dist=lambda *given: pt.exp(self.unbounded(*given[:-1])),
            logp=logp,
            class_name="LogNormalMixture",
        )
