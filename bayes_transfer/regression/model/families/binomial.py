"""Successes out of trials. A row's exposure is its number of trials, the last parameter."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    attenuated,
    log_beta,
    namespace,
)
from bayes_transfer.regression.model.families.beta import precision
from bayes_transfer.regression.model.families.counts import Poisson


class Binomial(Family):
    name, title, support = "binomial", "binomial", Poisson.support
    link, ratio, noisy, discrete, trials = "logit", "odds_ratio", False, True, True
    quasi = True

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return Poisson.accepts(y)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        share = (y.sum() + 0.5) / (exposure.sum() + 1)
        return special.logit((y + share) / (exposure + 1))[:, None]

    def parameters(self, local: Local) -> tuple[Any, ...]:
        return local.xp.clip(attenuated(local), -30, 30), local.exposure

    def mean(self, local: Local) -> Any:
        return local.xp.sigmoid(attenuated(local)) * local.exposure

    def log_density(self, y: Any, *parameters: Any) -> Any:
        (odds, n), xp = parameters, namespace(*parameters)
        return _log_ways(xp, y, n) + y * odds - n * xp.softplus(odds)

    def information(self, y: Any, *parameters: Any) -> Information:
        odds, n = parameters
        return {(0, 0): n * special.expit(odds) * special.expit(-odds)}

    def cdf(self, y: Any, *parameters: Any) -> Any:
        return _cdf(y, parameters[1], special.expit(parameters[0]))

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        return rng.binomial(parameters[1].astype(int), special.expit(parameters[0]))

    def simulated(self, *parameters: Any) -> Any:
        return pm.Binomial.dist(parameters[1].astype("int64"), pt.sigmoid(parameters[0]))


class BetaBinomial(Binomial):
    """Each row's probability has a beta distribution, whose precision is ``noise ** -2``."""

    name, title, noisy = "beta_binomial", "beta-binomial, for overdispersed successes", True

    def first_noise(self, residual: float) -> float:
        return residual * float(np.sqrt(special.expit(self.centre) * special.expit(-self.centre)))

    def parameters(self, local: Local) -> tuple[Any, ...]:
        odds, n = super().parameters(local)
        return odds, local.xp.log(precision(local, local.xp.sigmoid(odds))), n

    def log_density(self, y: Any, *parameters: Any) -> Any:
        (a, b), n, xp = _shapes(*parameters), parameters[2], namespace(*parameters)
        return _log_ways(xp, y, n) + log_beta(xp, y + a, n - y + b) - log_beta(xp, a, b)

    def information(self, y: Any, *parameters: Any) -> Information:
        """That of a normal distribution with the same mean and variance."""
        (a, b), n = _shapes(*parameters), parameters[2]
        size, inflation = a + b, (a + b + n) / (a + b + 1)
        elasticity = size * (n - 1) / ((size + n) * (size + 1))
        return {(0, 0): n * a * b / size**2 / inflation, (1, 1): elasticity**2 / 2}

    def cdf(self, y: Any, *parameters: Any) -> Any:
        shapes, levels = _shapes(*parameters), (np.arange(50) + 0.5) / 50
        return sum(_cdf(y, parameters[2], special.betaincinv(*shapes, q)) for q in levels) / 50

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        return rng.binomial(parameters[2].astype(int), rng.beta(*_shapes(*parameters)))

    def simulated(self, *parameters: Any) -> Any:
        return pm.Binomial.dist(parameters[2].astype("int64"), pm.Beta.dist(*_shapes(*parameters)))


def _shapes(odds: Any, log_precision: Any, _: Any) -> tuple[Any, Any]:
    xp = namespace(odds)
    return xp.sigmoid(odds) * xp.exp(log_precision), xp.sigmoid(-odds) * xp.exp(log_precision)


def _log_ways(xp: Any, y: Any, n: Any) -> Any:
    return -log_beta(xp, y + 1.0, n - y + 1) - xp.log1p(n)


def _cdf(y: Any, n: Any, chance: Any) -> Any:
    return np.where(y >= n, 1, special.betaincc(y + 1, np.maximum(n - y, 1), chance))
