"""Regressions on sets of predictors, in closed form from cross-products of ``[1, X, y]``.

A `Score` takes, for each of a stack of positive definite matrices and each set, the log determinant
of the block of the intercept and the set, and that block's Schur complement in ``y``, which is the
residual sum of squares.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import gammaln

from bayes_transfer.data.tables.moments import Moments

MAX_ENUMERATED = 20
PRIOR_DEGREES = 2
# The strict prior expects environments to be more alike, so it takes a smaller difference to mark a
# predictor unstable. With two environments, chance alone then does so too often.
_PRIOR_ROWS = {False: 0.15, True: 1.5}
_PRIOR_SCALE = {False: 2.5, True: 1.0}
type Score = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# The most numbers that a step of the walk holds: few enough to stay in a processor's cache.
_BLOCK = 2**18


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
class _Swept:
    """A `sets.Evidence` whose two kinds are each a stack of matrices and a `Score`."""

    moments: Moments
    parents: np.ndarray

    @property
    def predictors(self) -> int:
        return int(self.parents.max()) + 1

    @property
    def enumerable(self) -> bool:
        affordable = len(self.moments.count) << self.predictors <= 2**26
        return self.predictors <= MAX_ENUMERATED and affordable

    def shared(self, chosen: np.ndarray) -> float:
        matrices, score = self._kinds[0]
        return score_subset(matrices, columns_of(chosen, self.parents), score)

    def separate(self, chosen: np.ndarray) -> float:
        matrices, score = self._kinds[1]
        return score_subset(matrices, columns_of(chosen, self.parents), score)

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        shared, separate = (score_all_subsets(x, self.parents, score) for x, score in self._kinds)
        return shared, separate

    @cached_property
    def _kinds(self) -> list[tuple[np.ndarray, Score]]:
        raise NotImplementedError


@dataclass(frozen=True)
class GaussianEvidence(_Swept):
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
    def default(
        cls, moments: Moments, parents: np.ndarray, strict: bool = False
    ) -> GaussianEvidence:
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
class UnitNoiseEvidence(_Swept):
    """The evidence if the noise is one, and each coefficient ~ Normal(0, scale).

    That is Laplace's approximation for all sets at once, about the fit that gave the response.
    """

    scale: float

    @cached_property
    def _kinds(self) -> list[tuple[np.ndarray, Score]]:
        def score(log_det: np.ndarray, residual: np.ndarray, terms: np.ndarray) -> np.ndarray:
            return -(log_det + residual).sum(axis=0) / 2 - len(residual) * (1 + terms) * np.log(
                self.scale
            )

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

    def evidence(self, rows: float = np.inf, strict: bool = False) -> _Swept:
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
