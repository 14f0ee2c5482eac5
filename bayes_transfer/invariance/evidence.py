"""Regressions on sets of predictors, in closed form from cross-products of ``[1, X, y]``.

A `Score` takes, for each of a stack of positive definite matrices and each set, the log determinant
of the block of the intercept and the set, and that block's Schur complement in ``y``, which is the
residual sum of squares.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, special, stats
from scipy.special import gammaln

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.regression.design.terms import PRODUCT
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.model.specification import PRIORS
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.expansion import Block

MAX_ENUMERATED = 20
PRIOR_DEGREES = 2
# The strict prior expects environments to be more alike, so it takes a smaller difference to mark a
# predictor unstable. With two environments, chance alone then does so too often.
_PRIOR_ROWS = {False: 0.15, True: 1.5}
_PRIOR_SCALE = {False: 2.5, True: 1.0}
type Score = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# The most numbers that a step of the walk holds: few enough to stay in a processor's cache.
_BLOCK = 2**18
# The normal scores over which a log-normal spread is integrated.
_GRID = np.linspace(-5, 5, 41)


@dataclass(frozen=True)
class Check:
    """How well one regression serves all environments.

    Attributes
    ----------
    p_value : of their differences from it
    drift : twice the log score per row that their own regressions gain, beyond what chance gives
    """

    p_value: float
    drift: float


@dataclass(frozen=True)
class Evidence:
    """Log marginal likelihoods of the target given a set, which is a mask over the predictors.

    The two kinds, `shared` and `separate`, are each a stack of matrices and a `Score`.
    """

    moments: Moments
    parents: np.ndarray

    @property
    def predictors(self) -> int:
        return int(self.parents.max()) + 1

    @property
    def enumerable(self) -> bool:
        """Whether `everything` is affordable."""
        affordable = len(self.moments.count) << self.predictors <= 2**26
        return self.predictors <= MAX_ENUMERATED and affordable

    def shared(self, chosen: np.ndarray) -> float:
        return score_subset(*self._kinds[0], columns_of(chosen, self.parents))

    def separate(self, chosen: np.ndarray) -> float:
        return score_subset(*self._kinds[1], columns_of(chosen, self.parents))

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        """Both for all sets. Predictor ``j`` is in set ``i`` if bit ``j`` of ``i`` is set."""
        shared, separate = (score_all_subsets(x, self.parents, score) for x, score in self._kinds)
        return shared, separate

    @cached_property
    def _kinds(self) -> list[tuple[np.ndarray, Score]]:
        raise NotImplementedError


@dataclass(frozen=True)
class GaussianEvidence(Evidence):
    """The evidence of `sets`, under these priors for ``z = [1, X, y]``.

    Separate: each environment has a normal-inverse-Wishart prior whose parameters, as a matrix of
    cross-products of ``z``, are ``scatter``. Given s terms, the noise variance then has
    ``PRIOR_DEGREES + s`` degrees of freedom.

    Shared: noise variance ~ InverseGamma(PRIOR_DEGREES / 2, noise / 2), and each coefficient
    ~ Normal(0, noise variance / noise).
    """

    scatter: np.ndarray
    noise: float

    @classmethod
    def default(cls, moments: Moments, parents: np.ndarray, strict: bool = False) -> Self:
        """Priors that are centred on the pooled table, and worth about one of its rows."""
        pooled = moments.pooled()
        (residual,), (rank,), (count,) = *pooled.least_squares(), pooled.count
        # One imaginary residual, which matters only if the fit has next to no rows to spare.
        spare = max(count - rank, 0)
        noise = (residual + 1 / (1 + spare) ** 4) / (1 + spare)
        scatter = pooled.gram[0] / count + 0.01 * noise * np.eye(len(parents) + 2)
        return cls(moments, parents, _PRIOR_ROWS[strict] * scatter, noise)

    @cached_property
    def _kinds(self) -> list[tuple[np.ndarray, Score]]:
        size = len(self.scatter)
        shared = self.moments.pooled(), self.noise * np.eye(size), np.full(size, PRIOR_DEGREES)
        separate = self.moments, self.scatter, PRIOR_DEGREES + np.arange(size)
        return [_regressions(*shared), _regressions(*separate)]


@dataclass(frozen=True)
class UnitNoiseEvidence(Evidence):
    """The evidence if the noise is one, and each coefficient ~ Normal(0, scale).

    That is Laplace's approximation for all sets at once, about the fit that gave the response.
    """

    scale: float

    @cached_property
    def _kinds(self) -> list[tuple[np.ndarray, Score]]:
        def score(log_det: np.ndarray, residual: np.ndarray, terms: np.ndarray) -> np.ndarray:
            of_prior = len(residual) * (1 + terms) * np.log(self.scale)
            return -(log_det + residual).sum(axis=0) / 2 - of_prior

        prior = np.eye(self.moments.gram.shape[1]) / self.scale**2
        return [(x.gram + prior, score) for x in (self.moments.pooled(), self.moments)]


def _regressions(
    moments: Moments, prior: np.ndarray, degrees: np.ndarray
) -> tuple[np.ndarray, Score]:
    """The prior's matrix above each posterior's, and their log evidence by number of terms."""
    n = moments.count[:, None]
    constant = (gammaln((degrees + n) / 2) - gammaln(degrees / 2) - n / 2 * np.log(np.pi)).sum(0)

    def score(log_det: np.ndarray, residual: np.ndarray, terms: np.ndarray) -> np.ndarray:
        logs = np.log(residual)
        parts = log_det + degrees[terms] * logs
        total = len(n) * parts[0] - parts[1:].sum(axis=0) - moments.count @ logs[1:]
        return constant[terms] + total / 2

    return np.concatenate([prior[None], prior + moments.gram]), score


@dataclass(frozen=True)
class SetFits:
    """Least squares on sets of predictors. With ``unit_noise`` the noise is known to be one."""

    moments: Moments
    parents: np.ndarray
    unit_noise: bool = False

    def evidence(self, rows: float = np.inf, strict: bool = False) -> Evidence:
        """The evidence, had no environment many more rows than ``rows``."""
        moments = self.moments.scaled(1 / (1 + self.moments.count / rows))
        if self.unit_noise:
            return UnitNoiseEvidence(moments, self.parents, _PRIOR_SCALE[strict])
        return GaussianEvidence.default(moments, self.parents, strict)

    def error(self, chosen: np.ndarray) -> float:
        """The residual sum of squares of one regression for all environments."""
        pooled = self.moments.pooled().select(columns_of(chosen, self.parents))
        return float(pooled.least_squares()[0][0])

    def check(self, chosen: np.ndarray) -> Check:
        """Chow's test of equal coefficients and Bartlett's of equal noise, the worse doubled.

        With unit noise it is the score test of equal coefficients.
        """
        moments = self.moments.select(columns_of(chosen, self.parents))
        own, ranks = moments.least_squares()
        (common,), (rank,) = moments.pooled().least_squares()
        spare = np.maximum(moments.count - ranks, 0)
        if (usable := spare >= 1).sum() == 0:
            return Check(1.0, 0.0)
        total, extra, others = spare.sum(), max(ranks.sum() - rank, 1), usable.sum() - 1
        if self.unit_noise:
            gain = common - own.sum()
            return Check(float(stats.chi2.sf(gain, extra)), float(max(gain - extra, 0) / total))
        variance = own.sum() / total
        chow = stats.f.sf((common - own.sum()) / extra / variance, extra, total)
        own, spare = own[usable], spare[usable]
        unequal = spare @ np.log(own.sum() / spare.sum() / (own / spare))
        correction = 1 + ((1 / spare).sum() - 1 / spare.sum()) / (3 * max(others, 1))
        bartlett = stats.chi2.sf(unequal / correction, others) if others else 1.0
        drift = np.log(common / (total + extra) / variance) + (unequal - others) / total
        return Check(float(min(2 * chow, 2 * bartlett, 1)), float(max(drift, 0)))

    def slope_roles(self) -> np.ndarray:
        """The probabilities, from equal ones, of each predictor's slopes: alike, zero, unlike.

        No set need hold: each environment has its own level, noise, and slopes for all the others.
        """
        gram, unit, width = self.moments.gram, 1.0, _PRIOR_SCALE[False]
        if not self.unit_noise:
            squares, ranks = self.moments.least_squares()
            spare = np.maximum(self.moments.count - ranks, 0)
            unit, width = squares.sum() / spare.sum() if spare.any() else 1.0, 1.0
            noise = (squares + PRIOR_DEGREES * unit) / (spare + PRIOR_DEGREES)
            gram = gram / noise[:, None, None]
        logs = []
        for j in range(self.parents.max() + 1):
            own = np.r_[False, (self.parents == j).any(axis=1), True]
            cross, others = gram[:, ~own][:, :, own], gram[:, ~own][:, :, ~own]
            left = gram[:, own][:, :, own] - cross.mT @ np.linalg.solve(others, cross)
            logs.append(_slope_evidence(left, np.sqrt(unit), width))
        return special.softmax(logs, axis=1)


def _slope_evidence(gram: np.ndarray, unit: float, width: float) -> list[float]:
    """Of common slopes, of none, and of scattered ones, given cross-products with unit noise.

    Common slopes are Normal(0, width). The scatter has the regression's prior, in this ``unit``.
    """
    values, axes = np.linalg.eigh(gram[:, :-1, :-1])
    values, scores = values.clip(0), np.vecmat(gram[:, :-1, -1], axes)

    def given(spread: float) -> float:
        kept = 1 / (1 + spread**2 * values)
        precision = ((axes * (kept * values)[:, None]) @ axes.mT).sum(axis=0) * width**2
        precision += np.eye(len(precision))
        pull = np.matvec(axes, kept * scores).sum(axis=0) * width
        common = pull @ np.linalg.solve(precision, pull) - np.linalg.slogdet(precision)[1]
        return (common + (spread**2 * kept * scores**2 + np.log(kept)).sum()) / 2

    medians, widths = zip(PRIORS["slope_spread"], PRIORS["relative_spread"], strict=True)
    logs = [given(unit * np.prod(medians) * np.exp(np.hypot(*widths) * z)) for z in _GRID]
    return [given(0), 0.0, special.logsumexp(logs, b=special.softmax(-(_GRID**2) / 2))]


def slope_conflict(moments: Moments) -> float:
    """The share of the error that sharing slopes, though not intercepts, adds at the least."""
    own, ranks = moments.least_squares()
    (common,), (rank,) = moments.centred().pooled().least_squares()
    extra, spare = (ranks - 1).sum() - rank, (moments.count - ranks).sum()
    if extra < 1 or spare < 1:
        return 0.0
    return float(common / own.sum() - 1 - stats.f.ppf(0.99, extra, spare) * extra / spare)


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
            joined = (np.concatenate(pair, axis=-1) for pair in zip(without, within, strict=True))
            state, log_det, size, subset = joined
            walk(state, log_det, size, subset, depth + 1)

    stack = matrices[:, columns][:, :, columns].transpose(1, 2, 0)[..., None]
    always = np.count_nonzero(depths[:, 1] < 0)
    walk(*_sweep(stack, np.ones((1 + always, 1))), np.full(1, always), np.zeros(1, int), 0)
    return scores


def columns_of(chosen: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """A mask of the columns whose two predictors are both chosen. A parent of -1 always is."""
    return np.append(chosen, True)[parents].all(axis=1)


def score_subset(matrices: np.ndarray, score: Score, columns: np.ndarray) -> float:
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


def set_columns(
    problem: Problem, full: Approximation, searched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The design of the ``searched`` predictors, and its columns' parents as positions among them.

    Each interaction is one column: the function that the fit on all predictors found. A factor is
    coded by orthonormal contrasts, so that its reference level does not matter.
    """
    terms, x = problem.design.terms, full.batch.x
    coefficients = full.common[: full.regression.n_linear].reshape(-1, x.shape[1])
    columns, parents = [x[:, : terms.n_main].copy()], terms.parents[: terms.n_main - 1]
    for j in np.unique(terms.encoding.source[terms.encoding.level >= 0]):
        own = 1 + np.flatnonzero(terms.encoding.source == j)
        columns[0][:, own] = terms.margin(x[:, 1:], j, PRODUCT) @ linalg.helmert(len(own) + 1).T
    pairs = terms.interactions
    for pair in pairs:
        own = 1 + np.flatnonzero((terms.parents == pair).all(axis=1))
        function = x[:, own] @ np.linalg.svd(coefficients[:, own])[2][0]
        columns.append(function[:, None] / (function.std() or 1))
    parents = np.r_[parents, pairs]
    kept = np.isin(parents, searched).all(axis=1)
    return np.hstack(columns)[:, np.r_[True, kept]], np.searchsorted(searched, parents[kept])


def set_fits(near: Approximation, x: np.ndarray, parents: np.ndarray, used: np.ndarray) -> SetFits:
    """The cross-products of the ``used`` rows of ``x`` and a working response ``near`` a fit.

    A continuous target is replaced by its fitted value plus one of `_residuals`. Any other
    gets the working response of iteratively reweighted least squares. Repeated measures are
    decorrelated.
    """
    regression, expansion, estimate = near.regression, near.expansion, near.estimate
    family, outputs, rows = regression.family, regression.outputs, near.batch.rows
    weights = expansion.information[:, :outputs, :outputs] * used[:, None, None]
    linear = np.transpose(expansion.local.linear) - np.eye(outputs)[0] * family.centre
    count = np.bincount(rows.site, used, len(estimate.mean) - 1)
    groups = estimate.groups and replace(estimate.groups, mean=0 * estimate.groups.mean)
    expansion = replace(expansion, estimate=replace(estimate, groups=groups), information=weights)
    if family.continuous:
        residual = _residuals(near)
        z = np.c_[x, (linear[:, 0] + residual) / family.scale]
        expansion = replace(expansion, gradient=0 * linear, blocks=[Block(0, z, 0)])
        gram = expansion.quadratic()[0].information[:-1]
        gram *= np.exp(2 * estimate.mean[:-1, regression.n_linear, None, None])
        return SetFits(Moments(gram[count > 0], count[count > 0]).settled(), parents)

    pull = np.matvec(weights, linear) + expansion.gradient[:, :outputs] * used[:, None]
    blocks = [Block(j, x * family.scale, j * x.shape[1]) for j in range(outputs)]
    quadratic = replace(expansion, gradient=pull, blocks=blocks).quadratic()[0]
    xx, xy = quadratic.information[:-1], quadratic.gradient[:-1]
    yy = np.vecdot(xy, np.matvec(np.linalg.pinv(xx, 1e-12, hermitian=True), xy)) + count
    gram = np.block([[xx, xy[..., None]], [xy[:, None], yy[:, None, None]]])
    parents = np.tile(np.r_[[[-1, -1]], parents], (outputs, 1))[1:]
    return SetFits(Moments(gram[count > 0], count[count > 0]).settled(), parents, unit_noise=True)


def _residuals(near: Approximation) -> np.ndarray:
    """Residuals whose sites' variances differ by chance no more than those of normal noise do.

    The normal family winsorises its own at three standard deviations, and draws its sites' log
    variances together by Box's correction for kurtosis. Other families get their normal scores.
    """
    family, local, rows = near.regression.family, near.expansion.local, near.batch.rows
    roots = np.sqrt(near.expansion.information[:, 0, 0])
    if not isinstance(family, Normal):
        ranks = family.cdf(rows.target, *family.parameters(local))
        return special.ndtri(ranks.clip(1e-9, 1 - 1e-9)) / roots
    scores = (rows.target - local.linear[0]) * roots
    for _ in range(5):
        scores = scores.clip(-3 * scores.std(), 3 * scores.std())
    residuals = (scores - scores.mean()) / (scores.std() + 1e-300) / roots
    noise = np.exp(near.estimate.mean[rows.site, near.regression.n_linear])
    squares = (residuals * roots * noise) ** 2 + (1e-9 * family.scale) ** 2
    own = (np.bincount(rows.site, squares) / np.bincount(rows.site).clip(1))[rows.site]
    kurtosis = max(np.mean((squares / own) ** 2), 3)
    return residuals * (squares.mean() / own) ** ((1 - np.sqrt(2 / (kurtosis - 1))) / 2)
