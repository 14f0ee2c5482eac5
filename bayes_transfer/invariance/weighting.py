"""Row weights that turn a Student-t or logistic regression into weighted least squares.

They come from a pilot fit of each environment, by iteratively reweighted least squares. A pilot is
small enough to send to Dask's workers, which then weigh their own rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit, gammaln

from bayes_transfer.data.tables.encoding import Encoding
from bayes_transfer.data.tables.grouped import GroupedTable, Rows
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.runtime.progress import progress

_DEGREES = np.array([2.1, 2.5, 3, 4, 5, 7, 10, 15, 25, 60])
# Tails this light are taken to be normal.
_NORMAL = 15
# Residuals beyond this many scales are errors in the data rather than part of the target's mean.
_WILD = 10.0
# In rows: how hard an environment's slopes, and its noise, are pulled towards the common ones.
_PULL = {"numeric": 1.0, "binary": 4.0, "noise": 4.0}
_PASSES = 6


@dataclass(frozen=True)
class Pilot:
    """Each environment's coefficients and noise scale, and the noise's degrees of freedom.

    A target within ``usual`` is never wild. If its residual is, a predictor is the likelier cause,
    and discounting such rows would leave the fit to extrapolate when the next one comes.
    """

    coefficients: np.ndarray
    scales: np.ndarray
    degrees: float
    binary: bool
    usual: tuple[float, float] = (0.0, 0.0)

    @property
    def normal(self) -> bool:
        """Whether all weights are one."""
        return not self.binary and np.isinf(self.degrees)

    def residuals(self, rows: Rows) -> np.ndarray:
        """In units of each environment's scale."""
        return (rows.target - self._fitted(rows)) / self.scales[rows.group]

    def moments(self, rows: Rows, trimmed: bool = False) -> Moments:
        """Weighted for the likelihood or, if ``trimmed``, against wild outliers only."""
        target, weights = rows.target, None
        if self.binary:
            logits = np.clip(self._fitted(rows), -15, 15)
            weights = expit(logits) * expit(-logits)
            target = logits + (target - expit(logits)) / weights
        elif not self.normal and trimmed:
            weights = np.maximum(np.abs(self.residuals(rows)) / _WILD, 1) ** -4
            weights[(self.usual[0] < target) & (target < self.usual[1])] = 1
        elif not self.normal:
            weights = (self.degrees + 1) / (self.degrees + self.residuals(rows) ** 2)
        return Moments.of(rows.values, target, rows.group, len(self.scales), weights)

    def refitted(self, moments: Moments, terms: np.ndarray) -> Pilot:
        """One step: ridge regressions on a mask of terms, pulled towards their common slopes."""
        gram = moments.select(terms).gram
        xx, xy = gram[:, :-1, :-1], gram[:, :-1, -1:]
        pull = _PULL["binary" if self.binary else "numeric"] * np.diag([0.1] + [1] * terms.sum())
        inverse = np.linalg.inv(xx + pull)
        kept = pull @ inverse
        prior = (0.16 if self.binary else 1e-6) * np.eye(len(pull))
        common = np.linalg.solve((kept @ xx).sum(axis=0) + prior, (kept @ xy).sum(axis=0))
        own = (inverse @ (xy + pull @ common))[..., 0]
        coefficients = np.zeros_like(self.coefficients)
        coefficients[:, np.r_[True, terms]] = own
        if self.binary:
            return replace(self, coefficients=coefficients)
        vectors = np.c_[own, -np.ones(len(own))]
        squares = np.einsum("ei,eij,ej->e", vectors, gram, vectors)
        spare = np.maximum(moments.count - np.einsum("eij,eji->e", inverse, xx), 0.1)
        typical = np.exp(spare @ np.log(squares / spare) / spare.sum())
        scales = np.sqrt((squares + _PULL["noise"] * typical) / (spare + _PULL["noise"]))
        return replace(self, coefficients=coefficients, scales=scales)

    def _fitted(self, rows: Rows) -> np.ndarray:
        return np.einsum("ij,ij->i", rows.values, self.coefficients[rows.group])


@dataclass(frozen=True)
class Preparation:
    """Turns raw rows into a design and a standardised target, perhaps dropping incomplete ones."""

    encoding: Encoding
    centre: float
    scale: float
    complete_only: bool = False

    def __call__(self, rows: Rows) -> Rows:
        if self.complete_only:
            rows = rows[~np.isnan(rows.values).any(axis=1)]
        design = self.encoding.design(self.encoding.terms(rows.values))
        return Rows(design, (rows.target - self.centre) / self.scale, rows.group)


@dataclass(frozen=True)
class Weighted:
    """A pilot, and the moments under its two weightings."""

    pilot: Pilot
    moments: Moments
    trimmed: Moments


class Design:
    """A table under a `Preparation`. ``rows`` is its sample, which for most tables is all of it."""

    def __init__(
        self, table: GroupedTable, sample: Rows, preparation: Preparation, progressbar: bool = False
    ) -> None:
        self.table, self.sample, self.preparation = table, sample, preparation
        self.progressbar = progressbar
        self.rows = preparation(sample)
        self.owner = preparation.encoding.owner
        self.binary = table.classes is not None
        self.whole = len(sample.target) == table.counts.sum()

    def weigh(self, terms: np.ndarray) -> Weighted:
        """The sample's moments, weighted by a pilot fit on a mask of terms."""
        groups, rows = len(self.table.groups), self.rows
        low, high = np.quantile(rows.target, [0.25, 0.75])
        usual = (low - 3 * (high - low), high + 3 * (high - low))
        pilot = Pilot(
            np.zeros((groups, len(terms) + 1)), np.ones(groups), np.inf, self.binary, usual
        )
        # A Student-t fit would collapse onto a target that mostly takes one value.
        tied = np.unique(rows.target, return_counts=True)[1].max() > 0.3 * len(rows.target)
        for step in range(50):
            moments = pilot.moments(rows).settled()
            before, pilot = pilot, pilot.refitted(moments, terms)
            if not self.binary and not tied and step < 20:
                pilot = replace(pilot, degrees=_degrees(pilot.residuals(rows)))
            moved = np.abs(pilot.coefficients - before.coefficients).max(axis=1) / pilot.scales
            change = max(moved.max(), np.abs(pilot.scales / before.scales - 1).max())
            if pilot.degrees == before.degrees and (pilot.normal or change < 2e-3):
                break
        trimmed = moments if self.binary or pilot.normal else pilot.moments(rows, True).settled()
        return Weighted(pilot, moments, trimmed)

    def extend(self, weighted: Weighted, terms: np.ndarray) -> Weighted:
        """Carry `weigh` from the sample to all rows, in one pass if the noise is normal."""
        if self.whole:
            return weighted
        pilot = weighted.pilot
        passes = range(1 if pilot.normal else _PASSES)
        for _ in progress(passes, "Weighing rows", "pass", self.progressbar):
            moments = self._total(pilot, trimmed=False)
            pilot = pilot.refitted(moments, terms)
        trimmed = moments if self.binary or pilot.normal else self._total(pilot, trimmed=True)
        return Weighted(pilot, moments, trimmed)

    def _total(self, pilot: Pilot, trimmed: bool) -> Moments:
        return self.table.total(partial(_moments, self.preparation, pilot, trimmed)).settled()


def _moments(preparation: Preparation, pilot: Pilot, trimmed: bool, rows: Rows) -> Moments:
    return pilot.moments(preparation(rows), trimmed)


def _degrees(residuals: np.ndarray) -> float:
    """The most probable Student-t degrees of freedom, under a Gamma(2, 0.1) prior."""
    squares = residuals[:: -(-len(residuals) // 20_000)] ** 2 + 1e-12
    degrees = _DEGREES[:, None]
    variance = np.full_like(degrees, np.median(squares) / 0.5)
    for _ in range(6):
        weights = 1 / (degrees + squares / variance)
        variance = (weights @ squares / weights.sum(axis=1))[:, None]
    constant = gammaln((degrees + 1) / 2) - gammaln(degrees / 2) - np.log(degrees * variance) / 2
    fit = (constant - (degrees + 1) / 2 * np.log1p(squares / variance / degrees)).sum(axis=1)
    best = np.argmax(fit + 2 * np.log(_DEGREES) - 0.1 * _DEGREES)
    return np.inf if _DEGREES[best] >= _NORMAL else float(_DEGREES[best])
