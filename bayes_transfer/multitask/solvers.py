"""The numerical methods of the classical estimators, on standardised rows ``[1, X, y]``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize
from sklearn.exceptions import ConvergenceWarning

from bayes_transfer.invariance.classical.base import COLLINEAR
from bayes_transfer.invariance.classical.least_squares import FOLDS
from bayes_transfer.runtime.notices import warn

_MAX_CYCLES = 5000
_TOLERANCE = 1e-7
_PENALTIES = np.logspace(-2, 3, 6)
# Argyriou's epsilon, which keeps the shared metric invertible.
_SMOOTHING = 1e-6
_STEPS = 500


def regression(moments: np.ndarray) -> np.ndarray:
    """The coefficients of the last column on the others, from their second moments."""
    return np.linalg.lstsq(moments[:-1, :-1], moments[:-1, -1], rcond=COLLINEAR / 100)[0]


class Block(NamedTuple):
    """The cross-products of some rows of ``[1, X, y]``, in the ``columns`` observed in them."""

    columns: np.ndarray
    gram: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, observed: np.ndarray) -> Self:
        return cls(np.flatnonzero(observed), rows[:, observed].T @ rows[:, observed])


def log_likelihood(blocks: Sequence[Block], moments: np.ndarray) -> float:
    """Equation (3.20), with a log-determinant, for a Gaussian with these second moments."""
    total = 0.0
    for columns, gram in blocks:
        part, count = moments[columns[:, None], columns], gram[0, 0]
        log_det = 2 * np.log(np.linalg.cholesky(part).diagonal()).sum()
        constant = (len(columns) - 1) * np.log(2 * np.pi) - 1
        total -= (count * (log_det + constant) + np.linalg.solve(part, gram).trace()) / 2
    return total


def step(blocks: Sequence[Block], moments: np.ndarray) -> np.ndarray:
    """One E step and one M step: the mean of the rows' expected cross-products."""
    total = np.zeros_like(moments)
    for columns, gram in blocks:
        fill = np.linalg.solve(moments[columns[:, None], columns], moments[columns])
        total += fill.T @ gram @ fill + gram[0, 0] * (moments - moments[:, columns] @ fill)
    return (total + total.T) / (2 * total[0, 0])


def long_step(blocks: Sequence[Block], moments: np.ndarray) -> np.ndarray:
    """An EM `step` that does not impute the hidden predictors of the other tasks (block 0).

    Given the target task's expected cross-products, the M step then has a closed form. The
    thesis's steps converge to the same point, but only at the rate of the target's share of rows.
    """
    (columns, gram), *own = blocks
    expected, count = step(own, moments), sum(block.gram[0, 0] for block in own)
    return step([Block(columns, gram + count * expected[columns[:, None], columns])], expected)


def maximise(blocks: Sequence[Block], moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """EM from ``moments``; also returns the log-likelihood after each cycle.

    With nearly all of the target task unlabelled, EM is slow. So a cycle extrapolates from two
    steps, as in Varadhan and Roland's SQUAREM, and keeps the result only if it is no less likely.
    """
    history, quiet = [log_likelihood(blocks, moments)], 0
    while quiet < 5 and len(history) <= _MAX_CYCLES:
        once = long_step(blocks, moments)
        twice = long_step(blocks, once)
        slope, bend = once - moments, twice - 2 * once + moments
        length = np.linalg.norm(slope) / max(np.linalg.norm(bend), 1e-16)
        while length > 1:
            try:
                leap = long_step(blocks, moments + 2 * length * slope + length**2 * bend)
                if log_likelihood(blocks, leap) >= history[-1]:
                    twice = leap
                    break
            except np.linalg.LinAlgError:  # The extrapolated matrix is not positive definite.
                pass
            length /= 3
        moments = twice
        history.append(log_likelihood(blocks, moments))
        quiet = quiet + 1 if history[-1] - history[-2] < _TOLERANCE else 0
    if quiet < 5:
        warn(
            f"EM had not converged after {_MAX_CYCLES:,} cycles. Leave out nearly collinear "
            "predictors, or use MultiTaskRegressor.",
            ConvergenceWarning,
        )
    return moments, np.array(history)


@dataclass(frozen=True)
class Known:
    """The estimates that are plugged in as if they were exact.

    Attributes
    ----------
    predictors : the second moments of ``[1, X]`` in the target task
    shared : which of those columns are the intercept and the invariant set
    alpha, variance : the regression on them, and its noise
    """

    predictors: np.ndarray
    shared: np.ndarray
    alpha: np.ndarray
    variance: float


def optimal_coefficients(known: Known, gamma: np.ndarray) -> np.ndarray:
    """Proposition 17: the best regression if the other predictors are ``gamma * y + eta``.

    It holds if ``eta`` is uncorrelated with the shared regression's noise. The thesis says with
    ``y``, which is the same only if ``eta`` is uncorrelated with the invariant set's prediction.
    """
    moments, shared, rest = known.predictors, known.shared, ~known.shared
    own, cross = moments[np.ix_(shared, shared)], moments[np.ix_(shared, rest)]
    with_eta = np.linalg.solve(own, cross) - np.outer(known.alpha, gamma)
    coefficients = np.empty(len(shared))
    coefficients[rest] = slopes = known.variance * np.linalg.solve(_unexplained(known), gamma)
    coefficients[shared] = known.alpha * (1 - gamma @ slopes) - with_eta @ slopes
    return coefficients


def constrained(known: Known, rows: np.ndarray) -> np.ndarray:
    """The regression whose ``gamma`` makes labelled rows ``[1, X, y]`` most likely.

    The joint covariance is positive definite where ``gamma`` lies in an ellipsoid. That is mapped
    onto all of space, in place of the thesis's semi-definite program for a first point inside.
    """
    rest, gram = ~known.shared, rows.T @ rows
    if not rest.any():
        return known.alpha
    root = np.linalg.cholesky(_unexplained(known) / known.variance)
    # The coefficients are linear in gamma = root @ u, with |u| < 1.
    origin, *ends = (optimal_coefficients(known, gamma) for gamma in [0 * root[0], *root.T])
    start, axes = np.r_[origin, -1], np.c_[ends - origin, np.zeros(len(ends))]

    def energy(free: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood and its gradient, in unconstrained coordinates."""
        stretch = 1 + free @ free
        u = free / np.sqrt(stretch)
        line = start + u @ axes
        misfit = line @ gram @ line / known.variance
        by_u = axes @ gram @ line / known.variance
        by_stretch = misfit - len(rows) / stretch
        gradient = np.sqrt(stretch) * (by_u - u * (u @ by_u)) + free * by_stretch
        return (stretch * misfit - len(rows) * np.log(stretch)) / 2, gradient

    u = -np.linalg.solve(axes @ gram @ axes.T, axes @ gram @ start)
    free = u / np.sqrt(max(1 - u @ u, 0.01 * u @ u))
    free = optimize.minimize(energy, free, jac=True, method="BFGS").x
    return optimal_coefficients(known, root @ free / np.sqrt(1 + free @ free))


def _unexplained(known: Known) -> np.ndarray:
    """The covariance of the other predictors given the set: ``M`` in Proposition 17."""
    rest = np.ix_(~known.shared, ~known.shared)
    return np.linalg.inv(np.linalg.inv(known.predictors)[rest])


def learn_features(grams: np.ndarray, penalty: np.ndarray, tolerance: float) -> np.ndarray:
    """Each task's intercept and slopes, from its cross-products of ``[1, X, y]``.

    It alternates ridge regressions under a shared metric D with ``D = sqrt(W W') / trace``. Axes of
    ``grams`` before the tasks' are broadcast against ``penalty``.
    """
    means = grams[..., 0, 1:] / grams[..., 0, :1]
    scatter = grams[..., 1:, 1:] - grams[..., 1:, :1] * means[..., None, :]
    identity = np.eye(means.shape[-1] - 1)
    inverse, slopes = len(identity) * identity, np.zeros(1)
    for _ in range(_STEPS):
        ridge = (penalty[..., None, None] * inverse)[..., None, :, :]
        before = slopes
        slopes = np.linalg.solve(scatter[..., :-1, :-1] + ridge, scatter[..., :-1, -1:])[..., 0]
        if np.abs(slopes - before).max() < tolerance:
            break
        sizes, vectors = np.linalg.eigh(slopes.mT @ slopes + _SMOOTHING * identity)
        roots = np.sqrt(sizes)[..., None, :]
        inverse = vectors * (roots.sum(axis=-1, keepdims=True) / roots) @ vectors.mT
    intercepts = means[..., -1] - np.vecdot(means[..., :-1], slopes)
    return np.concatenate([intercepts[..., None], slopes], axis=-1)


def best_penalty(grams: np.ndarray, target: int, own: np.ndarray) -> float:
    """The penalty with the least cross-validated squared error on the target task's rows."""
    held = np.array([own[fold::FOLDS].T @ own[fold::FOLDS] for fold in range(FOLDS)])
    kept = np.repeat(grams[None], FOLDS, axis=0)
    kept[:, target] -= held
    lines = learn_features(kept, _PENALTIES[:, None], 1e-3)[..., target, :]
    lines = np.pad(lines, [(0, 0), (0, 0), (0, 1)], constant_values=-1)
    return _PENALTIES[np.vecdot(lines, np.matvec(held, lines)).sum(axis=1).argmin()]
