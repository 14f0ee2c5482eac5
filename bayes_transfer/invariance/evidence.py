"""Regressions on sets of predictors, in closed form from cross-products."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import gammaln

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.sweep import Score, columns_of, score_all_subsets, score_subset

MAX_ENUMERATED = 20
PRIOR_DEGREES = 2
# The strict prior expects environments to be more alike, so it takes a smaller difference to mark a
# predictor unstable. With two environments, chance alone then does so too often.
_PRIOR_ROWS = {False: 0.15, True: 1.5}
_PRIOR_SCALE = {False: 2.5, True: 1.0}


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
    """A `sets.Evidence` whose two kinds are each a stack of matrices and a score for `sweep`."""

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
