"""The missing-data estimator of section 3.3.1."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bayes_transfer.multitask.classical.base import SetRegressor, Tasks, regression

_MAX_CYCLES = 5000
_TOLERANCE = 1e-7


class Block(NamedTuple):
    """The cross-products of some rows of ``[1, X, y]``, in the ``columns`` observed in them."""

    columns: np.ndarray
    gram: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, observed: np.ndarray) -> Block:
        return cls(np.flatnonzero(observed), rows[:, observed].T @ rows[:, observed])


class EMRegressor(SetRegressor):
    """The regression in one Gaussian for ``[X, y]``, fitted by EM with some of the data hidden.

    The other tasks' predictors outside the invariant set are treated as missing, so those tasks
    lend only the law of the target and the set. The target task's unlabelled rows are used too.
    Unlike the thesis's, the Gaussian has a mean.

    Parameters
    ----------
    target_task
        The task to predict in. It needs two more labelled rows than there are predictors.
    invariant
        The predictors of the set. By default it is chosen among those that a test of invariance
        accepts, by five-fold cross-validation on the target task (section 3.3.2.1).
    random_state
        Seeds that choice.

    Attributes
    ----------
    coef_, intercept_, subset_
    log_likelihoods_ : ndarray
        Equation (3.20) for the standardised columns, at the start and after each cycle.
    """

    def _coefficients(self, tasks: Tasks) -> np.ndarray:
        shared, rows, own = self._shared_columns(tasks), tasks.rows, tasks.own
        target, everything = tasks.task == tasks.target, np.ones_like(shared)
        blocks = [
            Block.of(rows[~target & tasks.labelled], np.r_[shared, True]),
            Block.of(own, np.r_[everything, True]),
            Block.of(rows[target & ~tasks.labelled], np.r_[everything, False]),
        ]
        moments, self.log_likelihoods_ = maximise(blocks, own.T @ own / len(own))
        return regression(moments)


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
        warnings.warn(
            f"EM had not converged after {_MAX_CYCLES:,} cycles. Leave out nearly collinear "
            "predictors, or use MultiTaskRegressor.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return moments, np.array(history)
