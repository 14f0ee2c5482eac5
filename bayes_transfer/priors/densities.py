"""The densities that a fitted prior can have. Each is that of one vector of weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from scipy import linalg, special, stats

from bayes_transfer.inference.deferred import pm, pt


class Density(Protocol):
    """The distribution of one class's weights: p(w | base weights), equation (4.9)."""

    @property
    def row(self) -> pt.TensorVariable:
        """The same distribution as a PyMC ``.dist``."""

    @property
    def factor(self) -> np.ndarray:
        """The Cholesky factor of its covariance up to a constant; a vector if that is diagonal."""

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        """The log density of each row of ``weights`` (class, feature)."""

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws, as (class, feature)."""


@dataclass(frozen=True)
class Independent:
    """Each feature has a distribution of its own, from one location-scale family."""

    location: np.ndarray
    scale: np.ndarray

    @property
    def factor(self) -> np.ndarray:
        return self.scale


class Laplace(Independent):
    @property
    def row(self) -> pt.TensorVariable:
        return pm.Laplace.dist(self.location, self.scale)

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return -(np.abs(weights - self.location) / self.scale + np.log(2 * self.scale)).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(self.location, self.scale, (classes, len(self.scale)))


@dataclass(frozen=True)
class DiagonalStudent(Independent):
    degrees: float = field(metadata={"stored": "freedom"})

    @property
    def row(self) -> pt.TensorVariable:
        return pm.StudentT.dist(self.degrees, mu=self.location, sigma=self.scale)

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        return stats.t.logpdf(weights, self.degrees, self.location, self.scale).sum(axis=1)

    def sample(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        return self.location + self.scale * rng.standard_t(self.degrees, (classes, len(self.scale)))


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
    def row(self) -> pt.TensorVariable:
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
            noise[chosen == k] = times_factor(noise[chosen == k], self.factors[k].T)
        return self.means[chosen] + noise


def log_kernel(squared: np.ndarray, width: int, degrees: float) -> np.ndarray:
    """The log density of a standard normal or Student-t vector, given its squared length."""
    if np.isinf(degrees):
        return -(squared + width * np.log(2 * np.pi)) / 2
    constant = special.gammaln((degrees + width) / 2) - special.gammaln(degrees / 2)
    spread = width * np.log(np.pi * degrees) + (degrees + width) * np.log1p(squared / degrees)
    return constant - spread / 2


def times_factor(rows: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """``rows @ factor``, where a vector stands for a diagonal matrix."""
    return rows * factor if factor.ndim == 1 else rows @ factor


def add_rows(
    name: str, row: pt.TensorVariable, dims: tuple[str, str], observed: np.ndarray | None = None
) -> pt.TensorVariable:
    """Add to the current model a matrix whose rows are independent draws of ``row``."""
    model = pm.modelcontext(None)
    count = len(model.coords[dims[0]])
    rows = pm.distributions.shape_utils.change_dist_size(row, count, expand=True)
    return model.register_rv(rows, name, observed=observed, dims=dims)
