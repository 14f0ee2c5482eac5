"""Gaussians, their mixtures and the multivariate t: the priors under which a task reduces exactly.

The likelihood sees a class's weights only through the span of the labelled rows. Their projection
on it has a prior of the same family, so only that is sampled. The rest is drawn afterwards from
its prior given the projection.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, special

from bayes_transfer.fewshot.weights import models
from bayes_transfer.fewshot.weights.densities import Problem, Rows, reduced_data, with_rivals
from bayes_transfer.inference.deferred import pm

_PEAKS_CLIMBED = 3


@dataclass(frozen=True)
class Elliptical:
    """A mixture of Gaussians or, with finite ``degrees``, one multivariate Student-t.

    Attributes
    ----------
    log_proportions : (Gaussian,)
    means : (Gaussian, feature)
    factors : standard deviations (Gaussian, feature), or Cholesky factors with one more axis
    """

    log_proportions: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    degrees: float = field(default=np.inf, metadata={"stored": "freedom"})

    @property
    def build(self) -> Callable[..., pm.Model]:
        if len(self.means) > 1:
            return models.mixture_model
        return models.student_model if np.isfinite(self.degrees) else models.gaussian_model

    @property
    def row(self) -> Any:
        factors = self.factors if self.factors.ndim == 3 else map(np.diag, self.factors)
        pairs = list(zip(self.means, factors, strict=True))
        if len(pairs) > 1:
            parts = [pm.MvNormal.dist(mean, chol=factor) for mean, factor in pairs]
            return pm.Mixture.dist(special.softmax(self.log_proportions), parts)
        if np.isfinite(self.degrees):
            return pm.MvStudentT.dist(self.degrees, mu=pairs[0][0], chol=pairs[0][1])
        if self.factors.ndim == 3:
            return pm.MvNormal.dist(pairs[0][0], chol=pairs[0][1])
        return pm.Normal.dist(self.means[0], self.factors[0])

    @property
    def factor(self) -> np.ndarray:
        """For a mixture, that of the mean covariance within its Gaussians."""
        shares = special.softmax(self.log_proportions)
        if self.factors.ndim == 2:
            return np.sqrt(shares @ self.factors**2)
        return np.linalg.cholesky(np.tensordot(shares, self.factors @ self.factors.mT, 1))

    @property
    def log_volumes(self) -> np.ndarray:
        """The log determinant of each factor."""
        full = self.factors.ndim == 3
        return np.log(self.factors.diagonal(0, 1, 2) if full else self.factors).sum(axis=1)

    def times_factor(self, rows: np.ndarray, k: int = 0, transposed: bool = False) -> np.ndarray:
        """``rows @ factor``, for Gaussian ``k``."""
        factor = self.factors[k]
        return rows * factor if factor.ndim == 1 else rows @ (factor.T if transposed else factor)

    def squared_distances(self, weights: np.ndarray) -> np.ndarray:
        """(class, Gaussian): Mahalanobis distances, squared."""
        white = (
            (weights - mean) / factor
            if factor.ndim == 1
            else linalg.solve_triangular(factor, (weights - mean).T, lower=True).T
            for mean, factor in zip(self.means, self.factors, strict=True)
        )
        return np.column_stack([np.vecdot(rows, rows) for rows in white])

    def log_joint(self, weights: np.ndarray) -> np.ndarray:
        """(class, Gaussian): the log density of each row together with each assignment."""
        kernel = log_kernel(self.squared_distances(weights), self.means.shape[1], self.degrees)
        return self.log_proportions - self.log_volumes + kernel

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return special.logsumexp(self.log_joint(weights), axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(len(self.means), classes, p=special.softmax(self.log_proportions))
        noise = rng.normal(size=(classes, self.means.shape[1]))
        if np.isfinite(self.degrees):
            noise *= np.sqrt(self.degrees / rng.chisquare(self.degrees, (classes, 1)))
        for k in np.unique(chosen):
            noise[chosen == k] = self.times_factor(noise[chosen == k], k, transposed=True)
        return self.means[chosen] + noise

    def pose(self, rows: Rows, point: bool) -> Problem:
        gaussians, width = self.means.shape
        shares = special.softmax(self.log_proportions)
        centre = shares @ self.means
        basis = linalg.svd(rows["design"], full_matrices=False)[2]
        roots = (self.times_factor(basis, k) for k in range(gaussians))
        covariances = np.stack([root @ root.T for root in roots])
        # Coordinates in which the average Gaussian is white and the design's columns orthogonal.
        average = np.linalg.cholesky(np.tensordot(shares, covariances, 1))
        design = rows["design"] @ basis.T @ average
        rotation = linalg.svd(design, full_matrices=False)[2]
        change = rotation @ np.linalg.inv(average)
        design, projection = design @ rotation.T, change @ basis
        factors = np.linalg.cholesky(change @ covariances @ change.T)
        seen = replace(self, means=(self.means - centre) @ projection.T, factors=factors)

        if point:
            # At the mode the unseen part sits at its peak, instead of being integrated out.
            heights = seen.log_proportions + seen.log_volumes - self.log_volumes
            seen = replace(seen, log_proportions=special.log_softmax(heights))
            if np.isfinite(self.degrees):
                seen = replace(seen, degrees=self.degrees + width - len(basis))
                shrink = np.sqrt(self.degrees / seen.degrees)
                design, projection = design * shrink, projection / shrink
        data = reduced_data(rows, design, centre)
        weights = partial(self._complete, seen, projection, centre, point)
        if np.isfinite(seen.degrees):
            data["degrees"] = np.array(seen.degrees)
        if gaussians == 1:
            return Problem(data, weights)
        data |= {
            "log_proportions": seen.log_proportions,
            "means": seen.means,
            "whiteners": np.tril(np.linalg.inv(factors)),
            "factors": factors,
        }
        return Problem(data, weights, models.jump_between_modes, _starts(seen, data, rows))

    def _complete(
        self,
        seen: Elliptical,
        projection: np.ndarray,
        centre: np.ndarray,
        point: bool,
        standard: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Weights given that ``projection @ (weights - centre) = standard``, by Matheron's rule."""
        rows = standard.reshape(-1, len(projection)).astype(float)
        odds = seen.log_joint(rows)
        chosen = (odds if point else odds + rng.gumbel(size=odds.shape)).argmax(axis=1)
        weights = np.zeros((len(rows), len(centre)))
        if not point:
            rng.standard_normal(out=weights)
            if np.isfinite(self.degrees):
                chi_square = rng.chisquare(self.degrees + len(projection), (len(rows), 1))
                weights *= np.sqrt((self.degrees + seen.squared_distances(rows)) / chi_square)
        for k in np.unique(chosen):
            own, root = chosen == k, self.times_factor(projection, k)
            gap = rows[own] - projection @ (self.means[k] - centre) - weights[own] @ root.T
            white = weights[own] + gap @ linalg.solve(root @ root.T, root, assume_a="pos")
            weights[own] = self.means[k] + self.times_factor(white, k, transposed=True)
        return weights.reshape(*standard.shape[:2], -1)


def log_kernel(squared: np.ndarray, width: int, degrees: float) -> np.ndarray:
    """The log density of a standard normal or Student-t vector, given its squared length."""
    if np.isinf(degrees):
        return -(squared + width * np.log(2 * np.pi)) / 2
    constant = special.gammaln((degrees + width) / 2) - special.gammaln(degrees / 2)
    spread = width * np.log(np.pi * degrees) + (degrees + width) * np.log1p(squared / degrees)
    return constant - spread / 2


def _starts(seen: Elliptical, data: dict[str, np.ndarray], rows: Rows) -> list[np.ndarray]:
    """All classes on each of the highest peaks; and each on the peak that its examples favour."""
    classes = len(data["offsets"])
    heights = seen.log_proportions - seen.log_volumes
    probabilities = special.softmax(with_rivals(data["offsets"], rows).T, axis=1)
    residuals = (rows["labels"][:, None] == np.arange(classes)) - probabilities[:, :classes]
    favoured = (heights + residuals.T @ data["design"] @ seen.means.T).argmax(axis=1)
    shared = [np.full(classes, k) for k in np.argsort(-heights)[:_PEAKS_CLIMBED]]
    return [seen.means[assignment].ravel() for assignment in (favoured, *shared)]
