"""The posterior given the hyperparameters, and their own, when the likelihood is Gaussian.

Each site's offsets are integrated out, and then the common coefficients. Both steps are Schur
complements, so their cost does not depend on the number of rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from bayes_transfer.regression.model.hierarchy import LEAST_DISTANCE, Hierarchy

# In prior widths: far beyond any posterior, but short of overflow.
FURTHEST = 9.0
# Up to this size, inverting many matrices together is quicker than a loop over LAPACK.
_SMALL = 8


@dataclass(frozen=True)
class Quadratic:
    """Each site's log likelihood: ``gradient . d - d' information d / 2``, at ``point + d``."""

    information: np.ndarray
    gradient: np.ndarray
    point: np.ndarray

    @classmethod
    def of_rows(cls, rows: np.ndarray, point: np.ndarray) -> Quadratic:
        """That of `Regression.earlier_rows`."""
        x, first = rows[:, :-1], np.arange(len(point))[:, None] == 0
        return cls(first[..., None] * (x.T @ x), first * ((rows[:, -1] - x @ point[0]) @ x), point)

    def __add__(self, other: Quadratic) -> Quadratic:
        """Add the likelihood of other rows, expanded about the same point."""
        information = self.information + other.information
        return Quadratic(information, self.gradient + other.gradient, self.point)


class Marginal:
    """A hierarchy with a likelihood. The last column of its matrices holds their linear terms."""

    def __init__(self, hierarchy: Hierarchy, quadratic: Quadratic) -> None:
        self.hierarchy, self.quadratic = hierarchy, quadratic
        information, loadings = quadratic.information, hierarchy.loadings
        self.sites, size = quadratic.point.shape
        none = np.zeros((self.sites, 1, loadings.shape[1]))
        self.base = hierarchy.by_site(hierarchy.mean[None], none)[:, 0]
        shift = quadratic.gradient + np.matvec(information, quadratic.point - self.base)
        self.within = loadings @ information @ loadings.mT
        mapping = hierarchy.mapping
        both = np.dstack([information if mapping is None else information @ mapping, shift])
        self.cross = loadings @ both
        self.by_site = both if mapping is None else mapping.mT @ both
        self.total = self.by_site.sum(axis=0)
        if hierarchy.root is not None:  # The prior's precision, beyond what `Conditional` adds.
            precision = hierarchy.whitener.T @ hierarchy.whitener
            self.total[:, :-1] += precision - np.diag(hierarchy.deviation**-2)
        self.mapping = np.eye(size) if mapping is None else mapping

    def at(self, positions: np.ndarray) -> Conditional:
        """Condition on each row of ``positions``."""
        return Conditional(self, positions)

    def mode(self, position: np.ndarray, steps: int = 50, tolerance: float = 1e-3) -> Conditional:
        """Find the hyperparameters' mode by Fisher scoring, with step halving."""
        here = self.at(position[None])
        for _ in range(steps):
            step = np.linalg.solve(here.curvature(), here.gradient[0])
            if step @ here.gradient[0] < tolerance:
                break
            step /= max(np.abs(step).max(), 1)
            for _ in range(6):
                there = self.at((here.positions + step).clip(-FURTHEST, FURTHEST))
                if there.value[0] >= here.value[0]:
                    break
                step /= 2
            else:
                break
            here = there
        return here


class Conditional:
    """The Gaussian posterior of all coefficients, at several positions of the hyperparameters.

    ``value`` is each position's log posterior, and ``common`` the common coefficients' mean less
    their prior mean. Methods without a leading axis are for a single position.
    """

    def __init__(self, marginal: Marginal, positions: np.ndarray) -> None:
        self.marginal, self.positions = marginal, positions
        self.logs, self._slopes = marginal.hierarchy.logs(positions)
        self.deviation, self.scale = deviation, scale = marginal.hierarchy.scales(self.logs)
        count, size = deviation.shape
        within = marginal.within * (scale[..., None] * scale[..., None, :])
        self._white = _inverse_root(within + np.eye(scale.shape[-1]))
        self._seen = (self._white * scale[..., None, :]) @ marginal.cross
        flat = self._seen.reshape(count, -1, size + 1)
        self.equations = marginal.total - (flat.mT @ flat)[:, :-1]
        self.equations[:, np.arange(size), np.arange(size)] += deviation**-2
        self.root = _inverse_root(self.equations[..., :-1])
        white = np.matvec(self.root, self.equations[..., -1])
        self.common = np.vecmat(white, self.root)
        squares = (white**2).sum(1) + (flat[..., -1] ** 2).sum(1) - (positions**2).sum(1)
        self.value = (
            np.log(self._white.diagonal(0, -2, -1)).sum(axis=(1, 2))
            + np.log(self.root.diagonal(0, -2, -1) / deviation).sum(axis=1)
            + squares / 2
        )

    @cached_property
    def _offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Their mean, and how they follow the whitened common coefficients."""
        pull = self._white.mT @ self._seen
        mean = pull[..., -1] - np.matvec(pull[..., :-1], self.common[:, None])
        flat = pull.reshape(len(pull), -1, pull.shape[-1])[..., :-1]
        return mean, -(flat @ self.root.mT).reshape(*mean.shape, self.common.shape[1])

    @cached_property
    def _moments(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The squared means and the variances of the standardised coefficients and offsets."""
        mean, follows = self._offsets
        own = np.einsum("...ij,...ij->...j", self._white, self._white)
        common = np.einsum("cij,cij->cj", self.root, self.root) / self.deviation**2
        return [
            ((self.common / self.deviation) ** 2, common),
            (mean**2, own + np.vecdot(follows, follows)),
        ]

    @cached_property
    def gradient(self) -> np.ndarray:
        hierarchy = self.marginal.hierarchy
        common, offsets = (square + variance - 1 for square, variance in self._moments)
        by_log = common @ hierarchy.incidence[0] + offsets.sum(axis=1) @ hierarchy.incidence[1]
        if (places := hierarchy.variables.get("departure")) is not None:
            by_log[:, places] += offsets @ hierarchy.distant * self._elasticity(places)
        return by_log * self._slopes - self.positions

    def curvature(self) -> np.ndarray:
        """The mean of the observed and the expected information, without their cross terms."""
        hierarchy, (by_common, by_component) = (h := self.marginal.hierarchy), h.incidence
        common, offsets = (
            np.maximum(1 - variance[0], 0) * (1 - variance[0] + square[0])
            for square, variance in self._moments
        )
        total = by_common.T * common @ by_common + by_component.T * offsets.sum(0) @ by_component
        if (places := hierarchy.variables.get("departure")) is not None:
            (elasticity,) = self._elasticity(places)
            weighted = offsets * hierarchy.distant * elasticity[:, None]
            total[places] += weighted @ by_component
            total[:, places] += (weighted @ by_component).T
            total[places, places] += weighted.sum(axis=1) * elasticity
        return total * np.outer(self._slopes.ravel(), self._slopes.ravel()) + np.eye(len(total))

    def sites(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each site's mean, its covariance given the common part, and a root of the rest."""
        marginal, (mean, follows) = self.marginal, self._offsets
        loadings = self.scale[0][..., None] * marginal.hierarchy.loadings
        own = self._white[0] @ loadings
        centre = marginal.base + marginal.mapping @ self.common[0] + np.vecmat(mean[0], loadings)
        return centre, own.mT @ own, marginal.mapping @ self.root[0].T + loadings.mT @ follows[0]

    def without_each_site(self) -> np.ndarray:
        """How the common coefficients' mean moves if one site's rows are left out."""
        seen = self._seen[0]
        rest = self.equations - (self.marginal.by_site - (seen.mT @ seen)[:, :-1])
        return np.linalg.solve(rest[..., :-1], rest[..., -1:])[..., 0] - self.common

    def draw(self, common: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The common coefficients and the scaled offsets, given standard normal draws for each."""
        mean, follows = self._offsets
        offsets = mean + np.matvec(follows, common[:, None]) + np.vecmat(own, self._white)
        centre = self.marginal.hierarchy.mean + self.common
        return centre + np.vecmat(common, self.root), self.scale * offsets

    def _elasticity(self, places: np.ndarray) -> np.ndarray:
        """The derivative of each site's log distance with respect to its log departure."""
        return 1 / (1 + LEAST_DISTANCE * np.exp(-self.logs[:, places]))


def _inverse_root(matrices: np.ndarray) -> np.ndarray:
    """The inverses of the lower Cholesky factors."""
    roots = np.ascontiguousarray(np.linalg.cholesky(matrices))
    if not roots.size:
        return roots
    flat = roots.reshape(-1, size := roots.shape[-1], size)
    if size <= _SMALL and len(flat) > size**2:  # Forward substitution, in all of them at once.
        lower, inverse = flat.transpose(1, 2, 0).copy(), np.zeros((size, size, len(flat)))
        for i in range(size):
            inverse[i, i] = 1 / lower[i, i]
            inverse[i, :i] = np.einsum("kb,kjb->jb", lower[i, :i], inverse[:i, :i]) / -lower[i, i]
        flat[:] = inverse.transpose(2, 0, 1)
        return roots
    for root in flat:
        lapack.dtrtri(root.T, 0, 0, 1)  # In place, as an upper triangle in Fortran's order.
    return roots
