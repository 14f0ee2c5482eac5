"""Choose among strengths of the penalty without seeing a test environment."""

from __future__ import annotations

import numpy as np
from scipy import stats

# Each rule, with the column of `candidates_` that it minimises and what it is called.
RULES = {
    "invariance": ("extrapolated_loss", "training environments: extrapolated loss"),
    "loss": ("loss", "training environments: held-out loss"),
    "validation": ("validation_loss", "the validation set"),
}
# A new environment may lie this many times further from the average than those seen.
EXTRAPOLATION = 10


class TrainingWarning(UserWarning):
    """Training gave a predictor that is no better than a constant, or some of it diverged."""


def instability(slopes: np.ndarray, environment: np.ndarray) -> float:
    """The standard deviation over environments of their mean ``slopes``, beyond sampling noise.

    ``slopes`` are each row's derivative of the loss in the scale of the outputs. An invariant
    predictor has the same mean in every environment, however noisy each is. The spread that noise
    alone stays below 95 times in 100 is taken off.
    """
    counts = np.bincount(environment)
    means = np.bincount(environment, slopes) / counts
    squares = np.bincount(environment, (slopes - means[environment]) ** 2)
    # One row's worth of the overall variance steadies that of a tiny environment.
    noise = np.mean((squares + slopes.var()) / counts**2)
    allowance = noise * stats.chi2.ppf(0.95, len(counts) - 1) / len(counts)
    return float(np.sqrt(np.maximum(means.var() - allowance, 0)))
