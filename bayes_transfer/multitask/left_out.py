"""Each checked row predicted without itself: with borrowing, and from its own task alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_transfer.multitask.likelihood import Measurements
from bayes_transfer.multitask.patterns import Completion
from bayes_transfer.multitask.posterior import Posterior

_DRAWS = 500
_PENALTIES = np.logspace(-3, 3, 13)
_LEAST_OWN_ROWS = 3


@dataclass(frozen=True)
class LeftOut:
    """For each row, in units of the noise.

    Attributes
    ----------
    residual, own_residual : under the model, and under a ridge regression of its task's other rows
    rank : the predictive probability of a smaller target
    log_density : the log predictive density
    """

    residual: np.ndarray
    own_residual: np.ndarray
    rank: np.ndarray
    log_density: np.ndarray

    @classmethod
    def of(cls, rows: Completion, weight: np.ndarray, posterior: Posterior) -> LeftOut:
        """``weight`` is that of each pattern in the likelihood."""
        owner, posterior = rows.patterns.owner, posterior.thinned(_DRAWS)
        task, found = rows.patterns.task[owner], np.empty((4, len(owner)))
        for k in np.unique(task):
            own = task == k
            given = (rows.filled[own, :-1], rows.filled[own, -1], weight[owner[own]])
            found[[0, 2, 3], np.flatnonzero(own)[:, None]] = _borrowing(posterior, k, *given)
            found[1, own] = _alone(posterior.spectra[0].seen, k, *given)
        return cls(*found)


def _borrowing(
    posterior: Posterior, task: int, x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """A row is taken out of its task's coefficients exactly, and out of the rest by reweighting.

    The rest hardly depends on any one row, so this holds up in tasks too small for PSIS.
    """
    mean, deviation = posterior.conditional(task)
    unsure = np.empty((len(x), len(mean)))
    for position, spectrum in enumerate(posterior.spectra):
        own = posterior.draws["set"] == position
        unsure[:, own] = (x @ spectrum.basis[task]) ** 2 @ deviation[own].T ** 2
    noise = posterior.spectra[0].deviation(task, posterior.draws["task_noise"][:, task])
    variance = noise**2 / weight[:, None]
    kept = np.maximum(1 - unsure / variance, 1e-9)
    residual, spread = (y[:, None] - x @ mean.T) / kept, np.sqrt(variance / kept)
    surprise = (residual / spread) ** 2 / 2 + np.log(spread * np.sqrt(2 * np.pi))
    shares = special.softmax(surprise, axis=1)
    return np.c_[
        np.vecdot(shares, residual),
        np.vecdot(shares, special.ndtr(residual / spread)),
        np.log(len(mean)) - special.logsumexp(surprise, axis=1),
    ]


def _alone(
    seen: Measurements, task: int, x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """The penalty is the best one for these residuals, which flatters them a little."""
    if len(y) < _LEAST_OWN_ROWS:
        return np.full(len(y), np.nan)
    rows, slopes = seen.rows[task], np.diag(np.arange(x.shape[1]) > 0)
    options = []
    for penalty in _PENALTIES:
        pull = np.linalg.solve(rows.T @ rows + penalty * slopes, x.T).T
        kept = np.maximum(1 - weight * np.vecdot(pull, x), 1e-9)
        options.append((y - pull @ (seen.values[task] @ rows)) / kept)
    return min(options, key=lambda residual: residual @ residual)
