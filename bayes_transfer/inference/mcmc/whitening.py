"""The coordinates in which the chains move: those in which the posterior is nearly white noise."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from bayes_transfer.inference import mode
from bayes_transfer.inference.compiling.compiled import CompiledModel
from bayes_transfer.inference.options import Guide, Transport

# Above this many parameters a dense whitening costs more per step than it saves in steps.
_MAX_DENSE_SIZE = 256


class Whitening(NamedTuple):
    """``position = centre + factor @ white``. A ``factor`` that is a vector is a diagonal."""

    centre: np.ndarray
    factor: np.ndarray

    def position(self, white: jax.Array) -> jax.Array:
        """The position that each row of ``white`` stands for."""
        offsets = white * self.factor if self.factor.ndim == 1 else white @ self.factor.T
        return self.centre + offsets

    def white(self, positions: np.ndarray) -> np.ndarray:
        """The inverse of `position`."""
        offsets = positions - self.centre
        if self.factor.ndim == 1:
            return offsets / self.factor
        return np.linalg.solve(self.factor, offsets.T).T

    def sums(self, white: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums and the sums of squares or products of both, which `refit` needs."""
        both = np.stack([white, gradient])
        return both.sum(axis=1), (both**2).sum(axis=1) if self.factor.ndim == 1 else both.mT @ both

    def refit(self, first: np.ndarray, second: np.ndarray, count: int) -> Whitening:
        """The whitening that fits ``count`` draws best, given their `sums`.

        It minimises the Fisher divergence to a standard normal (Seyboldt, Carlson and Carpenter):
        the covariance is the geometric mean of the draws' and of the inverse of their gradients'.
        Unlike the draws' own covariance, that is exact for a Gaussian after very few of them.
        """
        mean, slope = first / count
        if not np.isfinite(second).all():
            return self
        if self.factor.ndim == 1:
            spread, curvature = np.maximum(second / count - (first / count) ** 2, 0) + 1e-5
            variance = np.sqrt(spread / curvature)
            centre, factor = mean + variance * slope, self.factor * np.sqrt(variance)
        else:
            # Directions that few draws have not explored keep their present scale.
            ridge = np.eye(len(mean)) * min(len(mean) / count, 1) * 0.1
            spread, curvature = second / count - (first[:, :, None] * first[:, None]) / count**2
            spread = spread + ridge * _typical(spread)
            curvature = curvature + ridge * _typical(curvature)
            root, inverse = _power(curvature, 0.5), _power(curvature, -0.5)
            covariance = inverse @ _power(root @ spread @ root, 0.5) @ inverse
            centre, factor = mean + covariance @ slope, self.factor @ _power(covariance, 0.5)
        return Whitening(self.position(centre), factor)


def initial_guess(
    target: CompiledModel, starts: int, rng: np.random.Generator
) -> tuple[Whitening, np.ndarray]:
    """A first whitening, and the positions from which chains set out.

    Each start is near the mode that is climbed from its own jittered initial point, so that R-hat
    can show a posterior with several.
    """
    size = len(target.start)
    noise = rng.normal(size=(starts, size))
    if target.recipe and target.recipe.standardised:
        return Whitening(target.start, np.ones(size)), target.start + noise
    # The correlations at one of several modes say little about the others.
    dense = size <= _MAX_DENSE_SIZE and target.jump is None
    jittered = target.start + rng.uniform(-1, 1, noise.shape)
    peaks = [mode.find_mode(target, start) for start in jittered]
    best = min(peaks, key=lambda peak: (peak.failure is not None, peak.energy))
    if best.failure is None:
        factor = (
            mode.covariance_factor(mode.rough_curvature(target, best.position))
            if dense
            else mode.marginal_scales(target, best.position)
        )
        if factor is not None:
            whitening = Whitening(best.position, factor)
            # A peak far lower than the best holds none of the posterior, and would trap a chain.
            limit = best.energy + 10 + size
            near = [peak if not peak.failure and peak.energy < limit else best for peak in peaks]
            offsets = whitening.position(noise) - best.position
            for shrink in (1, 0.3, 0.1):
                positions = np.array([peak.position for peak in near]) + shrink * offsets
                if (mode.energies(target, positions)[0] < best.energy + 20 + 5 * size).all():
                    return whitening, positions
    # A centred hierarchy, for one, has no mode.
    jittered[~np.isfinite(mode.energies(target, jittered)[0])] = target.start
    return Whitening(target.start, np.eye(size) if dense else np.ones(size)), jittered


def guided(
    target: CompiledModel, guide: Guide, starts: int, rng: np.random.Generator
) -> tuple[Whitening, np.ndarray]:
    """`initial_guess` from a guide. What rough draws lack starts as in the model."""
    if isinstance(guide, Transport):
        size = len(target.start)
        return Whitening(np.zeros(size), np.ones(size)), rng.normal(size=(starts, size))
    draws = target.source.translation.positions(guide)
    (count, size), lacking = draws.shape, ~np.isfinite(draws).all(axis=0)
    draws[:, lacking] = target.start[lacking] + rng.normal(0, 0.3, (count, lacking.sum()))
    centre, scale = draws.mean(axis=0), draws.std(axis=0) + 1e-12
    positions = (centre + rng.choice(draws, starts, replace=False)) / 2
    if size > _MAX_DENSE_SIZE:
        return Whitening(centre, scale), positions
    correlation = np.atleast_2d(np.cov((draws - centre) / scale, rowvar=False))
    return Whitening(centre, scale[:, None] * _power(correlation, 0.5)), positions


def _typical(covariance: np.ndarray) -> float:
    return float(np.clip(np.median(covariance.diagonal()), 1e-6, 1))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent @ vectors.T
