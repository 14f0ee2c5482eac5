"""Counts, whose mean is the exposure times a rate."""

from __future__ import annotations

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Tensor,
    namespace,
    squared_variation,
)


class Poisson(Family):
    name, title, support = "poisson", "Poisson", "whole numbers that are not negative"
    link, ratio, noisy, discrete = "log", "rate_ratio", False, True
    quasi = True

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.round(y))

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        rate = y.sum() / exposure.sum()
        prior = min(0.5, y.mean())
        return np.log((y + prior) / (exposure + prior / rate))[:, None]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        return (self.log_mean(local),)

    def mean(self, local: Local) -> Tensor:
        return local.xp.exp(self.log_mean(local))

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        xp = namespace(*parameters)
        return y * parameters[0] - xp.exp(parameters[0]) - xp.gammaln(y + 1.0)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        return {(0, 0): np.exp(parameters[0])}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return special.pdtr(y, np.exp(parameters[0]))

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return rng.poisson(np.exp(parameters[0]).clip(max=1e18))

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Poisson.dist(pt.exp(parameters[0]))


class NegativeBinomial(Poisson):
    """The noise is the coefficient of variation of the rate between rows."""

    name, title, noisy = "negative_binomial", "negative binomial, for overdispersed counts", True

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        return self.log_mean(local), -local.xp.log(squared_variation(local))

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        xp = namespace(*parameters)
        odds, size = parameters[0] - parameters[1], xp.exp(parameters[1])
        ways = xp.gammaln(y + size) - xp.gammaln(size) - xp.gammaln(y + 1.0)
        return ways + y * odds - (y + size) * xp.softplus(odds)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        """That about the size joins its limits for Poisson-like and for gamma-like counts."""
        share, size = special.expit(parameters[0] - parameters[1]), np.exp(parameters[1])
        about_size = share**2 / 2 * size / (size + share * (1 - share) * 2)
        return {(0, 0): size * share, (1, 1): about_size}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        chance = special.expit(parameters[1] - parameters[0])
        return special.betainc(np.exp(parameters[1]), y + 1, chance)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        rate = rng.gamma(np.exp(parameters[1]), np.exp(parameters[0] - parameters[1]))
        return rng.poisson(rate.clip(max=1e18))

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.NegativeBinomial.dist(mu=pt.exp(parameters[0]), alpha=pt.exp(parameters[1]))
