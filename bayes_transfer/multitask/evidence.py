"""A hierarchical regression with its coefficients integrated out, and the spreads that suit it.

The target is in units of a typical task's noise, and the terms are standardised.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from bayes_transfer.multitask.likelihood import Estimate, Measurements

# The median and the width of log-normal priors.
NOISE = (1.0, 1.0)
NOISE_SPREAD = (0.25, 0.8)
DEPARTURE = (0.5, 1.1)
_INTERCEPT_SPREAD = (0.35, 1.4)
_SLOPE_SPREAD = (0.08, 1.0)
_PREDICTOR_WIDTH = 1.0
_GAIN = (0.12, 1.0)
_FREEDOM = (0.3, 1.0)
# First guesses at the common coefficients, as shares of the target's deviation.
_INTERCEPT_SIZE = 2.5
_SLOPE_SIZE = 0.3
# Added to the log-normal, so that a task can stray far from the others, but not cling to them.
LEAST_DEPARTURE = 0.5
# In prior widths: far beyond any optimum, but short of overflow in a line search.
_FURTHEST = 9.0
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Prior:
    """``common ~ Normal(0, size)``, and each task's ``b ~ Normal(mapping common, covariance)``.

    ``size`` is a covariance too.
    """

    size: np.ndarray
    mapping: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True)
class Priors:
    """The `Prior` of each set, stacked, and its probability apart from the evidence for it."""

    size: np.ndarray
    mapping: np.ndarray
    covariance: np.ndarray
    probability: np.ndarray


@dataclass(frozen=True)
class Tuned:
    """A prior, and the posterior under it.

    Attributes
    ----------
    spread : multiplies each task's deviations
    evidence : the log joint density of the targets with the best ``spread`` and noise
    log_prior : of the position in the `Shape` that gave ``prior``
    """

    prior: Prior
    spread: np.ndarray
    common: np.ndarray
    estimate: Estimate
    evidence: float
    log_prior: float


class Marginal:
    """The log evidence of measurements under a prior, its gradients, and the posterior."""

    def __init__(self, seen: Measurements, prior: Prior, noise: np.ndarray) -> None:
        self.prior, self.noise, self.seen = prior, noise, seen
        width = seen.values.shape[1]
        variance = seen.rows @ prior.covariance @ seen.rows.mT
        self._variances = of_values, of_squares = seen.variances(noise)
        variance += (of_values + 1e-13 * variance.trace(0, 1, 2))[:, None, None] * np.eye(width)
        self._white = np.linalg.inv(np.linalg.cholesky(variance))
        self._rows = self._white @ seen.rows
        design, values = self._rows @ prior.mapping, np.matvec(self._white, seen.values)
        flat = design.reshape(-1, width)
        white = np.linalg.inv(np.linalg.cholesky(prior.size))
        root = np.linalg.inv(np.linalg.cholesky(flat.T @ flat + white.T @ white)).T
        self.common, self._root = root @ (values.ravel() @ flat @ root), root
        # What is left of the whitened values, beside the directions in which that is uncertain.
        self._left = np.dstack([values - design @ self.common, design @ root])
        self._unused = width - seen.rank
        self.value = float(
            np.log(self._white.diagonal(0, 1, 2)).sum()
            + np.log(root.diagonal() * white.diagonal()).sum()
            + (self._unused @ np.log(of_values) - seen.spare @ np.log(of_squares)) / 2
            - ((self._left[..., 0] ** 2).sum() + ((white @ self.common) ** 2).sum()) / 2
            - seen.squares @ (1 / of_squares) / 2
        )

    def by_covariance(self) -> np.ndarray:
        """The gradient in each task's prior covariance."""
        pull = self._rows.mT @ self._left
        return (pull @ pull.mT - self._rows.mT @ self._rows) / 2

    def by_log_noise(self) -> np.ndarray:
        pull = ((self._white.mT @ self._left) ** 2).sum(axis=(1, 2))
        seen, (of_values, of_squares) = self.seen, self._variances
        by_values = pull - (self._white**2).sum(axis=(1, 2)) + self._unused / of_values
        by_squares = (seen.squares / of_squares - seen.spare) / of_squares
        return self.noise**2 * (seen.share * [by_values, by_squares]).sum(axis=0)

    def common_squares(self) -> np.ndarray:
        """The posterior mean square of each common coefficient."""
        return self.common**2 + (self._root**2).sum(axis=1)

    def estimate(self) -> Estimate:
        """The posterior of each task's coefficients."""
        gain = self.prior.covariance @ self._rows.mT
        mean = self.prior.mapping @ self.common + np.matvec(gain, self._left[..., 0])
        inherited = self.prior.mapping @ self._root - gain @ self._left[..., 1:]
        own = self.prior.covariance - gain @ gain.mT
        return Estimate(mean, own + inherited @ inherited.mT, self.noise)


@dataclass(frozen=True)
class Shape:
    """A family of priors, whose covariance is a sum of four parts::

        diag(spreads²) + gain² trend trend' + freedom² private + known

    The intercept and each predictor have a spread, the predictors' being drawn around a common one.
    The gain lets all of a task's effects be stronger or weaker together.

    Attributes
    ----------
    owner : the predictor of each term, counted from 0
    size, mapping : as in `Prior`
    trend : for each task, a first estimate of the slopes that it would have if typical
    private, known : for each task; what an invariant set adds
    """

    owner: np.ndarray
    size: np.ndarray
    mapping: np.ndarray
    trend: np.ndarray
    private: np.ndarray
    known: np.ndarray

    @classmethod
    def exchangeable(cls, seen: Measurements, owner: np.ndarray, scale: float) -> Shape:
        """All tasks vary around the common coefficients. ``scale`` is the target's deviation."""
        same = np.broadcast_to(np.eye(len(owner) + 1), seen.rows.shape)
        owner, none = np.unique(owner, return_inverse=True)[1], np.zeros(same.shape)
        return cls(owner, none[0], same, none[:, 0], none, none).along(seen, scale)

    def along(self, seen: Measurements, scale: float) -> Shape:
        """With the size and the trend from a first estimate of the common coefficients."""
        variances = (scale * np.r_[_INTERCEPT_SIZE, np.full(len(self.owner), _SLOPE_SIZE)]) ** 2
        guess, noise = (scale * _SLOPE_SIZE) ** 2, np.exp(_own_log_noise(seen))
        prior = replace(self, trend=0 * self.trend).prior(np.zeros(self.free))
        for _ in range(4):
            first = Marginal(seen, replace(prior, size=np.diag(variances)), noise)
            variances[1:] = (first.common_squares()[1:].sum() + guess) / len(variances)
        slopes = np.r_[0, first.common[1:]]
        # The trend was fitted to the data. Were it open to the gain but not to the common
        # coefficients, a lone large task would keep as its own what it should share.
        size = np.diag(variances) + np.outer(slopes, slopes)
        return replace(self, size=size, trend=self.mapping @ slopes)

    @property
    def free(self) -> int:
        """The length of a position, whose own prior is standard normal."""
        return 5 + int(self.owner.max(initial=-1))

    def prior(self, position: np.ndarray) -> Prior:
        variances, gain, private = self._parts(position)
        covariance = np.diag(variances) + gain + private + self.known
        return Prior(self.size, self.mapping, covariance)

    def gradient(self, position: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """The chain rule, from the gradient in the tasks' covariances."""
        variances, gain, private = self._parts(position)
        by_spread = 2 * variances * covariance.diagonal(0, 1, 2).sum(axis=0)
        return np.r_[
            _INTERCEPT_SPREAD[1] * by_spread[0],
            _SLOPE_SPREAD[1] * by_spread[1:].sum(),
            _GAIN[1] * 2 * (covariance * gain).sum(),
            _FREEDOM[1] * 2 * (covariance * private).sum(),
            _PREDICTOR_WIDTH * np.bincount(self.owner, by_spread[1:]),
        ]

    def _parts(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        slopes = _at(_SLOPE_SPREAD, position[1]) * np.exp(_PREDICTOR_WIDTH * position[4:])
        spreads = np.r_[_at(_INTERCEPT_SPREAD, position[0]), slopes[self.owner]]
        trend = _at(_GAIN, position[2]) * self.trend
        private = _at(_FREEDOM, position[3]) ** 2 * self.private
        return spreads**2, trend[:, :, None] * trend[:, None], private


def tune(seen: Measurements, shape: Shape | Prior) -> Tuned:
    """The most probable noises and spreads of tasks, and, given a `Shape`, its best prior."""
    tasks, free = len(seen.spare), shape.free if isinstance(shape, Shape) else 0
    step = (seen.own_noise()[1] + 10) ** -0.5  # Makes the curvature in each noise about one.

    def unpack(position: np.ndarray) -> tuple[Prior, np.ndarray, np.ndarray, Marginal]:
        own, spread, logs = np.split(position, [free, free + tasks])
        prior = shape.prior(own.clip(-_FURTHEST, _FURTHEST)) if isinstance(shape, Shape) else shape
        spread = LEAST_DEPARTURE + _at(DEPARTURE, spread.clip(-_FURTHEST, _FURTHEST))
        logs = (step * logs).clip(-_FURTHEST, _FURTHEST)
        scaled = replace(prior, covariance=spread[:, None, None] ** 2 * prior.covariance)
        return prior, spread, logs, Marginal(seen, scaled, np.exp(logs))

    def energy(position: np.ndarray) -> tuple[float, np.ndarray]:
        prior, spread, logs, marginal = unpack(position)
        by_covariance = spread[:, None, None] ** 2 * marginal.by_covariance()
        by_spread = 2 * (by_covariance * prior.covariance).sum(axis=(1, 2))
        by_spread *= DEPARTURE[1] * (1 - LEAST_DEPARTURE / spread)
        if isinstance(shape, Shape):
            own = position[:free].clip(-_FURTHEST, _FURTHEST)
            by_spread = np.r_[shape.gradient(own, by_covariance), by_spread]
        white, (density, by_logs) = position[:-tasks], _noise_prior(logs)
        gradient = np.r_[by_spread - white, step * (marginal.by_log_noise() + by_logs)]
        return white @ white / 2 - marginal.value - density, -gradient

    start = np.r_[np.zeros(free + tasks), _own_log_noise(seen) / step]
    # The tolerance is relative, and should not loosen as rows are added.
    options = {"maxiter": 150, "maxcor": 20, "ftol": _TOLERANCE / (abs(energy(start)[0]) + 100)}
    best = optimize.minimize(energy, start, jac=True, method="L-BFGS-B", options=options)
    prior, spread, _, marginal = unpack(best.x)
    log_prior = -best.x[:free] @ best.x[:free] / 2
    evidence = -energy(best.x)[0] - log_prior
    return Tuned(prior, spread, marginal.common, marginal.estimate(), evidence, log_prior)


def _at(prior: tuple[float, float], position: np.ndarray) -> np.ndarray:
    return prior[0] * np.exp(prior[1] * position)


def _own_log_noise(seen: Measurements) -> np.ndarray:
    logs, precision = seen.own_noise()
    return logs * precision / (precision + 2)


def _noise_prior(logs: np.ndarray) -> tuple[float, np.ndarray]:
    """A Student-t stand-in for the log noises' hierarchy, which has a mode, and its gradient."""
    typical, degrees = logs.mean(), len(logs) + 2
    squares = ((logs - typical) ** 2).sum() + 3 * NOISE_SPREAD[0] ** 2
    density = -degrees / 2 * np.log(squares) - (typical / NOISE[1]) ** 2 / 2
    return density, -degrees * (logs - typical) / squares - typical / NOISE[1] ** 2 / len(logs)
