"""The temperature: its prior, and its posterior when the weights' noise is averaged out.

That posterior has one dimension, so a grid gives it. It is the whole of a MAP fit, and it tells
the sampler where to look. Arrays may have a leading axis of tasks that share their labels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import ModuleType

import jax
import numpy as np
from scipy import optimize, special, stats

from bayes_transfer.inference.deferred import pm, pt

# An array of NumPy, JAX or PyTensor. A function that takes any of them is given its module, ``xp``.
type Array = np.ndarray | jax.Array | pt.TensorVariable

# The mean and standard deviation of the log temperature if the scores say next to nothing.
NULL = (-1.0, 1.0)
# The coarse grid of log temperatures, and the places of the steps that `transported` adds up.
_GRID = np.linspace(-5, 7, 41)
_KNOTS = np.linspace(-3.5, 3.5, 15)


@dataclass(frozen=True)
class TemperaturePrior:
    """``LogNormal(location, scale)``, or with probability ``null`` a temperature near zero.

    The second part lets the labels show that the features cannot tell the classes apart.
    """

    location: np.ndarray
    scale: float
    null: float
    null_location: float = NULL[0]

    def times(self, factor: float) -> TemperaturePrior:
        """The prior of the temperature multiplied by ``factor``."""
        shift = np.log(factor)
        return replace(
            self, location=self.location + shift, null_location=self.null_location + shift
        )

    def as_array(self) -> np.ndarray:
        return np.array([self.location, self.scale, self.null, self.null_location])

    def variable(self, name: str) -> pt.TensorVariable:
        """Add the temperature to the current PyMC model."""
        informative = float(self.location), self.scale
        if not self.null:
            return pm.LogNormal(name, *informative)
        parts = [pm.LogNormal.dist(*informative), pm.LogNormal.dist(self.null_location, NULL[1])]
        return pm.Mixture(name, [1 - self.null, self.null], parts)

    def log_density(self, log_temperature: np.ndarray) -> np.ndarray:
        """The log density of the log temperatures on the last axis, up to a constant."""
        location = np.asarray(self.location)[..., None]
        return log_prior(log_temperature, location, self.scale, self.null, self.null_location, np)


@dataclass(frozen=True)
class Marginal:
    """The log density of the log temperature on a ``grid``, up to a constant."""

    grid: np.ndarray
    log_density: np.ndarray

    @classmethod
    def of(
        cls,
        prior: TemperaturePrior,
        scores: np.ndarray,
        offsets: np.ndarray,
        labels: np.ndarray,
        weight: np.ndarray,
    ) -> Marginal:
        """The posterior under ``label ~ softmax(temperature * scores + offsets)``.

        A coarse grid finds the peak, and a fine one resolves it.
        """
        scores = np.ascontiguousarray(scores.mT, np.float32)
        own, offsets = scores[..., labels, np.arange(len(labels))], offsets.T.astype(np.float32)

        def on(grid: np.ndarray) -> Marginal:
            likelihood, step = [], max(2**20 // max(scores.size, 1), 1)
            for start in range(0, grid.shape[-1], step):
                temperature = np.exp(grid[..., start : start + step, None], dtype=np.float32)
                logits = temperature[..., None] * scores[..., None, :, :] + offsets
                logits -= (top := logits.max(axis=-2, keepdims=True))
                total = np.exp(np.maximum(logits, -60, out=logits), out=logits).sum(axis=-2)
                each = temperature * own[..., None, :] - top[..., 0, :] - np.log(total)
                likelihood.append(each @ weight)
            return cls(grid, np.concatenate(likelihood, axis=-1) + prior.log_density(grid))

        coarse = on(np.broadcast_to(_GRID, (*scores.shape[:-2], len(_GRID))))
        likely = coarse.log_density > coarse.log_density.max(axis=-1, keepdims=True) - 9
        low, high = (f(np.where(likely, coarse.grid, np.nan), -1) for f in (np.nanmin, np.nanmax))
        return on(np.linspace(low - 0.3, high + 0.3, 48, axis=-1))

    @property
    def typical(self) -> np.ndarray:
        """The temperature's geometric mean."""
        return np.exp(np.vecdot(special.softmax(self.log_density, axis=-1), self.grid))

    @property
    def mode(self) -> np.ndarray:
        """The temperature at the peak, through the parabola of the three highest points."""
        top = np.clip(self.log_density.argmax(axis=-1), 1, self.grid.shape[-1] - 2)[..., None]
        left, middle, right = (
            np.take_along_axis(self.log_density, top + i, -1) for i in (-1, 0, 1)
        )
        shift = np.clip((right - left) / np.maximum(4 * middle - 2 * left - 2 * right, 1e-9), -1, 1)
        spacing = self.grid[..., 1:2] - self.grid[..., :1]
        return np.exp(np.take_along_axis(self.grid, top, -1) + shift * spacing)[..., 0]

    def widened(self, prior: TemperaturePrior) -> Marginal:
        """Mix in a fifth of the prior, so that `transport` makes room for both of its modes."""
        ends = [*self.grid[[0, -1]], prior.null_location - 3, prior.location + 3 * prior.scale]
        grid = np.linspace(min(ends), max(ends), 200)
        own = special.softmax(np.interp(grid, self.grid, self.log_density, -np.inf, -np.inf))
        return Marginal(grid, np.log(0.8 * own + 0.2 * special.softmax(prior.log_density(grid))))

    def transport(self) -> np.ndarray:
        """The coefficients with which `transported` turns a standard normal into this posterior."""
        fine = np.linspace(self.grid[0], self.grid[-1], 1000)
        mass = special.softmax(np.interp(fine, self.grid, self.log_density))
        normal = np.linspace(-3.3, 3.3, 67)
        quantiles = np.interp(stats.norm.cdf(normal), mass.cumsum() - mass / 2, fine)
        # A slope that never falls below this keeps the map one to one, and its tails wide enough.
        least = 0.7 * np.gradient(quantiles, normal).min()
        steps = np.tanh((normal[:, None] - _KNOTS) / np.diff(_KNOTS)[0] / 1.5)
        rest = quantiles - least * normal
        heights = optimize.nnls(steps - steps.mean(axis=0), rest - rest.mean())[0]
        return np.r_[np.mean(rest - steps @ heights), least, heights]


def transported(normal: Array, coefficients: Array, xp: ModuleType) -> tuple[Array, Array]:
    """Map a ``normal`` to a log temperature by a sum of smooth steps; and give the log Jacobian."""
    width = 1.5 * (_KNOTS[1] - _KNOTS[0])
    steps, heights = xp.tanh((normal - _KNOTS) / width), coefficients[2:]
    slope = coefficients[1] + (heights * (1 - steps**2)).sum() / width
    return coefficients[0] + coefficients[1] * normal + (heights * steps).sum(), xp.log(slope)


def log_prior(
    x: Array, location: Array, scale: Array, null: Array, null_location: Array, xp: ModuleType
) -> Array:
    """The log density of `TemperaturePrior` at the log temperature ``x``, up to a constant."""
    informative = xp.log((1 - null) / scale) - ((x - location) / scale) ** 2 / 2
    near_zero = xp.log(null / NULL[1] + 1e-30) - ((x - null_location) / NULL[1]) ** 2 / 2
    return xp.logaddexp(informative, near_zero)


def softening(variance: float | np.ndarray) -> np.ndarray:
    """The factor by which averaging over normal noise on each logit in effect divides them.

    A softmax picks the largest logit after Gumbel noise of variance pi^2 / 6; the two noises add.
    """
    return np.sqrt(1 + 6 * variance / np.pi**2)
