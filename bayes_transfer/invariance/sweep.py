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


def score_all_subsets(matrices: np.ndarray, parents: np.ndarray, score: Score) -> np.ndarray:
    """``score(log_determinants, residuals, columns)`` for every subset of the predictors.

    ``parents`` gives the two predictors that each column of ``X`` needs, as in `columns_of`.
    Predictor ``j`` is in subset ``i`` if bit ``j`` of ``i`` is set. The first two arguments of
    ``score`` are matrix x subset.

    The walk decides on one predictor at a time. Leaving it out drops its rows and columns, and
    taking it in sweeps them out, so the matrices shrink as the subsets multiply and a subset costs
    a few operations, however large it is. An interaction goes with the later of its predictors.
    """
    widths = np.bincount(parents[(parents[:, 0] == parents[:, 1]) & (parents[:, 0] >= 0), 0])
    order = np.argsort(-widths, kind="stable")  # Wide factors go while the subsets are few.
    depths = np.sort(np.r_[np.argsort(order), -1][parents], axis=1)
    columns = np.r_[0, 1 + np.argsort(depths[:, 1], kind="stable"), -1]
    needs = [order[depths[depths[:, 1] == depth, 0]] for depth in range(len(order))]
    scores = np.empty(2 ** len(widths))

    def walk(
        state: np.ndarray, log_det: np.ndarray, size: np.ndarray, subset: np.ndarray, depth: int
    ) -> None:
        if depth == len(order):
            scores[subset] = score(log_det, state[0, 0], size)
            return
        width, larger = len(needs[depth]), subset + 2 ** order[depth]
        live = larger >> needs[depth][:, None] & 1
        swept, gain = _sweep(state, live)
        without = (state[width:, width:], log_det, size, subset)
        within = (swept, log_det + gain, size + live.sum(axis=0), larger)
        if 2 * swept.size > _BLOCK:
            walk(*without, depth + 1)
            walk(*within, depth + 1)
        else:
            state, log_det, size, subset = (
                np.concatenate(pair, axis=-1) for pair in zip(without, within, strict=True)
            )
            walk(state, log_det, size, subset, depth + 1)

    stack = matrices[:, columns][:, :, columns].transpose(1, 2, 0)[..., None]
    always = np.count_nonzero(depths[:, 1] < 0)
    walk(*_sweep(stack, np.ones((1 + always, 1))), np.full(1, always), np.zeros(1, int), 0)
    return scores


def columns_of(chosen: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """A mask of the columns whose two predictors are both chosen. A parent of -1 always is."""
    return np.append(chosen, True)[parents].all(axis=1)


def score_subset(matrices: np.ndarray, columns: np.ndarray, score: Score) -> float:
    """The same score for one subset, given as a mask over the columns of ``X``."""
    kept = np.flatnonzero(np.r_[True, columns, True])
    roots = np.linalg.cholesky(matrices[:, kept[:, None], kept]).diagonal(axis1=1, axis2=2)
    log_det = 2 * np.log(roots[:, :-1]).sum(axis=1, keepdims=True)
    return float(score(log_det, roots[:, -1:] ** 2, np.array([len(kept) - 2]))[0])


def _sweep(state: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Schur complement of the first rows, and their block's log determinant.

    ``live`` is row x subset, and a row is dropped in the subsets where it is zero.
    """
    log_det = np.zeros(state.shape[2:])
    for used in live:
        log_det += used * np.log(state[0, 0])
        state = state[1:, 1:] - state[1:, :1] * (state[:1, 1:] * (used / state[0, 0]))
    return state, log_det
