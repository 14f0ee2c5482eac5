"""The estimators of section 3.3.1.1, which plug the shared regression into a covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from bayes_transfer.multitask.classical.base import SetRegressor, Tasks, regression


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

    @classmethod
    def of(cls, tasks: Tasks, shared: np.ndarray) -> Known:
        """The moments from the target task's rows, and the regression from all labelled ones."""
        x = tasks.rows[tasks.task == tasks.target, :-1]
        rows = tasks.rows[tasks.labelled][:, np.r_[shared, True]]
        alpha = regression(rows.T @ rows)
        variance = np.mean((rows[:, -1] - rows[:, :-1] @ alpha) ** 2)
        return cls(x.T @ x / len(x), shared, alpha, float(variance))


class PlugInRegressor(SetRegressor):
    """The thesis's naive estimator, for comparison. It often does worse than the target's own rows.

    The covariances of the target with the invariant set are replaced by those that the shared
    regression implies, and its covariances with the other predictors are left as they were. The
    parameters and attributes are those of `EMRegressor`, less ``log_likelihoods_``.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        known = Known.of(tasks, self._shared_columns(tasks))
        moments, shared = known.predictors, known.shared
        implied = moments[:, shared] @ known.alpha
        sampled = np.r_[0, np.cov(tasks.own[:, 1:].T, ddof=0)[-1, :-1]] + moments[0] * implied[0]
        return np.linalg.solve(moments, np.where(shared, implied, sampled))


class ConstrainedRegressor(SetRegressor):
    """`PlugInRegressor` with the remaining covariances chosen by maximum likelihood.

    It trusts the predictors' covariance, so it needs very many unlabelled rows. The parameters and
    attributes are those of `EMRegressor`, less ``log_likelihoods_``.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        return constrained(Known.of(tasks, self._shared_columns(tasks)), tasks.own)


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
        gradient = np.sqrt(stretch) * (by_u - u * (u @ by_u)) + free * (
            misfit - len(rows) / stretch
        )
        return (stretch * misfit - len(rows) * np.log(stretch)) / 2, gradient

    u = -np.linalg.solve(axes @ gram @ axes.T, axes @ gram @ start)
    free = u / np.sqrt(max(1 - u @ u, 0.01 * u @ u))
    free = optimize.minimize(energy, free, jac=True, method="BFGS").x
    return optimal_coefficients(known, root @ free / np.sqrt(1 + free @ free))


def _unexplained(known: Known) -> np.ndarray:
    """The covariance of the other predictors given the set: ``M`` in Proposition 17."""
    rest = np.ix_(~known.shared, ~known.shared)
    return np.linalg.inv(np.linalg.inv(known.predictors)[rest])
