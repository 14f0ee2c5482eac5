"""Fit one regression approximately: the start of sampling, and all that model choice needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from bayes_transfer.data.columns import FEWEST_ROWS
from bayes_transfer.regression.design.matrix import Batch
from bayes_transfer.regression.model import noise
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.model.hierarchy import Hierarchy
from bayes_transfer.regression.model.specification import (
    Regression,
    Setting,
    specify,
    with_base_rates,
    with_gain,
)
from bayes_transfer.regression.variational.expansion import Estimate, Expansion
from bayes_transfer.regression.variational.groups import GroupEffects
from bayes_transfer.regression.variational.marginal import Conditional, Marginal, Quadratic


class Total(Protocol):
    """Adds up a function of batches over all labelled rows of a table that is too large to hold."""

    def __call__[T](self, statistic: Callable[[Batch], T], /) -> T: ...


# The squared length of a step, in posterior standard deviations, at which a fit has settled.
FINE, ROUGH = 0.01, 1.0
_MAX_STEPS = 80


@dataclass(frozen=True)
class Approximation:
    """``conditional`` is at the mode of the hyperparameters, under the last ``expansion``.

    With a ``total``, the likelihood is that of all rows of a table of which `batch` is a sample.
    """

    regression: Regression
    estimate: Estimate
    conditional: Conditional
    expansion: Expansion
    settled: bool
    total: Total | None

    @property
    def batch(self) -> Batch:
        return self.expansion.batch

    @property
    def common(self) -> np.ndarray:
        return self.regression.hierarchy.mean + self.conditional.common[0]

    def shaped(self) -> Approximation:
        """Give the normal family's noise the shape of the leave-one-out residuals."""
        if not isinstance(family := self.regression.family, Normal):
            return self
        mean, _, log_scale = family.parameters(self.expansion.left_out())
        shape = noise.shape((self.batch.rows.target - mean) / np.exp(log_scale))
        regression = replace(self.regression, family=replace(family, shape=shape))
        return replace(self, regression=regression)

    def errors(self) -> np.ndarray:
        """Each row's squared error when it is left out. For classes it is the Brier score.

        It is zero for a rare far value with a level of its own, which nothing else could predict.
        """
        family, rows = self.regression.family, self.batch.rows
        y = rows.target[:, None] == np.arange(family.classes) if family.classes else rows.target
        squares = ((family.mean(self.expansion.left_out()) - y) ** 2).reshape(len(rows), -1)
        return squares.sum(axis=1) * ~rows.far[:, rows.far.sum(axis=0) < FEWEST_ROWS].any(axis=1)

    def log_score(self) -> float:
        """The sum over the rows of their leave-one-out log densities."""
        family, local = self.regression.family, self.expansion.left_out()
        return float(family.log_density(self.batch.rows.target, *family.parameters(local)).sum())

    def refined(self, hierarchy: Hierarchy, tolerance: float = FINE) -> Approximation:
        """Go on from here, perhaps under another hierarchy for the same coefficients."""
        before, start = self.regression.hierarchy, np.zeros(len(hierarchy.name))
        for name in before.variables.keys() & hierarchy.variables.keys():
            start[hierarchy.places(name)] = self.conditional.positions[0, before.places(name)]
        regression = replace(self.regression, hierarchy=hierarchy)
        return _iterate(regression, self.batch, self.estimate, start, tolerance, self.total)


class Problem(Setting):
    """A `Setting` that can be fitted."""

    def fit(self, columns: np.ndarray | None = None, tolerance: float = FINE) -> Approximation:
        """Fit on ``columns``, by default all."""
        columns = np.arange(len(self.design.terms.block)) if columns is None else columns
        batch = self.design.batch(self.rows, columns)
        regression, mean = specify(self, batch, columns)
        if self.variation != "tasks":
            return approximate(regression, batch, mean, tolerance)
        first = approximate(regression, batch, mean, ROUGH)
        if self.family.link == "logit" and not self.family.noisy:
            # Missing values flatten the log odds by as much as a gain would steepen them, so here
            # a gain is not identified.
            return first.refined(with_base_rates(regression, batch, first.common), tolerance)
        return first.refined(with_gain(regression, first.common), tolerance)

    def thinned(self, limit: int) -> Problem:
        """The problem on about ``limit`` rows. An individual keeps all its rows, or none."""
        if not self.groups or len(self.rows) <= limit:
            return replace(self, rows=self.rows.thinned(limit))
        kept = np.random.default_rng(0).random(self.groups) < limit / len(self.rows)
        small = np.bincount(self.rows.site) < limit / len(self.labels.sites)
        return replace(self, rows=self.rows[kept[self.rows.group] | small[self.rows.site]])


def approximate(
    regression: Regression, batch: Batch, mean: np.ndarray, tolerance: float = FINE
) -> Approximation:
    """Fit, starting from each site's ``mean`` coefficients and the hyperparameters' medians."""
    groups = None
    if regression.groups:
        site = np.zeros(regression.groups, int)
        site[batch.rows.group] = batch.rows.site
        site, prior = np.maximum.accumulate(site), regression.group_prior
        groups = GroupEffects.start(site, regression.outputs, mean.shape[1], prior)
    estimate = Estimate(mean, np.zeros((*mean.shape, mean.shape[1])), groups)
    start = np.zeros(len(regression.hierarchy.name))
    return _iterate(regression, batch, estimate, start, tolerance)


def _quadratic(regression: Regression, estimate: Estimate, batch: Batch) -> Quadratic:
    return Expansion.of(regression, batch, estimate).quadratic()[0]


def _iterate(
    regression: Regression,
    batch: Batch,
    estimate: Estimate,
    position: np.ndarray,
    tolerance: float,
    total: Total | None = None,
) -> Approximation:
    """Alternate between the expansion and the posterior under it, damping steps that overshoot."""
    share, last = 1.0, np.zeros_like(estimate.mean)
    for number in range(_MAX_STEPS):
        expansion = Expansion.of(regression, batch, estimate)
        quadratic, likelihood = expansion.quadratic()
        if total:
            quadratic = total(partial(_quadratic, regression, estimate))
        if regression.earlier_rows is not None:
            quadratic += Quadratic.of_rows(regression.earlier_rows, estimate.mean)
        marginal = Marginal(regression.hierarchy, quadratic)
        conditional = marginal.mode(position, steps=4, tolerance=tolerance)
        mean, own, inherited = conditional.sites()
        step, covariance = mean - estimate.mean, own + inherited @ inherited.mT
        pull = np.matvec(quadratic.information, step)
        length = np.vdot(step, pull) + ((conditional.positions[0] - position) ** 2).sum()
        turned = np.vdot(last, pull) < -0.3 * np.vdot(last, np.matvec(quadratic.information, last))
        share = max(share * 0.6, 0.1) if turned else min(share * 1.2, 1.0)
        taken = min(share, _safe_share(regression, batch, step))
        last, position, groups = step, conditional.positions[0], estimate.groups
        if likelihood is not None:
            groups = likelihood.updated(taken * step, covariance, taken)
            length += groups.precision * np.log(groups.spread / likelihood.before.spread) ** 2
        if number:
            covariance = estimate.covariance + taken * (covariance - estimate.covariance)
        estimate = Estimate(estimate.mean + taken * step, covariance, groups)
        if number and length < tolerance:
            break
    settled = bool(length < 3 * ROUGH)
    return Approximation(regression, estimate, conditional, expansion, settled, total)


def _safe_share(regression: Regression, batch: Batch, step: np.ndarray) -> float:
    """The share of a step over which a quadratic can be trusted."""
    largest = np.abs(step[:-1, regression.n_linear :]).max(initial=0)
    if regression.family.link != "identity":
        for j in range(regression.outputs):
            moves = batch.times(step[:, regression.output(j)])
            largest = max(largest, np.sqrt(np.mean(moves**2)) / 2, np.abs(moves).max() / 8)
    return 1 / max(largest, 1.0)
