"""Linear regressions of a numeric target on sets of predictors, in closed form from moments."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import gammaln

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.sweep import Score, score_all_subsets, score_subset

MAX_ENUMERATED = 20
PRIOR_DEGREES = 2
# The strict prior expects environments to be more alike, so it takes a smaller difference to mark a
# predictor unstable. With two environments, chance alone then does so too often.
_PRIOR_ROWS = {False: 0.15, True: 1.5}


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
class GaussianEvidence:
    """The evidence of `sets`, under these priors for ``z = [1, X, y]``.

    Separate: each environment has a normal-inverse-Wishart prior whose parameters, as a matrix of
    cross-products of ``z``, are ``scatter``. Given s terms, the noise variance then has
    ``PRIOR_DEGREES + s`` degrees of freedom.

    Shared: noise variance ~ InverseGamma(PRIOR_DEGREES / 2, noise / 2), and each coefficient
    ~ Normal(0, noise variance / noise).
    """

    moments: Moments
    owner: np.ndarray
    scatter: np.ndarray
    noise: float

    @classmethod
    def default(cls, moments: Moments, owner: np.ndarray, strict: bool = False) -> GaussianEvidence:
        """Priors that are centred on the pooled table, and worth about one of its rows."""
        pooled = moments.pooled()
        (residual,), (rank,), (count,) = *pooled.least_squares(), pooled.count
        # One imaginary residual, which matters only if the fit has next to no rows to spare.
        spare = max(count - rank, 0)
        noise = (residual + 1 / (1 + spare) ** 4) / (1 + spare)
        scatter = pooled.gram[0] / count + 0.01 * noise * np.eye(len(owner) + 2)
        return cls(moments, owner, _PRIOR_ROWS[strict] * scatter, noise)

    @property
    def predictors(self) -> int:
        return int(self.owner.max()) + 1

    @property
    def enumerable(self) -> bool:
        return (
            self.predictors <= MAX_ENUMERATED
            and len(self.moments.count) << self.predictors <= 2**26
        )

    def shared(self, chosen: np.ndarray) -> float:
        matrices, score = self._shared
        return score_subset(matrices, chosen[self.owner], score)

    def separate(self, chosen: np.ndarray) -> float:
        matrices, score = self._separate
        return score_subset(matrices, chosen[self.owner], score)

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        shared, separate = (
            score_all_subsets(matrices, self.owner, score)
            for matrices, score in (self._shared, self._separate)
        )
        return shared, separate

    @cached_property
    def _shared(self) -> tuple[np.ndarray, Score]:
        prior = self.noise * np.eye(len(self.scatter))
        return _regressions(self.moments.pooled(), prior, np.full(len(prior), PRIOR_DEGREES))

    @cached_property
    def _separate(self) -> tuple[np.ndarray, Score]:
        degrees = PRIOR_DEGREES + np.arange(len(self.scatter))
        return _regressions(self.moments, self.scatter, degrees)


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
class LinearFits:
    """Least squares on sets of predictors.

    ``evidence_from`` is weighted for heavy tails. ``means_from`` discounts only wild outliers, so
    that a skewed target's mean is not mistaken for its mode.
    """

    evidence_from: Moments
    means_from: Moments
    owner: np.ndarray
    sets_averaged: int = 256

    def evidence(self, rows: float = np.inf, strict: bool = False) -> GaussianEvidence:
        """The evidence, had no environment many more rows than ``rows``."""
        moments = self.evidence_from
        return GaussianEvidence.default(
            moments.scaled(1 / (1 + moments.count / rows)), self.owner, strict
        )

    def check(self, chosen: np.ndarray) -> Check:
        """Chow's test of equal coefficients and Bartlett's of equal noise, the worse doubled."""
        moments = self.evidence_from.select(chosen[self.owner])
        own, ranks = moments.least_squares()
        (common,), (rank,) = moments.pooled().least_squares()
        spare = np.maximum(moments.count - ranks, 0)
        if (usable := spare >= 1).sum() == 0:
            return Check(1.0, 0.0)
        total, extra, others = spare.sum(), max(ranks.sum() - rank, 1), usable.sum() - 1
        variance = own.sum() / total
        chow = stats.f.sf((common - own.sum()) / extra / variance, extra, total)
        own, spare = own[usable], spare[usable]
        unequal = spare @ np.log(own.sum() / spare.sum() / (own / spare))
        correction = 1 + ((1 / spare).sum() - 1 / spare.sum()) / (3 * max(others, 1))
        bartlett = stats.chi2.sf(unequal / correction, others) if others else 1.0
        drift = np.log(common / (total + extra) / variance) + (unequal - others) / total
        return Check(float(min(2 * chow, 2 * bartlett, 1)), float(max(drift, 0)))

    def fit(self, terms: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        """Ridge coefficients on a mask of terms: without each environment in turn, then of all."""
        gram = self.means_from.select(terms).gram
        gram = gram.sum(axis=0) - np.concatenate([gram, np.zeros_like(gram[:1])])
        kept = np.r_[True, terms]
        ridge = np.diag(np.r_[0, penalty][kept])
        fits = np.zeros((len(gram), len(kept)))
        fits[:, kept] = np.linalg.solve(gram[:, :-1, :-1] + ridge, gram[:, :-1, -1:])[..., 0]
        return fits

    def deviance(self, fits: np.ndarray, blends: np.ndarray) -> np.ndarray:
        """The log squared error (blend x environment) of blends of ``fits[:, environment]``."""
        vectors = np.concatenate([fits, -np.ones((*fits.shape[:2], 1))], axis=2).swapaxes(0, 1)
        products = vectors @ self.means_from.gram @ vectors.mT
        errors = np.einsum("bi,eij,bj->be", blends, products, blends, optimize=True)
        return np.log(errors / self.means_from.gram[:, 0, 0])


def slope_conflict(moments: Moments) -> float:
    """The share of the error that sharing slopes, though not intercepts, adds at the least."""
    own, ranks = moments.least_squares()
    (common,), (rank,) = moments.centred().pooled().least_squares()
    extra, spare = (ranks - 1).sum() - rank, (moments.count - ranks).sum()
    if extra < 1 or spare < 1:
        return 0.0
    return float(common / own.sum() - 1 - stats.f.ppf(0.99, extra, spare) * extra / spare)


def pooled_error(moments: Moments, terms: np.ndarray) -> float:
    """The residual sum of squares of one regression on a mask of terms."""
    return float(moments.pooled().select(terms).least_squares()[0][0])
