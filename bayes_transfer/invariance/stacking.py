"""Weights for candidate predictors, from how they do in left-out environments."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np
from scipy.special import gammaln, logsumexp

_STEPS = 20
# How many independent observations a left-out environment's mean deviance counts for, halved.
_SHARPNESS = 1.5
# An environment with this many rows counts half.
_FEW_ROWS = 10


def stack(
    deviance: Callable[[np.ndarray], np.ndarray], prior: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The posterior mean of the weights, which have a Dirichlet ``prior``.

    ``deviance`` scores blends (blend x candidate) in each environment. A handful of environments
    cannot pin down the best blend, so this averages over blends rather than pick one.
    """
    heads = np.array([*product(range(_STEPS + 1), repeat=len(prior) - 1)])
    grid = np.c_[heads, _STEPS - heads.sum(axis=1)]
    grid = grid[grid[:, -1] >= 0]
    heights = (gammaln(grid + prior) - gammaln(grid + 1)).sum(axis=1)
    heights -= _SHARPNESS * deviance(grid / _STEPS) @ (counts / (counts + _FEW_ROWS))
    return np.exp(heights - logsumexp(heights)) @ grid / _STEPS
