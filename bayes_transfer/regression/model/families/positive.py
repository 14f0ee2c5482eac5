"""Positive targets: gamma, or with additive noise on their logarithm, and with zeros or without."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.additive import Additive, Skewed, Tobit
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Tensor,
    attenuated,
    namespace,
    squared_variation,
)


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


class Hurdle(Family):
    """Adds zeros to a positive family. The log odds of a positive target are its last parameter."""

    support = "numbers that are not negative"
    outputs, continuous = ("amount", "above zero"), False

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return y >= 0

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
