"""Which unlabelled rows to label next."""

import numpy as np
from scipy import linalg

from bayes_transfer.fewshot.centres.pool import distinct_rows
from bayes_transfer.fewshot.fitted import Fitted
from bayes_transfer.fewshot.model.predictive import Predictive

# The prior variance of a weight, for rows of unit length: about a one-shot temperature.
_VARIANCE = 8.0

# To bound the time, information is averaged over at most `_TARGETS` of the pool's rows, and the
# best row is sought among at most `_CANDIDATES`.
_TARGETS = 1000
_CANDIDATES = 20_000
MAX_SUGGESTIONS = 1000


def suggest(
    fitted: Fitted, predictive: Predictive, pool: np.ndarray, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """`most_informative`, in the space where the hierarchical prior compares images."""
    rows = distinct_rows(pool, fitted.arrays.features, _CANDIDATES)
    if n > min(len(rows), MAX_SUGGESTIONS):
        raise ValueError(
            f"Cannot suggest {n} samples: the pool has {len(rows):,} distinct ones that are not "
            f"labelled yet, and one call gives at most {MAX_SUGGESTIONS:,}. Lower n."
        )
    support = fitted.support
    centred = support.discriminant.centre(support.embedding(pool[rows].astype(float)))
    probabilities = predictive.mean(pool[rows])
    chosen, information = most_informative(centred, probabilities, support.rows, _VARIANCE, n)
    return rows[chosen], information


def most_informative(
    pool: np.ndarray, probabilities: np.ndarray, labelled: np.ndarray, variance: float, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Greedily, the ``n`` rows whose labels say most of the others', and how much, in nats.

    This is the expected predictive information gain of Bickford Smith et al. (2023), with a
    Gaussian in place of the posterior: each class's weights have the prior ``variance`` on every
    feature, and a label measures a row's logits with the softmax's curvature as its precision.
    The information between two labels is then half the sum of their squared correlations. Each
    choice counts as labelled for the next, so that a batch does not repeat itself.
    """
    classes = probabilities.shape[1]
    targets = np.linspace(0, len(pool) - 1, min(len(pool), _TARGETS)).astype(int)
    # The mean curvature along the class contrasts.
    curvature = (1 - np.square(probabilities).sum(axis=1)) / (classes - 1)
    precision = np.eye(pool.shape[1]) / variance + curvature.mean() * labelled.T @ labelled
    rows = linalg.solve_triangular(linalg.cholesky(precision, lower=True), pool.T, lower=True).T
    alike = _curvature_overlap(probabilities, probabilities[targets])

    covariance, spread = rows @ rows[targets].T, np.vecdot(rows, rows)
    chosen, gains, updates = np.empty(n, int), np.empty(n), np.zeros((n, len(pool)))
    for step in range(n):
        noise = 1 + curvature * spread
        shared = alike * np.square(covariance) / noise[targets]
        shared[targets, np.arange(len(targets))] = 0
        information = shared.mean(axis=1) / noise / 2
        information[chosen[:step]] = -np.inf
        chosen[step] = best = information.argmax()
        gains[step] = information[best]
        with_best = rows @ rows[best] - updates[:step, best] @ updates[:step]
        updates[step] = update = with_best * np.sqrt(curvature[best] / noise[best])
        covariance -= np.outer(update, update[targets])
        spread -= update**2
    return chosen, gains


def _curvature_overlap(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """``trace(H(p) @ H(q))`` for each pair of rows, where ``H(p) = diag(p) - outer(p, p)``."""
    both = p @ q.T
    return np.maximum(both + both**2 - p**2 @ q.T - p @ (q**2).T, 0)
