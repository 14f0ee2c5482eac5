"""Invariant causal prediction (Peters, Bühlmann and Meinshausen, 2016; thesis, 2.3)."""

from __future__ import annotations

import warnings
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.utils import Tags

from bayes_transfer.data.samples import standardise
from bayes_transfer.data.validation import probability
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning, fit_line
from bayes_transfer.invariance.classical.subsets.least_squares import LeastSquares
from bayes_transfer.invariance.classical.subsets.residual_tests import Residuals
from bayes_transfer.invariance.classical.subsets.scoring import (
    ScoredRegressor,
    Scores,
    check_enumerable,
    check_testable,
    score,
    with_progress,
)
from bayes_transfer.invariance.classical.subsets.screening import lasso_screen
from bayes_transfer.runtime.types import ColumnLike, TableLike


class InvariantCausalPrediction(ScoredRegressor):
    """The predictors that are in every invariant set, with intervals for their coefficients.

    Each subset is fitted by least squares on all rows, and accepted if its residuals pass a test
    of having one distribution in all environments. If the target is linear in its direct causes,
    all of them are among the candidates, and the environment acts on the target through them only,
    then with probability at least ``1 - level`` everything in ``subset_`` is a direct cause.

    Parameters
    ----------
    level, test, screen
        As in `SubsetSearch`. With ``test="gaussian"`` the accepted sets are those of causalicp.

    Attributes
    ----------
    subset_
        The intersection of the accepted sets, which `predict` regresses on. It is often empty.
    accepted_
        Whether any set was accepted. If not, the assumptions fail and nothing is claimed.
    intervals_
        Per predictor: ``lower`` and ``upper`` span the ``1 - level / 2`` intervals of all accepted
        sets, where a set without the predictor gives 0. ``pvalue`` is the largest of any set
        without it. A predictor that screening dropped has no interval.
    sets_, candidates_, coef_, intercept_
        As in `SubsetSearch`; the error is that on the training rows.
    """

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """Test every subset. ``environment`` has one label per row."""
        level, (test, screen) = probability("level", self.level), self._test_and_screen()
        X, y, codes, names = self._read_grouped(X, y, environment)
        check_enumerable(min(X.shape[1], screen or X.shape[1]), slow=test == "hsic")
        check_testable(test, np.bincount(codes), names)

        candidates = lasso_screen(X, y, screen)
        scores, bounds = _test_subsets(X[:, candidates], y, codes, test, level, self.progressbar)
        self._record(scores, level, candidates)
        common = candidates[scores.masks[scores.accepted(level)].all(axis=0) & self.accepted_]
        self.subset_ = self._names()[common].tolist()

        table = np.tile([np.nan, np.nan, 1], (X.shape[1], 1))
        if self.accepted_:
            pvalues = [scores.pvalue[~inside].max() for inside in scores.masks.T]
            table[candidates] = np.c_[bounds.T, pvalues]
        self.intervals_ = pd.DataFrame(table, self._names(), ["lower", "upper", "pvalue"])
        if not self.accepted_:
            warnings.warn(
                "Every set of predictors differs between environments, so no predictor is called "
                "causal and predict gives the mean. A cause may be missing, an effect nonlinear, "
                "or the environment may act on the target directly.",
                NoInvariantSetWarning,
                stacklevel=2,
            )
        return self._keep(fit_line(X, y, common))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Where the environments are alike nothing is identified, and the prediction is the mean.
        tags.regressor_tags.poor_score = True
        return tags

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        return super()._overview()[0], self.intervals_ if self.accepted_ else None


def _test_subsets(
    X: np.ndarray, y: np.ndarray, codes: np.ndarray, test: str, level: float, progressbar: bool
) -> tuple[Scores, np.ndarray]:
    """All sets' scores, and the lower and upper ends (2, predictor) of the accepted intervals."""
    (n, p), (columns, _, scale) = X.shape, standardise(np.c_[X, y])
    residuals, batches = Residuals(columns, codes), []
    lower, upper = np.full(p, np.inf), np.full(p, -np.inf)
    subsets = LeastSquares(columns, probes=np.eye(p)).all_subsets()
    for fits in with_progress(subsets, p, progressbar):
        scores = score(test, residuals, fits.masks, fits.weights, 0, scale[-1])
        batches.append(scores)
        keep = scores.accepted(level)
        masks, slopes = fits.masks[keep], -fits.weights[keep, :p] * scale[-1]
        degrees = n - 1 - masks.sum(axis=1)
        noise = scores.error[keep] * n / np.maximum(degrees, 1)
        # Two-sided intervals at level / 2, as in the paper. A set with no residual has no bound.
        reach = stats.norm.isf(level / 4) * np.sqrt(noise[:, None] * fits.variances[keep])
        reach[masks & (degrees[:, None] < 1)] = np.inf
        lower = np.minimum(lower, (slopes - reach).min(axis=0, initial=np.inf))
        upper = np.maximum(upper, (slopes + reach).max(axis=0, initial=-np.inf))
    return Scores.join(batches), np.array([lower, upper]) / scale[:p] + 0.0
