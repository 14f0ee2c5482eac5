"""Robust regression: least squares for the environment that fares worst."""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

from bayes_transfer.irm.risks import Risks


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
