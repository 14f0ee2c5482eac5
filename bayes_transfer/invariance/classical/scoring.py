"""Screen the predictors, fit each set on some rows, then test and score its residuals on others.

Each of the `TESTS` asks if residuals have one distribution in every environment, for many fits at
once. It takes `Residuals`, the fits' weights and ``excess``: how much the fits' own sampling error
adds to the expected sum of squares between environments, in units of the noise variance. It returns
a statistic, which grows with the evidence against a fit, and a p-value.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path

from bayes_transfer.data.validation import read_numbers, standardise
from bayes_transfer.diagnostics.hypothesis_tests import against_labels, centred_features
from bayes_transfer.invariance.classical.base import COLLINEAR, Predictor, fit_line
from bayes_transfer.invariance.classical.least_squares import Fits, LeastSquares
from bayes_transfer.runtime.progress import progress

# The most predictors for an exhaustive search: 4 million sets if they share one factorisation, or
# 65,536 if each needs a kernel test or a fit of its own.
MAX_PREDICTORS = 22
MAX_SLOW_PREDICTORS = 16
type Outcomes = tuple[np.ndarray, np.ndarray]
type Test = Callable[[Residuals, np.ndarray, np.ndarray | float], Outcomes]

# Residuals are computed in blocks of sets by rows that fit in the processor's cache.
_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**16


class Scores(NamedTuple):
    """Per row of ``masks`` (set, predictor): the test's result and the mean squared error."""

    masks: np.ndarray
    statistic: np.ndarray
    pvalue: np.ndarray
    error: np.ndarray

    @classmethod
    def join(cls, batches: Iterable[Scores]) -> Scores:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def take(self, index: np.ndarray | slice) -> Scores:
        return Scores(*(values[index] for values in self))

    def accepted(self, level: float) -> np.ndarray:
        """At level 0 that is every set, even one whose p-value underflows."""
        return (self.pvalue > level) | (level == 0)

    def ranked(self, level: float) -> Scores:
        """Accepted sets by error, then the others from the least to the most firmly rejected."""
        error = np.where(self.accepted(level), self.error, np.inf)
        return self.take(np.lexsort((self.statistic, -self.pvalue, error)))


class Residuals:
    """The residuals ``columns @ w`` for each row ``w`` of a ``weights`` matrix (set, column).

    Every summary is (set, environment). Means and squares come from each environment's QR factor
    and cost nothing per row; absolute values need a pass over the rows.
    """

    def __init__(self, columns: np.ndarray, codes: np.ndarray) -> None:
        self.columns, self.codes, self.counts = columns, codes, np.bincount(codes)
        parts = np.split(columns[np.argsort(codes, kind="stable")], self.counts.cumsum()[:-1])
        self.centres = np.array([part.mean(axis=0) for part in parts])
        self._factors = [np.linalg.qr(part - part.mean(axis=0)) for part in parts]

    def means(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.centres.T

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """Sums of squares about each environment's own mean."""
        rotated = (weights @ root.T for _, root in self._factors)
        return np.column_stack([np.einsum("ij,ij->i", part, part) for part in rotated])

    def distances(self, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Means of ``abs(residual - its environment's mean + offset)``.

        They are computed in an orthonormal basis, which avoids cancellation, so float32 keeps about
        six digits however well the fit explains the target.
        """
        totals = np.zeros(offsets.shape)
        for k, (_, root) in enumerate(self._factors):
            rotated = np.column_stack([weights @ root.T, offsets[:, k]]).astype(np.float32)
            for block in self._blocks[k]:
                ones, step = np.ones(block.shape[1], np.float32), _BLOCK_VALUES // block.shape[1]
                for start in range(0, len(rotated), step):
                    values = rotated[start : start + step] @ block
                    totals[start : start + step, k] += np.abs(values, out=values) @ ones
        return totals / self.counts

    @cached_property
    def _blocks(self) -> list[list[np.ndarray]]:
        return [
            [
                np.ascontiguousarray(np.c_[rows, np.ones(len(rows))].T, np.float32)
                for rows in np.array_split(basis, -(-len(basis) // _BLOCK_ROWS))
            ]
            for basis, _ in self._factors
        ]


def score(
    test: str, residuals: Residuals, fits: Fits, excess: np.ndarray | float, unit: float
) -> Scores:
    """Each fit's test result and error, for a target that was divided by ``unit``."""
    counts, masks, weights = residuals.counts, fits.masks, fits.weights
    squares = residuals.squares(weights).sum(axis=1) + np.square(residuals.means(weights)) @ counts
    error = squares / counts.sum()
    statistic, pvalue = TESTS[test](residuals, weights, excess)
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

    def all_subsets(self, progressbar: bool = False) -> Scores:
        return Scores.join(map(self._score, self.least_squares.all_subsets(progressbar)))

    def around(self, mask: np.ndarray) -> Scores:
        return self._score(self.least_squares.around(mask))

    def _score(self, fits: Fits) -> Scores:
        return score(self.test, self.residuals, fits, fits.variances.sum(axis=1), self.unit)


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

    def all_subsets(self, progressbar: bool = False) -> Scores:
        choices = ((False, True) if varies else (False,) for varies in self.varies)
        masks = progress(np.array([*product(*choices)]), "Testing sets", "set", progressbar)
        return Scores.join(map(self._score, masks))

    def around(self, mask: np.ndarray) -> Scores:
        flips = np.eye(len(mask), dtype=bool)[self.varies]
        return Scores.join(map(self._score, [mask, *(mask ^ flips)]))

    def _score(self, mask: np.ndarray) -> Scores:
        if (key := mask.tobytes()) not in self._known:
            X, y, codes = self.held_out
            fitted = fit_columns(self.regressor, *self.fitting, np.flatnonzero(mask))
            residuals = Residuals((y - fitted.predict(X))[:, None] / self.unit, codes)
            fit = Fits(mask[None], weights=np.ones((1, 1)), variances=np.zeros((1, 0)))
            self._known[key] = score(self.test, residuals, fit, 0, self.unit)
        return self._known[key]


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


def lasso_screen(X: np.ndarray, y: np.ndarray, keep: int | None) -> np.ndarray:
    """The first ``keep`` predictors to enter the Lasso path (3.2.6.2), as sorted positions.

    With ``keep=None``, or no more predictors than that, all of them.
    """
    if keep is None or X.shape[1] <= keep:
        return np.arange(X.shape[1])
    scaled, target = standardise(X)[0], standardise(y[:, None])[0][:, 0]
    # Of columns that are equal up to sign, keep the first. Projections on a few arbitrary
    # directions serve as a hash of each.
    directions = np.random.default_rng(0).normal(size=(4, len(scaled))) / len(scaled) ** 0.5
    hashes = np.abs(directions @ scaled).round(5)
    distinct = np.sort(np.unique(hashes, axis=1, return_index=True)[1])
    if len(distinct) < X.shape[1]:
        scaled = scaled[:, distinct]
    with warnings.catch_warnings():
        # The path warns when it drops a column that is a combination of others.
        warnings.simplefilter("ignore", ConvergenceWarning)
        # Some steps take a predictor out again, so there are more steps than predictors.
        path = lars_path(scaled, target, max_iter=2 * keep + 2, method="lasso", copy_X=False)[2]
    active = path != 0
    entered = np.flatnonzero(active.any(axis=1))
    order = np.argsort(active[entered].argmax(axis=1), kind="stable")
    return np.sort(distinct[entered[order[:keep]]])


def f_ratio(means: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """One-way F ratios from group ``means`` (variable, group) and each one's sum of squares."""
    n, groups = counts.sum(), len(counts)
    between = np.square(means - (means @ counts / n)[:, None]) @ counts
    # The floor keeps a variable that is constant but for rounding at a ratio near zero.
    within = np.maximum(squares - np.square(means) @ counts, 1e-6 * squares)
    return between * (n - groups) / np.maximum(within * (groups - 1), 1e-200)


def f_pvalue(ratio: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The upper tail probability of `f_ratio` in groups of these sizes."""
    return special.fdtrc(len(counts) - 1, counts.sum() - len(counts), ratio)


def robust(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Analyses of variance of the residuals and of their sizes, with Bonferroni's correction.

    Sizes are distances to the pooled mean. Under invariance they have one distribution in all
    environments whatever the noise, which Levene's distances to each environment's mean do not.
    """
    counts, means = residuals.counts, residuals.means(weights)
    means -= (means @ counts / counts.sum())[:, None]
    squares = residuals.squares(weights).sum(axis=1) + np.square(means) @ counts
    location = f_ratio(means, squares, counts) / (1 + excess / (len(counts) - 1))
    ratio = np.maximum(location, f_ratio(residuals.distances(weights, means), squares, counts))
    return ratio, np.minimum(2 * f_pvalue(ratio, counts), 1)


def levene(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Levene's test of equal variances."""
    squares = residuals.squares(weights)
    distances = residuals.distances(weights, np.zeros_like(squares))
    ratio = f_ratio(distances, squares.sum(axis=1), residuals.counts)
    return ratio, f_pvalue(ratio, residuals.counts)


def hsic(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """The D-sample test of section 3.1.2.3."""
    features = (centred_features(residuals.columns @ w[:, None]) for w in weights)
    found = np.array([against_labels(each, residuals.codes) for each in features])
    return found[:, 0], found[:, 1]


def gaussian(residuals: Residuals, weights: np.ndarray, excess: np.ndarray | float) -> Outcomes:
    """Welch's t test and the F test of each environment against the rest, as in ICP's method II.

    The Bonferroni factor is 2 (D - 1), as in causalicp.
    """
    n, means, squares = residuals.counts, residuals.means(weights), residuals.squares(weights)
    m = n.sum() - n
    means -= (means @ n / n.sum())[:, None]
    gaps = means * n.sum() / m
    total = squares.sum(axis=1) + np.square(means) @ n
    own = np.maximum(squares / (n - 1), 1e-100)
    rest = np.maximum((total[:, None] - squares - gaps**2 * n * m / n.sum()) / (m - 1), 1e-100)

    variance = own / n + rest / m
    degrees = variance**2 / ((own / n) ** 2 / (n - 1) + (rest / m) ** 2 / (m - 1))
    t = np.abs(gaps) / np.sqrt(variance)
    larger = own > rest
    ratio = np.where(larger, own / rest, rest / own)
    tail = special.fdtrc(np.where(larger, n, m) - 1, np.where(larger, m, n) - 1, ratio)
    smallest = 2 * np.minimum(special.stdtr(degrees, -t), np.minimum(tail, 1 - tail)).min(axis=1)
    z = np.maximum(t, np.log(ratio) / np.sqrt(2 / (n - 1) + 2 / (m - 1)))
    return z.max(axis=1), np.minimum(smallest * 2 * (len(n) - 1), 1)


TESTS: dict[str, Test] = {"robust": robust, "levene": levene, "hsic": hsic, "gaussian": gaussian}
