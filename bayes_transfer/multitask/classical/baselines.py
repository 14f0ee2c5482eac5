"""The baselines of the thesis's Table 3.3. They ignore unlabelled rows."""

from __future__ import annotations

from dataclasses import KW_ONLY

import numpy as np

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.data.validation import positive_number
from bayes_transfer.invariance.classical.subsets.target_rule import FOLDS
from bayes_transfer.multitask.classical.base import TaskRegressor, Tasks, regression
from bayes_transfer.runtime.constructors import with_constructor

_PENALTIES = np.logspace(-2, 3, 6)
# Argyriou's epsilon, which keeps the shared metric invertible.
_SMOOTHING = 1e-6
_STEPS = 500


class TargetOnlyRegressor(TaskRegressor):
    """Least squares on the labelled rows of ``target_task``; see ``coef_`` and ``intercept_``."""

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        self._require(tasks, 1)
        mean = tasks.own.mean(axis=0)
        centred = (tasks.own - mean)[:, 1:]
        slopes = regression(centred.T @ centred)
        return np.r_[mean[-1] - mean[1:-1] @ slopes, slopes]


class PooledRegressor(TaskRegressor):
    """Least squares on the labelled rows of all tasks; see ``coef_`` and ``intercept_``."""

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        rows = tasks.rows[tasks.labelled]
        return regression(rows.T @ rows)


@with_constructor
class FeatureLearningRegressor(TaskRegressor):
    """Multi-task feature learning (Argyriou, Evgeniou and Pontil, 2007).

    Each task has its own line. Their standardised slopes, as a matrix W, minimise the squared error
    plus ``penalty`` times the square of W's trace norm, which draws them into a common subspace.

    Parameters
    ----------
    target_task
        The task to predict in.
    penalty
        By default it is chosen by five-fold cross-validation on the target task.

    Attributes
    ----------
    coef_, intercept_, penalty_
    """

    _: KW_ONLY
    penalty: float | None = None

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        penalty = None if self.penalty is None else positive_number("penalty", self.penalty)
        self._require(tasks, FOLDS if penalty is None else 1)
        rows = tasks.rows[tasks.labelled]
        present, task = np.unique(tasks.task[tasks.labelled], return_inverse=True)
        grams = Moments.of(rows[:, :-1], rows[:, -1], task, len(present)).gram
        target = int(np.searchsorted(present, tasks.target))
        self.penalty_ = float(penalty or _best_penalty(grams, target, tasks.own))
        return learn_features(grams, np.array(self.penalty_), 1e-7)[target]


def _best_penalty(grams: np.ndarray, target: int, own: np.ndarray) -> float:
    """The penalty with the least cross-validated squared error on the target task's rows."""
    held = np.array([own[fold::FOLDS].T @ own[fold::FOLDS] for fold in range(FOLDS)])
    kept = np.repeat(grams[None], FOLDS, axis=0)
    kept[:, target] -= held
    lines = learn_features(kept, _PENALTIES[:, None], 1e-3)[..., target, :]
    lines = np.pad(lines, [(0, 0), (0, 0), (0, 1)], constant_values=-1)
    return _PENALTIES[np.vecdot(lines, np.matvec(held, lines)).sum(axis=1).argmin()]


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
