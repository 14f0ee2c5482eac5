"""Fit each candidate set on some rows, then test and score its residuals on others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, fields
from itertools import product

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.data.samples import read_numbers, standardise
from bayes_transfer.data.validation import one_of, positive_integer
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance.classical.base import COLLINEAR, Predictor, TableRegressor, fit_line
from bayes_transfer.invariance.classical.subsets.least_squares import Fits, LeastSquares
from bayes_transfer.invariance.classical.subsets.residual_tests import TESTS, Residuals
from bayes_transfer.runtime.constructors import with_constructor
from bayes_transfer.runtime.progress import progress

# The most predictors for an exhaustive search: 4 million sets if they share one factorisation, or
# 65,536 if each needs a kernel test or a fit of its own.
MAX_PREDICTORS = 22
MAX_SLOW_PREDICTORS = 16


@dataclass(frozen=True)
class Scores:
    """Per row of ``masks`` (set, predictor): the test's result and the mean squared error."""

    masks: np.ndarray
    statistic: np.ndarray
    pvalue: np.ndarray
    error: np.ndarray

    @classmethod
    def join(cls, batches: Iterable[Scores]) -> Scores:
        parts = list(batches)
        return cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))

    def take(self, index: np.ndarray | slice) -> Scores:
        return Scores(*(getattr(self, field.name)[index] for field in fields(self)))

    def accepted(self, level: float) -> np.ndarray:
        """At level 0 that is every set, even one whose p-value underflows."""
        return (self.pvalue > level) | (level == 0)

    def ranked(self, level: float) -> Scores:
        """Accepted sets by error, then the others from the least to the most firmly rejected."""
        error = np.where(self.accepted(level), self.error, np.inf)
        return self.take(np.lexsort((self.statistic, -self.pvalue, error)))

    def table(self, names: pd.Index, level: float) -> pd.DataFrame:
        labels = names.to_numpy(dtype=object)
        return pd.DataFrame(
            {
                "predictors": [tuple(labels[mask]) for mask in self.masks],
                "pvalue": self.pvalue,
                "error": self.error,
                "accepted": self.accepted(level),
            }
        )


@with_constructor
class ScoredRegressor(TableRegressor):
    """A regressor that tests subsets of its predictors for invariance, and chooses ``subset_``."""

    _: KW_ONLY
    level: float = 0.05
    test: str = "robust"
    screen: int | None = None
    progressbar: bool = True

    @property
    def sets_(self) -> pd.DataFrame:
        """Every set that was tried, best first: predictors, pvalue, error and accepted."""
        check_is_fitted(self)
        return self._scores.table(pd.Index(self.candidates_), self._level)

    def _test_and_screen(self) -> tuple[str, int | None]:
        screen = None if self.screen is None else positive_integer("screen", self.screen)
        return one_of("test", self.test, TESTS), screen

    def _record(self, scores: Scores, level: float, candidates: np.ndarray) -> None:
        """Keep the sets' scores, best first. By default, ``subset_`` is the best."""
        self._scores, self._level = scores.ranked(level), level
        self.candidates_ = self._names()[candidates].tolist()
        self.accepted_ = bool(scores.accepted(level).any())
        self.subset_ = self._names()[candidates[self._scores.masks[0]]].tolist()

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        accepted = self._scores.accepted(self._level)
        text = (
            f"The test accepted {accepted.sum():,} of {len(accepted):,} sets. The fit uses "
            f"{listed(self.subset_) or 'no predictor'}."
        )
        return text, self._scores.take(slice(5)).table(pd.Index(self.candidates_), self._level)


def with_progress[T: (Fits, Scores)](
    batches: Iterable[T], n_predictors: int, shown: bool
) -> Iterator[T]:
    """The batches of a search over all subsets, with a bar if they take more than a moment."""
    with progress(None, "Testing sets", "set", shown, total=2**n_predictors) as bar:
        for batch in batches:
            bar.update(len(batch.masks))
            yield batch


def check_enumerable(n_predictors: int, slow: bool) -> None:
    """Refuse a search over more subsets than would finish."""
    if n_predictors > (limit := MAX_SLOW_PREDICTORS if slow else MAX_PREDICTORS):
        raise ValueError(
            f"{n_predictors} predictors have 2**{n_predictors} subsets; the limit is {limit} "
            f"predictors{' with the HSIC test or a regressor' * slow}. Pass screen=10 to keep ten "
            "of them with the Lasso, or use GreedySearch."
        )


def check_testable(test: str, counts: np.ndarray, names: list[Hashable]) -> None:
    """Refuse environments whose ``counts`` of tested rows the test cannot work with."""
    if test == "gaussian" and counts.min() < 2:
        raise ValueError(
            f"test='gaussian' needs two rows to test in each environment, but "
            f"{names[counts.argmin()]!r} has one. Drop it, or use test='robust'."
        )
    if counts.sum() < len(counts) + 2:
        raise ValueError(
            f"{counts.sum()} rows to test are too few to compare {len(counts)} environments. "
            "Give more rows, or merge environments."
        )


def score(
    test: str,
    residuals: Residuals,
    masks: np.ndarray,
    weights: np.ndarray,
    excess_variance: np.ndarray | float,
    unit: float,
) -> Scores:
    """Each fit's test result and error, for a target that was divided by ``unit``."""
    counts = residuals.counts
    squares = residuals.squares(weights).sum(axis=1) + np.square(residuals.means(weights)) @ counts
    error = squares / counts.sum()
    statistic, pvalue = TESTS[test](residuals, weights, excess_variance)
    # The residuals of an exact fit are only rounding error, so it is accepted without a test.
    exact = error < COLLINEAR
    return Scores(masks, np.where(exact, 0, statistic), np.where(exact, 1, pvalue), error * unit**2)


class LinearScorer:
    """Least squares on the rows that are not ``held`` out."""

    def __init__(
        self, X: np.ndarray, y: np.ndarray, codes: np.ndarray, held: np.ndarray, test: str
    ) -> None:
        columns, _, scale = standardise(np.c_[X, y])
        columns -= columns[~held].mean(axis=0)
        self.test, self.unit = test, scale[-1]
        self.residuals = Residuals(columns[held], codes[held])
        # If the environments differ in their predictors' means, sampling error in the slopes makes
        # their mean residuals differ too. The probes measure that variance, for the tests to allow.
        gaps = self.residuals.centres[:, :-1] - columns[held, :-1].mean(axis=0)
        probes = np.linalg.qr(gaps * np.sqrt(self.residuals.counts[:, None]), mode="r")
        self.least_squares = LeastSquares(columns[~held], probes)

    def all_subsets(self) -> Iterator[Scores]:
        return map(self._score, self.least_squares.all_subsets())

    def around(self, mask: np.ndarray) -> Scores:
        return self._score(self.least_squares.around(mask))

    def _score(self, fits: Fits) -> Scores:
        excess = fits.variances.sum(axis=1)
        return score(self.test, self.residuals, fits.masks, fits.weights, excess, self.unit)


@dataclass(frozen=True)
class ColumnRegressor:
    """A fitted regressor that sees only the ``used`` columns."""

    regressor: BaseEstimator
    used: np.ndarray

    def predict(self, X: np.ndarray) -> np.ndarray:
        return read_numbers("The prediction", self.regressor.predict(X[:, self.used]))[:, 0]


def fit_columns(
    regressor: BaseEstimator | None, X: np.ndarray, y: np.ndarray, used: np.ndarray
) -> Predictor:
    """Fit a copy of ``regressor`` to the ``used`` columns; if either is absent, least squares."""
    if regressor is None or not len(used):
        return fit_line(X, y, used)
    return ColumnRegressor(clone(regressor).fit(X[:, used], y), used)


class RegressorScorer:
    """Any scikit-learn regressor in place of least squares: one fit per set."""

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        codes: np.ndarray,
        held: np.ndarray,
        test: str,
        regressor: BaseEstimator,
    ) -> None:
        self.fitting, self.held_out = (X[~held], y[~held]), (X[held], y[held], codes[held])
        self.test, self.regressor, self.unit = test, regressor, standardise(y[:, None])[2][0]
        self.varies = np.ptp(X[~held], axis=0) > 0
        self._known: dict[bytes, Scores] = {}

    def all_subsets(self) -> Iterator[Scores]:
        choices = ((False, True) if varies else (False,) for varies in self.varies)
        return (self._score(np.array(mask)) for mask in product(*choices))

    def around(self, mask: np.ndarray) -> Scores:
        flips = np.eye(len(mask), dtype=bool)[self.varies]
        return Scores.join(map(self._score, [mask, *(mask ^ flips)]))

    def _score(self, mask: np.ndarray) -> Scores:
        if (key := mask.tobytes()) not in self._known:
            X, y, codes = self.held_out
            fitted = fit_columns(self.regressor, *self.fitting, np.flatnonzero(mask))
            residuals = Residuals((y - fitted.predict(X))[:, None] / self.unit, codes)
            self._known[key] = score(
                self.test, residuals, mask[None], np.ones((1, 1)), 0, self.unit
            )
        return self._known[key]
