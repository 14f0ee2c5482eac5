"""Regression on an invariant set: the thesis's Algorithms 1 and 2, and ICP (its section 2.3)."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, replace
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bayes_transfer.data.validation import (
    one_of,
    positive_integer,
    probability,
    random_generator,
    standardise,
)
from bayes_transfer.diagnostics.summaries import listed
from bayes_transfer.invariance.classical.base import NoInvariantSetWarning, TableRegressor, fit_line
from bayes_transfer.invariance.classical.least_squares import (
    FOLDS,
    LeastSquares,
    Moments,
    TargetRule,
)
from bayes_transfer.invariance.classical.scoring import (
    TESTS,
    LinearScorer,
    RegressorScorer,
    Residuals,
    Scores,
    check_enumerable,
    check_testable,
    fit_columns,
    lasso_screen,
    score,
)
from bayes_transfer.runtime.estimators import with_constructor
from bayes_transfer.runtime.notices import warn
from bayes_transfer.runtime.progress import progress
from bayes_transfer.runtime.types import ColumnLike, Seed, TableLike

type Scorer = LinearScorer | RegressorScorer

MAX_GREEDY_PREDICTORS = 500
_STEPS_PER_PREDICTOR = 3
_MAX_STEPS = 300


@with_constructor
class _Scored(TableRegressor):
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
        return self._table(self._scores)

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
        return text, self._table(self._scores.take(slice(5)))

    def _table(self, scores: Scores) -> pd.DataFrame:
        names = np.array(self.candidates_, dtype=object)
        table = pd.DataFrame({"predictors": [tuple(names[mask]) for mask in scores.masks]})
        accepted = scores.accepted(self._level)
        return table.assign(pvalue=scores.pvalue, error=scores.error, accepted=accepted)


@with_constructor
class SubsetSearch(_Scored):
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
            scores = scores._replace(error=error)

        self._record(scores, level, candidates)
        mask, self.pvalue_ = self._scores.masks[0], float(self._scores.pvalue[0])
        linear = regressor is None and target is None
        self._moments = Moments(problem[0], y) if linear else None
        if target is None:
            self._keep(fit_columns(regressor, X, y, candidates[mask]))
        else:
            line, slopes = rule.fit(mask), np.zeros(X.shape[1])
            slopes[candidates] = line.slopes
            self._keep(replace(line, slopes=slopes))
        if not self.accepted_:
            warn(
                "Every set of predictors that was tried differs between environments, so the one "
                "with the largest p-value is used. It may predict poorly: see subset_ and sets_, "
                "and consider InvariantRegressor, which allows for approximate invariance.",
                NoInvariantSetWarning,
            )
        return self

    def predict_interval(self, X: TableLike, prob: float = 0.9) -> xr.Dataset:
        """``mean``, ``lower`` and ``upper`` over ``sample``, spanning all the accepted sets.

        ``mean`` is `predict`. The ends enclose the least-squares prediction interval of every
        accepted set (thesis, 3.2.6.3). If an invariant set with Gaussian noise was tried, it is
        among them with probability ``1 - level``, so coverage in a new environment is at least
        about ``prob - level``.
        """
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
        check_enumerable(n_predictors, slow=self.test == "hsic" or self.regressor is not None)

    def _search(self, scorer: Scorer, n_predictors: int, level: float) -> Scores:
        return scorer.all_subsets(self.progressbar)


@with_constructor
class GreedySearch(SubsetSearch):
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


class InvariantCausalPrediction(_Scored):
    """The predictors that are in every invariant set, with intervals for their coefficients.

    As in Peters, Bühlmann and Meinshausen (2016), each subset is fitted by least squares on all
    rows, and accepted if its residuals pass a test of having one distribution in all environments.
    If the target is linear in its direct causes, all of them are among the candidates, and the
    environment acts on the target through them only, then with probability at least ``1 - level``
    everything in ``subset_`` is a direct cause.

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
        n, p = len(y), len(candidates)
        columns, _, scale = standardise(np.c_[X[:, candidates], y])
        residuals, batches = Residuals(columns, codes), []
        lower, upper = np.full(p, np.inf), np.full(p, -np.inf)
        for fits in LeastSquares(columns, probes=np.eye(p)).all_subsets(self.progressbar):
            batches.append(score(test, residuals, fits, 0, scale[-1]))
            keep = batches[-1].accepted(level)
            masks, slopes = fits.masks[keep], -fits.weights[keep, :p] * scale[-1]
            degrees = n - 1 - masks.sum(axis=1)
            noise = batches[-1].error[keep] * n / np.maximum(degrees, 1)
            # Two-sided intervals at level / 2, as in the paper. A set with no residual has none.
            reach = stats.norm.isf(level / 4) * np.sqrt(noise[:, None] * fits.variances[keep])
            reach[masks & (degrees[:, None] < 1)] = np.inf
            lower = np.minimum(lower, (slopes - reach).min(axis=0, initial=np.inf))
            upper = np.maximum(upper, (slopes + reach).max(axis=0, initial=-np.inf))

        scores = Scores.join(batches)
        self._record(scores, level, candidates)
        common = candidates[scores.masks[scores.accepted(level)].all(axis=0) & self.accepted_]
        self.subset_ = self._names()[common].tolist()

        table = np.tile([np.nan, np.nan, 1], (X.shape[1], 1))
        if self.accepted_:
            pvalues = [scores.pvalue[~inside].max() for inside in scores.masks.T]
            table[candidates] = np.c_[lower / scale[:p], upper / scale[:p], pvalues] + 0.0
        self.intervals_ = pd.DataFrame(table, self._names(), ["lower", "upper", "pvalue"])
        if not self.accepted_:
            warn(
                "Every set of predictors differs between environments, so no predictor is called "
                "causal and predict gives the mean. A cause may be missing, an effect nonlinear, "
                "or the environment may act on the target directly.",
                NoInvariantSetWarning,
            )
        return self._keep(fit_line(X, y, common))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # Where the environments are alike nothing is identified, and the prediction is the mean.
        tags.regressor_tags.poor_score = True
        return tags

    def _overview(self) -> tuple[str, pd.DataFrame | None]:
        return super()._overview()[0], self.intervals_ if self.accepted_ else None
