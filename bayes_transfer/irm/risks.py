"""Each environment's mean squared error, as a function of linear coefficients."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_transfer.data.tables.moments import RANK_TOLERANCE, Moments

_RIDGE = 1e-9


@dataclass(frozen=True)
class Risks:
    """Means of ``x x'``, ``x y`` and ``y^2``, and the count of rows, with environments first."""

    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray
    count: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, environment: np.ndarray) -> Risks:
        moments = Moments.of(X, y, environment, environment.max() + 1)
        means = moments.gram / moments.count[:, None, None]
        return cls(means[:, :-1, :-1], means[:, :-1, -1], means[:, -1, -1], moments.count)

    def __call__(self, w: np.ndarray) -> np.ndarray:
        """Per environment, at one ``w`` or at one for each."""
        return np.vecdot(w, np.matvec(self.xx, w) - 2 * self.xy) + self.yy

    def gradients(self, w: np.ndarray) -> np.ndarray:
        return 2 * (self.xx @ w - self.xy)

    def whitened(self) -> tuple[Risks, np.ndarray]:
        """The same in a basis where the average ``xx`` is the identity, and that basis.

        Directions in which no row varies are left out.
        """
        variance, axes = np.linalg.eigh(self.xx.mean(axis=0))
        spanned = variance > RANK_TOLERANCE**2 * variance[-1]
        basis = axes[:, spanned] / np.sqrt(variance[spanned])
        xx = basis.T @ self.xx @ basis + _RIDGE * np.eye(basis.shape[1])
        return Risks(xx, self.xy @ basis, self.yy + _RIDGE, self.count), basis

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.xx)

    @cached_property
    def own(self) -> np.ndarray:
        """Each environment's own least-squares coefficients."""
        return np.linalg.solve(self.xx, self.xy[..., None])[..., 0]
