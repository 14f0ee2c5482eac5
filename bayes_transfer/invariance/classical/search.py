"""Algorithms 1 and 2 of the thesis: search for an invariant set, then regress on it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.data.validation import positive_integer, probability, random_generator
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning
from bayes_transfer.invariance.classical.subsets.least_squares import Moments
from bayes_transfer.invariance.classical.subsets.scoring import (
    LinearScorer,
    RegressorScorer,
    ScoredRegressor,
    Scores,
    check_enumerable,
    check_testable,
    fit_columns,
    with_progress,
)
from bayes_transfer.invariance.classical.subsets.screening import lasso_screen
from bayes_transfer.invariance.classical.subsets.target_rule import FOLDS, TargetRule
from bayes_transfer.runtime.constructors import with_constructor
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

if TYPE_CHECKING:
    import xarray as xr

type Scorer = LinearScorer | RegressorScorer

MAX_GREEDY_PREDICTORS = 500
_STEPS_PER_PREDICTOR = 3
_MAX_STEPS = 300


@with_constructor
class _Search(ScoredRegressor):
    """The steps that both algorithms share. A subclass decides which sets are tried."""

    _: KW_ONLY
    regressor: BaseEstimator | None = None
    target_environment: Hashable = None
    validation_size: float = 0.6
    random_state: Seed = None

    def fit(self, X: TableLike, y: ColumnLike, environment: ColumnLike = None) -> Self:
        """Choose a set, then fit it on all rows. ``environment`` has one label per row."""
        level = 0.0 if self.level == 0 else probability("level", self.level)
        (test, screen), rng = self._test_and_screen(), random_generator(self.random_state)
        X, y, codes, names = self._read_grouped(X, y, environment)
        self._check_size(min(X.shape[1], screen or X.shape[1]))
        target = self._target_rows(codes, names)
        held = _hold_out(codes, probability("validation_size", self.validation_size), rng)
        check_testable(test, np.bincount(codes[held]), names)
        regressor = None if self.regressor is None else _seeded(self.regressor, rng)

        candidates = lasso_screen(X, y, screen)
        problem = (X[:, candidates], y, codes, held, test)
        scorer = (
            LinearScorer(*problem) if regressor is None else RegressorScorer(*problem, regressor)
        )
        scores = self._search(scorer, len(candidates), level)
        if target is not None:
            rule, accepted = TargetRule(X[:, candidates], y, target), scores.accepted(level)
            error = np.full(len(accepted), np.nan)
            error[accepted] = rule.errors(scores.masks[accepted], rng)
            scores = replace(scores, error=error)

        self._record(scores, level, candidates)
        mask, self.pvalue_ = self._scores.masks[0], float(self._scores.pvalue[0])
        linear = regressor is None and target is None
        self._moments = Moments.of(problem[0], y) if linear else None
        if target is None:
            self._keep(fit_columns(regressor, X, y, candidates[mask]))
        else:
            line, slopes = rule.fit(mask), np.zeros(X.shape[1])
            slopes[candidates] = line.slopes
            self._keep(replace(line, slopes=slopes))
        if not self.accepted_:
            warnings.warn(
                "Every set of predictors that was tried differs between environments, so the one "
                "with the largest p-value is used. It may predict poorly: see subset_ and sets_, "
                "and consider InvariantRegressor, which allows for approximate invariance.",
                NoInvariantSetWarning,
                stacklevel=2,
            )
        return self

    def predict_interval(self, X: TableLike, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, spanning all the accepted sets.

        ``mean`` is `predict`. The ends enclose the least-squares prediction interval of every
        accepted set (thesis, 3.2.6.3). If an invariant set with Gaussian noise was tried, it is
        among them with probability ``1 - level``, so coverage in a new environment is at least
        about ``prob - level``.
        """
        import xarray as xr

        check_is_fitted(self)
        prob = probability("prob", prob)
        if self._moments is None:
            raise ValueError(
                "The intervals are those of least squares in a new environment. Fit again without "
                "regressor and target_environment."
            )
        if not self.accepted_:
            raise ValueError(
                "No set was accepted, so there is no interval to give. Use InvariantRegressor, "
                "which allows for approximate invariance."
            )
        values, masks = self._read_new(X), self._scores.masks[self._scores.accepted(self._level)]
        candidates = values[:, self._names().get_indexer(self.candidates_)]
        parts = self._fitted.predict(values), *self._moments.union(masks, candidates, prob)
        samples = X.index.to_numpy() if isinstance(X, pd.DataFrame) else np.arange(len(values))
        named = zip(("mean", "lower", "upper"), parts, strict=True)
        return xr.Dataset({k: ("sample", v) for k, v in named}, {"sample": samples}, {"prob": prob})

    def _target_rows(self, codes: np.ndarray, names: list[Hashable]) -> np.ndarray | None:
        """A mask of the rows of ``target_environment``, if there is one."""
        if self.target_environment is None:
            return None
        if self.regressor is not None:
            raise ValueError("target_environment fits a linear model. Leave out regressor.")
        if self.target_environment not in names:
            raise ValueError(
                f"target_environment is {self.target_environment!r}, but the environments are "
                f"{names[:30]}. Name one of them."
            )
        rows = codes == names.index(self.target_environment)
        if rows.sum() < FOLDS:
            raise ValueError(
                f"{self.target_environment!r} has {rows.sum()} rows, too few for {FOLDS}-fold "
                "cross-validation. Leave out target_environment."
            )
        return rows

    def _check_size(self, n_predictors: int) -> None:
        raise NotImplementedError

    def _search(self, scorer: Scorer, n_predictors: int, level: float) -> Scores:
        raise NotImplementedError


class SubsetSearch(_Search):
    """Regression on the best invariant set among all subsets (Algorithm 1 of the thesis).

    Each set is fitted on part of every environment, and accepted if its residuals on the other
    rows pass a test of having one distribution in all environments. The accepted set with the
    lowest error is fitted again on all rows. If none is accepted, the one with the largest p-value
    is, with a `NoInvariantSetWarning`. The set need not be causal.

    Parameters
    ----------
    level
        A set is accepted if its p-value is above this. At 0, all are.
    test
        ``"robust"`` compares means and spreads, and allows heavy tails and skew. ``"levene"``
        compares spreads only, ``"hsic"`` whole distributions, and ``"gaussian"`` is ICP's t and
        F tests.
    screen
        Search only this many predictors: the first to enter the Lasso path.
    regressor
        A scikit-learn regressor to use in place of least squares: the nonlinear variant.
    target_environment
        None to predict in a new environment: the error is that on the validation rows. Or the
        training environment to predict in: the error is cross-validated on its rows, and the fit
        also uses the predictors outside the set, as that environment relates them (section 3.3).
    validation_size
        The share of each environment that is tested and scored, not fitted.
    random_state
        Seeds the split, and the regressor unless it has a seed of its own.

    Attributes
    ----------
    subset_, pvalue_, accepted_
        The chosen predictors, their p-value, and whether the test accepted them.
    sets_, candidates_
        Every set that was tried, and the predictors that screening kept.
    coef_, intercept_
        The fit, if it is linear.

    Examples
    --------
    >>> search = SubsetSearch(random_state=0).fit(X, y, environment=site)
    >>> search.subset_, search.predict(X_new)
    """

    def _check_size(self, n_predictors: int) -> None:
        check_enumerable(n_predictors, slow=self.test == "hsic" or self.regressor is not None)

    def _search(self, scorer: Scorer, n_predictors: int, level: float) -> Scores:
        return Scores.join(with_progress(scorer.all_subsets(), n_predictors, self.progressbar))


@with_constructor
class GreedySearch(_Search):
    """`SubsetSearch` for up to 500 predictors, by single steps (Algorithm 2 of the thesis).

    From the empty set, it adds or drops the predictor that gives the accepted set of lowest error,
    or else the least rejected set. Where the thesis's walk would return to a set and go round in
    circles, this one takes the next best step. It may miss the best set.

    It makes ``steps`` steps: by default three per predictor, up to 300. The other parameters and
    the attributes are those of `SubsetSearch`.
    """

    _: KW_ONLY
    steps: int | None = None

    def _check_size(self, n_predictors: int) -> None:
        if self.steps is not None:
            positive_integer("steps", self.steps)
        if n_predictors > MAX_GREEDY_PREDICTORS:
            raise ValueError(
                f"GreedySearch takes up to {MAX_GREEDY_PREDICTORS} predictors; got {n_predictors}. "
                "Pass screen=30 to keep thirty of them with the Lasso."
            )

    def _search(self, scorer: Scorer, n_predictors: int, level: float) -> Scores:
        current, visited, tried = np.zeros(n_predictors, bool), set(), []
        steps = self.steps or min(_STEPS_PER_PREDICTOR * n_predictors + 1, _MAX_STEPS)
        for _ in progress(range(steps), "Searching sets", "step", self.progressbar):
            visited.add(current.tobytes())
            tried.append(scorer.around(current).ranked(level))
            fresh = next((mask for mask in tried[-1].masks if mask.tobytes() not in visited), None)
            if fresh is None:
                break
            current = fresh
        scores = Scores.join(tried)
        return scores.take(~pd.Index([mask.tobytes() for mask in scores.masks]).duplicated())


def _hold_out(codes: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """A random ``share`` of each environment, leaving a row on both sides where there are two."""
    counts = np.bincount(codes)
    wanted = np.maximum(np.minimum(np.round(share * counts), counts - 1), 1)
    order = np.lexsort((rng.random(len(codes)), codes))
    place = np.argsort(order) - (counts.cumsum() - counts)[codes]
    return place < wanted[codes]


def _seeded(regressor: BaseEstimator, rng: np.random.Generator) -> BaseEstimator:
    """A copy of ``regressor`` in which every unset ``random_state`` has a seed."""
    if isinstance(regressor, type) or not hasattr(regressor, "predict"):
        raise TypeError(
            "regressor must be None or a scikit-learn regressor, such as "
            f"HistGradientBoostingRegressor(); got {regressor!r}."
        )
    unseeded = [
        name
        for name, value in regressor.get_params().items()
        if name.endswith("random_state") and value is None
    ]
    return clone(regressor).set_params(**dict.fromkeys(unseeded, int(rng.integers(2**31))))
