"""Positive targets with zeros: a logistic regression for being above zero, and one for how far."""

from __future__ import annotations

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Tensor,
    attenuated,
    namespace,
)
from bayes_transfer.regression.model.families.positive import Gamma, LogNormal, LogSkewed


class Hurdle(Family):
    """Adds zeros to a positive family. The log odds of a positive target are its last parameter."""

    support = "numbers that are not negative"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return y >= 0

    @property
    def outputs(self) -> list[str]:
        return ["amount", "above zero"]

    @property
    def continuous(self) -> bool:
        return False

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        odds = ((y > 0).sum() + 0.5) / ((y == 0).sum() + 0.5)
        amount = super().linked(np.where(y > 0, y, np.nan), exposure)
        return np.c_[amount, np.full(len(y), np.log(odds))]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        return *super().parameters(local), attenuated(local, 1)

    def mean(self, local: Local) -> Tensor:
        return local.xp.sigmoid(attenuated(local, 1)) * super().mean(local)

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        xp = namespace(*parameters)
        amount = super().log_density(xp.where(y > 0, y, 1), *parameters[:-1])
        return xp.where(y > 0, amount, -parameters[-1]) - xp.softplus(-parameters[-1])

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        last, chance = len(parameters) - 1, special.expit(parameters[-1])
        amount = super().information(y, *parameters[:-1])
        return {k: v * (y > 0) for k, v in amount.items()} | {(last, last): chance * (1 - chance)}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return 1 - special.expit(parameters[-1]) * (1 - super().cdf(y, *parameters[:-1]))

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        above = rng.logistic(size=parameters[-1].shape) < parameters[-1]
        return above * super().draw(rng, *parameters[:-1])

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Bernoulli.dist(logit_p=parameters[-1]) * super().simulated(*parameters[:-1])


class HurdleGamma(Hurdle, Gamma):
    name, title = "hurdle_gamma", "zero or gamma"


class HurdleLogNormal(Hurdle, LogNormal):
    name, title = "hurdle_lognormal", "zero or log-normal"


class HurdleLogSkewed(Hurdle, LogSkewed):
    name, title = "hurdle_logskewed", "zero or a mixture of two log-normals"
