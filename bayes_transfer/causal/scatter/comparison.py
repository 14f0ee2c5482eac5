"""The evidence for each direction, and the scores that the calibration weighs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from bayes_transfer.causal.scatter.learned import Weights
from bayes_transfer.causal.scatter.location_scale import (
    Design,
    Mode,
    find_mode,
    linear_gaussian_evidence,
    smooth,
)
from bayes_transfer.diagnostics.hypothesis_tests import hsic_test

SCORES = (
    "evidence",
    "evidence with additive noise",
    "evidence with a normal cause",
    "evidence with a uniform cause",
    "independence of the noise",
    "independence of additive noise",
    "evidence, where its model fits",
    "evidence with additive noise, where that fits",
    "additive noise fits this way only",
    "fewer distinct values",
    "less skewed",
    "RCC",
    "NCC",
)
# Empirical Bayes overstates the directed models' log evidence by about this much when a simpler
# model is true, so it is subtracted.
_OPTIMISM = 4.0
# Rows beyond these add little to a check of the residuals.
_CHECKED_ROWS = 1000


@dataclass(frozen=True)
class Comparison:
    """Fits to two standardised variables. Position 0 is "the first causes the second".

    Attributes
    ----------
    causes, effects, additive : of the cause, of the effect given it, and of that with one scale
    dependence, pvalue : HSIC between the cause and the noise, for ``effects`` and ``additive``
    """

    pair: np.ndarray
    causes: list[Mode]
    effects: list[Mode]
    additive: list[Mode]
    dependence: np.ndarray
    pvalue: np.ndarray

    @classmethod
    def of(cls, pair: np.ndarray) -> Comparison:
        rows, ways = pair.shape[1], (pair, pair[::-1])
        causes = [find_mode(values, Design.of(rows)) for values in pair]
        effects, additive = (
            [find_mode(y, Design.of(rows, x, one_scale)) for x, y in ways]
            for one_scale in (False, True)
        )
        checks = [
            [
                hsic_test(x[:_CHECKED_ROWS], mode.residuals[:_CHECKED_ROWS])
                for x, mode in zip(pair, modes, strict=True)
            ]
            for modes in (effects, additive)
        ]
        return cls(pair, causes, effects, additive, *np.array(checks).transpose(2, 0, 1))

    def log_evidence(self) -> np.ndarray:
        """The log evidence of each direction, of independence and of a linear Gaussian relation."""
        causes = _evidence(self.causes)
        directed = causes + np.maximum(_evidence(self.effects), _evidence(self.additive))
        return np.r_[directed, causes.sum(), linear_gaussian_evidence(self.pair)]

    def identifiable(self) -> float:
        """The probability of a relation that is neither absent nor linear and Gaussian."""
        independent, linear = self.log_evidence()[2:]
        gains = np.maximum(self._uniform() - _evidence(self.causes), 0)
        directed = (self.log_evidence()[:2] + gains).max()
        return float(special.expit(directed - max(independent + gains.sum(), linear) - _OPTIMISM))

    def _uniform(self) -> np.ndarray:
        """Each variable's log evidence as a uniform one.

        A cause that was set by design has sharp edges, which smooth densities fit badly.
        """
        rows = self.pair.shape[1]
        return -rows * np.log(np.ptp(self.pair, axis=1)) - 2 * np.log(rows)

    def related(self) -> float:
        """A soft test that the ranks are dependent. Unlike the models, it is robust to outliers."""
        return float(1 - _passes(hsic_test(*stats.rankdata(self.pair, axis=1)).pvalue))

    def scores(self, distinct: np.ndarray, weights: Weights) -> np.ndarray:
        """The `SCORES`. Each changes its sign if the variables change places.

        Under misspecification a log Bayes factor grows with the rows, whichever direction is true.
        So each is divided by the square root of the rows, and compressed by arcsinh.
        """
        rows, additive = self.pair.shape[1], _evidence(self.additive)
        effects = np.maximum(_evidence(self.effects), additive)
        uniform = self._uniform()
        causes = np.maximum(_evidence(self.causes), uniform)
        evidence = np.array([causes + effects, causes + additive, effects, uniform + effects])
        factors = np.arcsinh((evidence[:, 0] - evidence[:, 1]) / np.sqrt(rows) * 2)
        fits = _passes(self.pvalue)
        independence = np.array([*map(_less_dependent, self.dependence)])
        adequacy = fits.max(axis=1)
        # Measured causes are often set by design: on a coarse grid, and evenly.
        marginals = np.diff([np.log(distinct), np.arcsinh(np.abs(stats.skew(self.pair, axis=1)))])
        only = fits[1, 0] - fits[1, 1]
        learnt = np.arcsinh([weights.rcc_score(self.pair), weights.ncc_score(self.pair)])
        return np.r_[
            factors, independence, adequacy * factors[:2], only, np.arcsinh(marginals[:, 0]), learnt
        ]


def additive_noise_score(pair: np.ndarray) -> float:
    """Positive if the second's residuals are the more independent (Hoyer et al., 2009)."""
    ways = (pair, pair[::-1])
    return _less_dependent(np.array([hsic_test(x, smooth(x, y)).statistic for x, y in ways]))


def _passes(pvalue: np.ndarray | float) -> np.ndarray:
    """A smooth indicator that ``pvalue`` exceeds about 0.02."""
    return special.expit(np.log(pvalue + 1e-300) + 4)


def _less_dependent(dependence: np.ndarray) -> float:
    return float(np.diff(np.log(dependence + 1e-12))[0])


def _evidence(modes: list[Mode]) -> np.ndarray:
    return np.array([mode.log_evidence for mode in modes])
