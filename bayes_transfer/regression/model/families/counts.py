"""Counts under a log link, and successes out of trials and proportions under a logit link."""

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm, pt
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    Namespace,
    Tensor,
    attenuated,
    log_beta,
    namespace,
    squared_variation,
)


class Poisson(Family):
    """The mean is the exposure times a rate."""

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


class Beta(Family):
    """The precision is ``noise ** -2``."""

    name, title, support = "beta", "beta", "numbers strictly between 0 and 1"
    link, ratio = "logit", "odds_ratio"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return (y > 0) & (y < 1)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return special.logit(y.clip(min(1e-4, np.median(y) / 100), 1 - 1e-4))[:, None]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        size = precision(local, mean := self.mean(local))
        return mean * size, (1 - mean) * size

    def mean(self, local: Local) -> Tensor:
        return local.xp.sigmoid(local.xp.clip(attenuated(local), -30, 30))

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        (a, b), xp = parameters, namespace(*parameters)
        return (a - 1) * xp.log(y) + (b - 1) * xp.log1p(-y) - log_beta(xp, a, b)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        a, b, both = (special.polygamma(1, x) for x in (*parameters, sum(parameters)))
        return {(0, 0): a - both, (0, 1): -both, (1, 1): b - both}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return special.betainc(*parameters, y)

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return rng.beta(*parameters)

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Beta.dist(*parameters)


def precision(local: Local, mean: Tensor) -> Tensor:
    """The row's variance takes its share of what variance the noise leaves room for."""
    added = mean * (1 - mean) * local.variance[0]
    return 1 / ((1 + local.xp.exp(2 * local.log_noise)) * (1 + added) - 1 + 1e-7)


class Binomial(Family):
    """A row's exposure is its number of trials, which is the last parameter."""

    name, title, support = "binomial", "binomial", Poisson.support
    link, ratio, noisy, discrete, trials = "logit", "odds_ratio", False, True, True
    quasi = True
    accepts = Poisson.accepts

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        share = (y.sum() + 0.5) / (exposure.sum() + 1)
        return special.logit((y + share) / (exposure + 1))[:, None]

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        return local.xp.clip(attenuated(local), -30, 30), local.exposure

    def mean(self, local: Local) -> Tensor:
        return local.xp.sigmoid(attenuated(local)) * local.exposure

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        (odds, n), xp = parameters, namespace(*parameters)
        return _log_ways(xp, y, n) + y * odds - n * xp.softplus(odds)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        odds, n = parameters
        return {(0, 0): n * special.expit(odds) * special.expit(-odds)}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        return _cdf(y, parameters[1], special.expit(parameters[0]))

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return rng.binomial(parameters[1].astype(int), special.expit(parameters[0]))

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Binomial.dist(parameters[1].astype("int64"), pt.sigmoid(parameters[0]))


class BetaBinomial(Binomial):
    """Each row's probability has a beta distribution, whose precision is ``noise ** -2``."""

    name, title, noisy = "beta_binomial", "beta-binomial, for overdispersed successes", True

    def parameters(self, local: Local) -> tuple[Tensor, ...]:
        odds, n = super().parameters(local)
        return odds, local.xp.log(precision(local, local.xp.sigmoid(odds))), n

    def log_density(self, y: Tensor, *parameters: Tensor) -> Tensor:
        (a, b), n, xp = _shapes(*parameters), parameters[2], namespace(*parameters)
        return _log_ways(xp, y, n) + log_beta(xp, y + a, n - y + b) - log_beta(xp, a, b)

    def information(self, y: Tensor, *parameters: Tensor) -> Information:
        """That of a normal distribution with the same mean and variance."""
        (a, b), n = _shapes(*parameters), parameters[2]
        size, inflation = a + b, (a + b + n) / (a + b + 1)
        elasticity = size * (n - 1) / ((size + n) * (size + 1))
        return {(0, 0): n * a * b / size**2 / inflation, (1, 1): elasticity**2 / 2}

    def cdf(self, y: Tensor, *parameters: Tensor) -> Tensor:
        shapes, levels = _shapes(*parameters), (np.arange(50) + 0.5) / 50
        return sum(_cdf(y, parameters[2], special.betaincinv(*shapes, q)) for q in levels) / 50

    def draw(self, rng: np.random.Generator, *parameters: Tensor) -> np.ndarray:
        return rng.binomial(parameters[2].astype(int), rng.beta(*_shapes(*parameters)))

    def simulated(self, *parameters: Tensor) -> Tensor:
        return pm.Binomial.dist(parameters[2].astype("int64"), pm.Beta.dist(*_shapes(*parameters)))


def _shapes(odds: Tensor, log_precision: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    xp = namespace(odds)
    return xp.sigmoid(odds) * xp.exp(log_precision), xp.sigmoid(-odds) * xp.exp(log_precision)


def _log_ways(xp: Namespace, y: Tensor, n: Tensor) -> Tensor:
    return -log_beta(xp, y + 1.0, n - y + 1) - xp.log1p(n)


def _cdf(y: Tensor, n: Tensor, chance: Tensor) -> Tensor:
    return np.where(y >= n, 1, special.betaincc(y + 1, np.maximum(n - y, 1), chance))
