"""Each environment's mean squared error as a function of linear coefficients, and its minimax."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

from bayes_transfer.data.tables.moments import RANK_TOLERANCE, Moments

# Added to the whitened moments, so that each environment's are invertible.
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
        """Each environment's risk, at one ``w`` for all or at one ``w`` for each."""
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


def minimax(risks: Risks, baselines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``w`` that minimises ``max(risks(w) - baselines)``, and its mixture of environments.

    The maximum is approached through ever sharper soft maxima. Their gradient is that of a mixture
    of the risks with softmax weights, so the weights are the Karush-Kuhn-Tucker multipliers.
    """

    def value(w: np.ndarray, sharpness: float) -> tuple[float, np.ndarray]:
        excess = sharpness * (risks(w) - baselines)
        return special.logsumexp(excess) / sharpness, special.softmax(excess) @ risks.gradients(w)

    def hessian(w: np.ndarray, sharpness: float) -> np.ndarray:
        weights, gradients = special.softmax(sharpness * (risks(w) - baselines)), risks.gradients(w)
        gradients -= weights @ gradients
        return (
            2 * np.tensordot(weights, risks.xx, 1) + sharpness * gradients.T * weights @ gradients
        )

    w, scale = risks.xy.mean(axis=0), 1.0
    for sharpness in 10.0 ** np.arange(7):
        scale = sharpness / max(risks(w).max(), 1e-6)
        options = {"gtol": 1e-10}
        w = optimize.minimize(value, w, (scale,), "trust-exact", True, hessian, options=options).x
    return w, special.softmax(scale * (risks(w) - baselines))
