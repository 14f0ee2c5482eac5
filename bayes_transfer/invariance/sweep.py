"""Regressions on subsets of predictors, from cross-product matrices of ``[1, X, y]``.

Each function takes a stack of positive definite matrices and returns, for each of them and each
subset, the log determinant of the block of the intercept and the subset, and the Schur complement
of that block in ``y``: the residual sum of squares.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

type Score = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# The most numbers that a step of the walk holds: few enough to stay in a processor's cache.
_BLOCK = 2**18


def score_all_subsets(matrices: np.ndarray, owner: np.ndarray, score: Score) -> np.ndarray:
    """``score(log_determinants, residuals, columns)`` for every subset of the predictors.

    ``owner`` gives the predictor of each column of ``X``. Predictor ``j`` is in subset ``i`` if bit
    ``j`` of ``i`` is set. The first two arguments of ``score`` are matrix x subset.

    The walk decides on one predictor at a time. Leaving it out drops its rows and columns, and
    taking it in sweeps them out, so the matrices shrink as the subsets multiply and a subset costs
    a few operations, however large it is.
    """
    widths = np.bincount(owner)
    order = np.argsort(-widths, kind="stable")  # Wide factors go while the subsets are few.
    columns = np.concatenate([[0], *(1 + np.flatnonzero(owner == j) for j in order), [-1]])
    scores = np.empty(2 ** len(widths))

    def walk(
        state: np.ndarray, log_det: np.ndarray, size: np.ndarray, subset: np.ndarray, depth: int
    ) -> None:
        if depth == len(order):
            scores[subset] = score(log_det, state[0, 0], size)
            return
        width = widths[order[depth]]
        swept, gain = _sweep(state, width)
        without = (state[width:, width:], log_det, size, subset)
        within = (swept, log_det + gain, size + width, subset + 2 ** order[depth])
        if 2 * swept.size > _BLOCK:
            walk(*without, depth + 1)
            walk(*within, depth + 1)
        else:
            state, log_det, size, subset = (
                np.concatenate(pair, axis=-1) for pair in zip(without, within, strict=True)
            )
            walk(state, log_det, size, subset, depth + 1)

    stack = matrices[:, columns][:, :, columns].transpose(1, 2, 0)[..., None]
    walk(*_sweep(stack, 1), np.zeros(1, int), np.zeros(1, int), 0)
    return scores


def score_subset(matrices: np.ndarray, columns: np.ndarray, score: Score) -> float:
    """The same score for one subset, given as a mask over the columns of ``X``."""
    kept = np.flatnonzero(np.r_[True, columns, True])
    roots = np.linalg.cholesky(matrices[:, kept[:, None], kept]).diagonal(axis1=1, axis2=2)
    log_det = 2 * np.log(roots[:, :-1]).sum(axis=1, keepdims=True)
    return float(score(log_det, roots[:, -1:] ** 2, np.array([len(kept) - 2]))[0])


def _sweep(state: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The Schur complement of the first ``width`` rows, and their block's log determinant."""
    log_det = np.zeros(state.shape[2:])
    for _ in range(width):
        log_det += np.log(state[0, 0])
        state = state[1:, 1:] - state[1:, :1] * (state[:1, 1:] / state[0, 0])
    return state, log_det
