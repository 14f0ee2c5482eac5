"""Repeated measures: each group has a normal intercept of its own in each linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayes_transfer.regression.variational.marginal import Quadratic


@dataclass(frozen=True)
class GroupEffects:
    """The groups' intercepts are Gaussian given their site's coefficients.

    Attributes
    ----------
    site : of each group, in ascending order
    prior : the mean and the standard deviation of the log of ``spread``
    precision : of the posterior of that logarithm
    mean, covariance : group x output (x output), given that the coefficients are at their mean
    follows : how much the mean falls as each coefficient rises
    """

    site: np.ndarray
    prior: tuple[float, float]
    spread: float
    precision: float
    mean: np.ndarray
    covariance: np.ndarray
    follows: np.ndarray

    @classmethod
    def start(cls, site: np.ndarray, outputs: int, size: int, prior: tuple[float, float]) -> Self:
        zeros = (np.zeros((len(site), outputs, *rest)) for rest in ((), (outputs,), (size,)))
        return cls(site, prior, float(np.exp(prior[0])), prior[1] ** -2, *zeros)

    def draw(
        self, moved: Callable[[int], np.ndarray], count: int, width: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Spreads, and intercepts in units of them, given how a site's coefficients have ``moved``.

        A ``width`` of zero gives the means.
        """
        spreads = self.spread * np.exp(width * rng.normal(size=count) / np.sqrt(self.precision))
        offsets = np.empty((count, *self.mean.shape), np.float32)
        roots = np.linalg.cholesky(self.covariance)
        for k, own in self.blocks():
            noise = np.matvec(roots[own], width * rng.normal(size=offsets[:, own].shape))
            effects = self.mean[own] - np.tensordot(moved(k), self.follows[own], (1, 2)) + noise
            offsets[:, own] = effects / spreads[:, None, None]
        return spreads, offsets

    def blocks(self) -> list[tuple[int, slice]]:
        """Each site that has groups, and which they are."""
        found = np.unique(self.site, return_index=True, return_counts=True)
        return [(k, slice(i, i + n)) for k, i, n in zip(*found, strict=True)]


@dataclass(frozen=True)
class GroupLikelihood:
    """``cross`` is the information between each group's intercepts and the coefficients."""

    before: GroupEffects
    cross: np.ndarray
    gradient: np.ndarray
    covariance: np.ndarray

    def integrated(self, quadratic: Quadratic) -> Quadratic:
        information, gradient = quadratic.information.copy(), quadratic.gradient.copy()
        follows, size = self.covariance @ self.cross, gradient.shape[1]
        for k, own in self.before.blocks():
            flat = follows[own].reshape(-1, size)
            information[k] -= flat.T @ self.cross[own].reshape(-1, size)
            gradient[k] -= self.gradient[own].ravel() @ flat
        return Quadratic(information, gradient, quadratic.point)

    def updated(self, moved: np.ndarray, covariance: np.ndarray, share: float) -> GroupEffects:
        """Follow the sites' ``moved`` coefficients, and take a scoring step for the spread."""
        before, follows = self.before, self.covariance @ self.cross
        step = share * np.matvec(self.covariance, self.gradient)
        mean = before.mean + step - np.matvec(follows, moved[before.site])
        variance = self.covariance.diagonal(0, 1, 2).copy()
        for k, own in before.blocks():
            variance[own] += np.vecdot(follows[own] @ covariance[k], follows[own])
        square, learnt = (mean / before.spread) ** 2, 1 - variance / before.spread**2
        centre, width = before.prior
        slope = (square - learnt).sum() - (np.log(before.spread) - centre) / width**2
        precision = (np.maximum(learnt, 0) * (learnt + square)).sum() + width**-2
        spread = before.spread * np.exp(share * np.clip(slope / precision, -0.7, 0.7))
        return replace(
            before,
            spread=float(spread),
            precision=float(precision),
            mean=mean,
            covariance=self.covariance,
            follows=follows,
        )
