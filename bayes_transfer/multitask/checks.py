"""Each row predicted without itself: with borrowing, and from its own task alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bayes_transfer.diagnostics.site_validation import covered
from bayes_transfer.invariance.checks import LEVELS
from bayes_transfer.multitask.sharing import Sets
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.members import flat_draws
from bayes_transfer.regression.results import pointwise
from bayes_transfer.regression.results.fitted import Fitted
from bayes_transfer.regression.variational.approximation import Approximation

_PENALTIES = np.logspace(-3, 3, 13)
_LEAST_OWN_ROWS, _DRAWS = 3, 1000
# The p-value below which a summary speaks of misfit.
MISFIT = 0.001


class _LeftOut(NamedTuple):
    """A row's expected value, its target's density, and the chances of less and of no more."""

    expected: np.ndarray
    density: np.ndarray
    below: np.ndarray
    at_most: np.ndarray


@dataclass(frozen=True)
class Checks:
    """The columns of ``check_tasks``. ``coverage`` has a value at each of `LEVELS`."""

    error: np.ndarray
    own_error: np.ndarray
    log_score: np.ndarray
    pvalue: np.ndarray
    coverage: np.ndarray

    @classmethod
    def of(cls, fits: list[Approximation], weights: np.ndarray) -> Checks:
        """Each row is taken out of the Gaussian posterior, which holds up in the smallest tasks."""
        parts, batch = [], fits[0].batch
        for fit in fits:
            family, local, y = fit.regression.family, fit.expansion.left_out(), batch.rows.target
            given = (y, *family.parameters(local))
            at_most = np.where(y >= family.upper, 1, family.cdf(*given))
            density = np.exp(family.log_density(*given))
            parts.append(_LeftOut(family.mean(local), density, family.below(*given), at_most))
        return cls._by_task(batch, parts, weights, len(fits[0].estimate.mean) - 1)

    @classmethod
    def by_reweighting(cls, fitted: Fitted[object]) -> Checks:
        """Leave rows out of a model that the user has changed, by importance sampling."""
        rows, parts = fitted.shown_rows("The checks"), []
        members = [member for member in fitted.members if member.weight]
        for member in members:
            logs = flat_draws(pointwise.log_likelihood(fitted, member), _DRAWS)["y"].T.astype(float)
            shares = np.minimum(special.softmax(-logs, axis=1), _DRAWS**-0.5)
            shares /= shares.sum(axis=1, keepdims=True)
            generators = [np.random.default_rng(fitted.seed)] * len(rows)
            expected, outcome = fitted.predictor(member, _DRAWS).simulated(rows, generators)
            y = rows.target[:, None]
            drawn = expected, np.exp(logs), outcome < y, outcome <= y
            parts.append(_LeftOut(*(np.einsum("rd,rd...->r...", shares, x) for x in drawn)))
        weights = np.array([member.weight for member in members])
        return cls._by_task(fitted.design.batch(rows), parts, weights, fitted.new_site)

    @classmethod
    def _by_task(
        cls, batch: Batch, parts: list[_LeftOut], weights: np.ndarray, tasks: int
    ) -> Checks:
        stacked = (np.tensordot(weights, x, 1) for x in zip(*parts, strict=True))
        expected, density, below, at_most = stacked
        y, expected = batch.rows.target[:, None], expected.reshape(len(density), -1)
        if (classes := expected.shape[1]) > 1:
            events = np.arange(classes)[int(classes == 2) :]
            y, expected = 1.0 * (y == events), expected[:, events]
        found, curves = np.full((4, tasks), np.nan), np.full((tasks, len(LEVELS)), np.nan)
        rank = np.random.default_rng(0).uniform(below, np.maximum(at_most, below))
        for k, rows in batch.sites:
            found[:, k] = (
                np.sqrt(((y[rows] - expected[rows]) ** 2).sum(axis=1).mean()),
                _own_error(batch.x[rows, 1:], y[rows]),
                np.log(density[rows] + 1e-300).mean(),
                stats.kstest(rank[rows], "uniform").pvalue,
            )
            curves[k] = covered(below[rows], at_most[rows], LEVELS[:, None]).mean(axis=1)
        return cls(found[0], found[1], found[2], found[3], curves)

    def table(self, fitted: Fitted[object], prob: float) -> pd.DataFrame:
        """See ``check_tasks``."""
        columns = {
            "labelled": fitted.facts.counts[:, 0],
            "error": self.error,
            "own_error": self.own_error,
            "gain": 1 - (self.error / np.where(self.own_error > 0, self.own_error, np.nan)) ** 2,
            "log_score": self.log_score,
            "coverage": [np.interp(prob, LEVELS, curve) for curve in self.coverage],
            "pvalue": self.pvalue,
        }
        return pd.DataFrame(columns, pd.Index(fitted.labels.sites, name=fitted.labels.role))


@dataclass(frozen=True)
class Findings:
    """What a multi-task fit adds to the regression. The checks are those of the default model."""

    sets: Sets
    checks: Checks


def _own_error(x: np.ndarray, y: np.ndarray) -> float:
    """The leave-one-out error of ridge regression, flattered by the best penalty."""
    if len(y) < _LEAST_OWN_ROWS:
        return np.nan
    directions, lengths, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    y, errors = y - y.mean(axis=0), []
    for kept in lengths**2 / (lengths**2 + _PENALTIES[:, None]):
        left = np.maximum(1 - 1 / len(y) - directions**2 @ kept, 1e-9)[:, None]
        residuals = (y - directions @ (kept[:, None] * (directions.T @ y))) / left
        errors.append((residuals**2).sum(axis=1).mean())
    return float(np.sqrt(min(errors)))
