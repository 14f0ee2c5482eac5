"""Proportions strictly between 0 and 1. The beta distribution's precision is ``noise ** -2``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from bayes_transfer.inference.deferred import pm
from bayes_transfer.regression.model.families.base import (
    Family,
    Information,
    Local,
    attenuated,
    log_beta,
    namespace,
)


class Beta(Family):
    name, title, support = "beta", "beta", "numbers strictly between 0 and 1"
    link, ratio = "logit", "odds_ratio"

    @classmethod
    def accepts(cls, y: np.ndarray) -> np.ndarray:
        return (y > 0) & (y < 1)

    def linked(self, y: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return special.logit(y.clip(min(1e-4, np.median(y) / 100), 1 - 1e-4))[:, None]

    def first_noise(self, residual: float) -> float:
        return residual * float(np.sqrt(special.expit(self.centre) * special.expit(-self.centre)))

    def parameters(self, local: Local) -> tuple[Any, ...]:
        size = precision(local, mean := self.mean(local))
        return mean * size, (1 - mean) * size

    def mean(self, local: Local) -> Any:
        return local.xp.sigmoid(local.xp.clip(attenuated(local), -30, 30))

    def log_density(self, y: Any, *parameters: Any) -> Any:
        (a, b), xp = parameters, namespace(*parameters)
        return (a - 1) * xp.log(y) + (b - 1) * xp.log1p(-y) - log_beta(xp, a, b)

    def information(self, y: Any, *parameters: Any) -> Information:
        a, b, both = (special.polygamma(1, x) for x in (*parameters, sum(parameters)))
        return {(0, 0): a - both, (0, 1): -both, (1, 1): b - both}

    def cdf(self, y: Any, *parameters: Any) -> Any:
        return special.betainc(*parameters, y)

    def draw(self, rng: np.random.Generator, *parameters: Any) -> np.ndarray:
        return rng.beta(*parameters)

    def simulated(self, *parameters: Any) -> Any:
        return pm.Beta.dist(*parameters)


def precision(local: Local, mean: Any) -> Any:
    """The row's variance takes its share of what variance the noise leaves room for."""
    added = mean * (1 - mean) * local.variance[0]
    return 1 / ((1 + local.xp.exp(2 * local.log_noise)) * (1 + added) - 1 + 1e-7)
