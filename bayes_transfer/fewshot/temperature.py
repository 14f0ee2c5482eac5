"""The temperature of the hierarchical prior, for predictions from a single set of weights."""

from __future__ import annotations

import numpy as np

from bayes_transfer.fewshot.point_estimates import cross_entropy
from bayes_transfer.inference.batched import minimise


def softening(variance: float | np.ndarray) -> np.ndarray:
    """The factor by which averaging over normal noise on each logit in effect divides them.

    A softmax picks the largest logit after Gumbel noise of variance pi^2 / 6; the two noises add.
    """
    return np.sqrt(1 + 6 * variance / np.pi**2)


def marginal_mode(
    scores: np.ndarray, labels: np.ndarray, log_median: np.ndarray, sd: float
) -> np.ndarray:
    """Per task, the temperature's mode given softened ``scores`` (task, class, example)."""
    log_counts = np.log(np.bincount(labels))[:, None]
    scale = (sd**-2 + len(labels) / 2) ** -0.5

    def objective(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance = scale * position[:, 0]
        logits = np.exp(log_median + distance)[:, None, None] * scores
        loss, slope = cross_entropy(logits + log_counts, labels)
        gradient = (slope * logits).sum(axis=(1, 2)) + distance / sd**2
        return loss + (distance / sd) ** 2 / 2, scale * gradient[:, None]

    return np.exp(log_median + scale * minimise(objective, np.zeros((len(scores), 1)), 1e-7)[:, 0])
