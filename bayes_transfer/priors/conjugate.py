"""The normal-inverse-Wishart hyperprior, and its normal-inverse-gamma forms for simple covariances.

Variances come in *blocks*: one covariance matrix of all features ("full"), one variance per
feature ("diagonal"), or one variance that all features share ("isotropic").
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from bayes_transfer.inference.deferred import pm, pt

COVARIANCES = ("isotropic", "diagonal", "full")
# A feature that is constant among the base weights keeps this share of the mean variance.
VARIANCE_FLOOR = 1e-6


@dataclass(frozen=True)
class Conjugate:
    """The hyperprior::

        covariance ~ InverseWishart(degrees + block size - 1, scatter * I)
        mean       ~ Normal(centre, covariance / mean_weight)

    On a block of size one, that is InverseGamma(degrees / 2, scatter / 2).
    """

    centre: np.ndarray
    mean_weight: float
    degrees: float = field(metadata={"stored": "freedom"})
    scatter: float

    def update(
        self, weights: np.ndarray, shares: np.ndarray, covariance: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's centre and scatter, after rows that count by their ``shares``."""
        count = shares.sum()
        centre = (self.mean_weight * self.centre + shares @ weights) / (self.mean_weight + count)
        rows = np.vstack([weights, self.centre]) - centre
        scatter = block_scatter(rows * np.sqrt([*shares, self.mean_weight])[:, None], covariance)
        return centre, scatter + self.scatter * (np.eye(len(centre)) if scatter.ndim == 2 else 1)

    def mode_divisor(self, count: float, width: int, covariance: str) -> float:
        """The posterior scatter over this is the covariance at the joint mode with the mean."""
        if covariance == "isotropic":
            return self.degrees + (count + 1) * width + 2
        return self.degrees + count + (2 * width + 1 if covariance == "full" else 3)


def block_scatter(rows: np.ndarray, covariance: str) -> np.ndarray:
    """Sums of squares and products: a matrix if it is full, else one number per feature."""
    if covariance == "full":
        return rows.T @ rows
    squares = np.square(rows).sum(axis=0)
    return squares if covariance == "diagonal" else np.full(len(squares), squares.sum())


def factor_of(variance: np.ndarray) -> np.ndarray:
    """The square root: standard deviations of a vector, or the Cholesky factor of a matrix."""
    if variance.ndim == 1:
        return np.sqrt(np.maximum(variance, VARIANCE_FLOOR * variance.mean()))
    return np.linalg.cholesky(variance)


def gaussian(
    hyperprior: Conjugate | None,
    covariance: str,
    mean: np.ndarray,
    factor: np.ndarray,
    tag: str = "",
) -> pt.TensorVariable:
    """Add one Gaussian's parameters to the current model, and return the distribution of a row.

    They start from ``mean`` and ``factor``. Without a ``hyperprior`` they are flat.
    """
    width, name, h = len(mean), f"mean{tag}", hyperprior
    if covariance == "full":
        if h is None:
            lower = np.tril_indices(width)
            packed = pm.Flat(f"cholesky{tag}", shape=len(lower[0]), initval=factor[lower])
            centre = pm.Flat(name, dims="feature", initval=mean)
            return pm.MvNormal.dist(centre, chol=pm.math.expand_packed_triangular(width, packed))
        precision = pm.Wishart(
            f"precision{tag}",
            nu=int(h.degrees) + width - 1,
            V=np.eye(width) / h.scatter,
            initval=np.linalg.inv(factor @ factor.T),
        )
        centre = pm.MvNormal(
            name, h.centre, tau=h.mean_weight * precision, dims="feature", initval=mean
        )
        return pm.MvNormal.dist(centre, tau=precision)
    diagonal = covariance == "diagonal"
    options = {
        "dims": "feature" if diagonal else None,
        "initval": factor**2 if diagonal else factor[0] ** 2,
    }
    if h is None:
        variance = pm.HalfFlat(f"variance{tag}", **options)
        centre = pm.Flat(name, dims="feature", initval=mean)
    else:
        variance = pm.InverseGamma(f"variance{tag}", h.degrees / 2, h.scatter / 2, **options)
        spread = pt.sqrt(variance / h.mean_weight)
        centre = pm.Normal(name, h.centre, spread, dims="feature", initval=mean)
    return pm.Normal.dist(centre, pt.sqrt(variance))
