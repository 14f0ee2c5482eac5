"""Choose the invariant set by cross-validation in one known environment (thesis, 3.3.2.1)."""

from __future__ import annotations

import numpy as np

from bayes_transfer.data.samples import standardise
from bayes_transfer.invariance.classical.base import COLLINEAR, Line
from bayes_transfer.invariance.classical.subsets.least_squares import MAX_SETS

FOLDS = 5


class TargetRule:
    """Regressions for the ``target`` rows that borrow only (X_S, y) from the other rows.

    Equation (3.20) treats the other predictors of the other rows as missing. That pattern is
    monotone, so the maximum that the thesis reaches by EM has a closed form: the law of (X_S, y)
    from all rows, times the regression of the other predictors on (X_S, y) in the target rows.
    """

    def __init__(self, X: np.ndarray, y: np.ndarray, target: np.ndarray) -> None:
        self.columns, self.centre, self.scale = standardise(np.c_[X, y])
        self.target = target

    def fit(self, mask: np.ndarray) -> Line:
        """The line for the target environment if ``mask`` is the invariant set."""
        line = _conditional_mean(_moments(self.columns), _moments(self.columns[self.target]), mask)
        slopes = line.slopes * self.scale[-1] / self.scale[:-1]
        intercept = self.centre[-1] + self.scale[-1] * line.intercept - slopes @ self.centre[:-1]
        return Line(slopes, float(intercept))

    def errors(self, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each set's squared error on the target rows, by five-fold cross-validation."""
        if len(masks) > MAX_SETS:
            raise ValueError(
                f"{len(masks):,} sets were accepted, and at most {MAX_SETS:,} are cross-validated "
                "for target_environment. Pass screen=16 or less."
            )
        totals = np.zeros(len(masks))
        for fold in np.array_split(rng.permutation(np.flatnonzero(self.target)), FOLDS):
            kept, held = np.isin(np.arange(len(self.target)), fold, invert=True), self.columns[fold]
            pooled, own = _moments(self.columns[kept]), _moments(self.columns[kept & self.target])
            for i, mask in enumerate(masks):
                predicted = _conditional_mean(pooled, own, mask).predict(held[:, :-1])
                totals[i] += np.square(held[:, -1] - predicted).sum()
        return totals / self.target.sum() * self.scale[-1] ** 2


type _Moments = tuple[np.ndarray, np.ndarray]


def _moments(columns: np.ndarray) -> _Moments:
    return columns.mean(axis=0), np.cov(columns, rowvar=False, ddof=0)


def _conditional_mean(pooled: _Moments, own: _Moments, mask: np.ndarray) -> Line:
    """The regression of y on X that the moments of all rows and of the target rows imply."""
    shared = np.append(mask, True)
    block = np.ix_(shared, shared)
    # Every column regressed on (X_S, y) in the target rows; those regress on themselves.
    loadings = _solve(own[1][block], own[1][shared]).T
    loadings[shared] = np.eye(shared.sum())
    mean = own[0] + loadings @ (pooled[0] - own[0])[shared]
    covariance = own[1] + loadings @ (pooled[1] - own[1])[block] @ loadings.T
    slopes = _solve(covariance[:-1, :-1], covariance[:-1, -1])
    return Line(slopes, mean[-1] - slopes @ mean[:-1])


def _solve(covariance: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(covariance, right, rcond=COLLINEAR)[0]
