"""Logistic regressions of a binary target on sets of predictors, by Laplace's approximation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import expit

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.gaussian import Check
from bayes_transfer.invariance.sets import masks
from bayes_transfer.runtime.progress import progress

MAX_ENUMERATED = 10
# Of each coefficient, on standardised terms.
PRIOR_SCALE = 2.5
_STRICT_SCALE = 1.0


@dataclass(frozen=True)
class Peak:
    """A posterior mode, with the log likelihood there and the log evidence."""

    coefficients: np.ndarray
    log_likelihood: float
    log_evidence: float


def find_peak(
    design: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    precision: np.ndarray,
    start: np.ndarray | None = None,
) -> Peak:
    """Newton's method with step halving, under independent normal priors about zero."""

    def evaluate(coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        logits = design @ coefficients
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return logits, weights @ (target * logits - softplus) - precision @ coefficients**2 / 2

    coefficients = np.zeros(design.shape[1]) if start is None else start
    logits, height = evaluate(coefficients)
    for _ in range(100):
        chance = expit(logits)
        gradient = (weights * (target - chance)) @ design - precision * coefficients
        scaled = design * np.sqrt(weights * chance * (1 - chance))[:, None]
        curvature = scaled.T @ scaled + np.diag(precision)
        step = np.linalg.solve(curvature, gradient)
        if gradient @ step < 1e-5:
            break
        while (trial := evaluate(coefficients + step))[1] < height:
            step /= 2
        coefficients, (logits, height) = coefficients + step, trial
    volume = np.log(precision).sum() - np.linalg.slogdet(curvature)[1]
    return Peak(coefficients + step, height + precision @ coefficients**2 / 2, height + volume / 2)


@dataclass(frozen=True)
class LogisticFits:
    """The counterpart of `gaussian.LinearFits`, and its own evidence. Rows come sorted by group."""

    design: np.ndarray
    target: np.ndarray
    group: np.ndarray
    weights: np.ndarray
    owner: np.ndarray
    prior_scale: float = PRIOR_SCALE
    sets_averaged: int = 32
    progressbar: bool = False

    @property
    def predictors(self) -> int:
        return int(self.owner.max()) + 1

    @property
    def enumerable(self) -> bool:
        return self.predictors <= MAX_ENUMERATED

    def evidence(self, rows: float = np.inf, strict: bool = False) -> LogisticFits:
        """The evidence, had no environment many more rows than ``rows``."""
        weights = 1 / (1 + np.bincount(self.group) / rows)[self.group]
        return replace(self, weights=weights, prior_scale=_STRICT_SCALE if strict else PRIOR_SCALE)

    def shared(self, chosen: np.ndarray) -> float:
        return self._peak(chosen, slice(None)).log_evidence

    def separate(self, chosen: np.ndarray) -> float:
        return sum(self._peak(chosen, rows).log_evidence for rows in self._blocks)

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        sets = masks(np.arange(2**self.predictors), self.predictors)
        bar = progress(sets, "Weighing sets", "set", self.progressbar)
        shared, separate = np.array([(self.shared(s), self.separate(s)) for s in bar]).T
        return shared, separate

    def check(self, chosen: np.ndarray) -> Check:
        """The likelihood-ratio test of equal coefficients."""
        own = sum(self._peak(chosen, rows).log_likelihood for rows in self._blocks)
        gain = 2 * (own - self._peak(chosen, slice(None)).log_likelihood)
        moments = Moments.of(self.design, self.target, self.group, len(self._blocks))
        moments = moments.select(chosen[self.owner])
        extra = max(moments.least_squares()[1].sum() - moments.pooled().least_squares()[1][0], 1)
        return Check(float(stats.chi2.sf(gain, extra)), max(gain - extra, 0) / len(self.target))

    def fit(self, terms: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        """Coefficients on a mask of terms: without each environment in turn, then of all."""
        kept = np.r_[True, terms]
        design, precision = self.design[:, kept], np.r_[0, penalty][kept] + PRIOR_SCALE**-2
        fits = np.zeros((len(self._blocks) + 1, len(kept)))
        fits[-1, kept] = start = find_peak(
            design, self.target, self.weights, precision
        ).coefficients
        for e in range(len(self._blocks)):
            weights = self.weights * (self.group != e)
            fits[e, kept] = find_peak(design, self.target, weights, precision, start).coefficients
        return fits

    def deviance(self, fits: np.ndarray, blends: np.ndarray) -> np.ndarray:
        """Twice the log loss (blend x environment) of blends of ``fits[:, environment]``."""
        losses = []
        for e, rows in enumerate(self._blocks):
            against = fits[:, e] @ self.design[rows].T * (1 - 2 * self.target[rows])
            losses.append([2 * np.logaddexp(0, blend @ against).mean() for blend in blends])
        return np.array(losses).T

    @cached_property
    def _blocks(self) -> list[slice]:
        edges = np.r_[0, np.cumsum(np.bincount(self.group))]
        return [slice(*edges[e : e + 2]) for e in range(len(edges) - 1)]

    def _peak(self, chosen: np.ndarray, rows: slice) -> Peak:
        design = self.design[rows, np.r_[True, chosen[self.owner]]]
        precision = np.full(design.shape[1], self.prior_scale**-2)
        return find_peak(design, self.target[rows], self.weights[rows], precision)
