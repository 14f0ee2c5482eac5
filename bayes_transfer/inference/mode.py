"""The posterior mode, and the Laplace approximation, which has the posterior's curvature there."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np
import xarray as xr
from scipy import linalg, optimize

from bayes_transfer.inference.compiling.compiled import CompiledModel, Data, compiled
from bayes_transfer.inference.convergence import warn
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe

_DIRECTIONS_PER_CALL = 64

MAX_SIZE = 8192
_PAIRS = 48


@dataclass(frozen=True)
class Mode:
    """The peak of the density on the unconstrained scale; ``failure`` says why it may not be."""

    position: np.ndarray
    energy: float
    failure: str | None


def find_mode(compiled: CompiledModel, start: np.ndarray | None = None) -> Mode:
    """Maximise the log density with L-BFGS, by default from the model's initial point."""
    evaluate = compiled.program(_energy_and_gradient, compiled.start, compiled.data)

    def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        energy, gradient = evaluate(position, compiled.data)
        return float(energy), np.asarray(gradient)

    if not np.isfinite(objective(compiled.start)[0]):
        raise ValueError(
            "The model's log density is not finite at its initial point. "
            "Find the variable at fault with model.debug()."
        )
    usable = start is not None and np.isfinite(objective(start)[0])
    options = {"maxiter": 2000, "ftol": 1e-13, "gtol": 1e-6}
    result = optimize.minimize(
        objective, start if usable else compiled.start, jac=True, method="L-BFGS-B", options=options
    )
    # A line search that stalls on rounding, at a flat point, has still found the mode.
    flat = np.isfinite(result.fun) and np.abs(result.jac).max() <= 1e-3 * max(1.0, abs(result.fun))
    return Mode(result.x, result.fun, None if flat else str(result.message))


def highest_mode(compiled: CompiledModel) -> np.ndarray:
    """The position of the mode, with a warning if the optimiser fell short of it."""
    recipe = compiled.recipe
    if recipe and recipe.mode is not None:
        return recipe.mode
    starts = recipe.starts if recipe and recipe.starts else [None]
    mode = min((find_mode(compiled, start) for start in starts), key=lambda m: m.energy)
    if mode.failure:
        warn(
            f"The optimiser did not reach the posterior mode ({mode.failure}). "
            "Check the data for extreme values, or use inference='nuts'."
        )
    return mode.position


def energies(compiled: CompiledModel, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus the log density at each of ``positions``, and its gradients."""
    evaluate = compiled.program(_energy_and_gradient, compiled.start, compiled.data)
    values, gradients = zip(*(evaluate(x, compiled.data) for x in positions), strict=True)
    return np.array(values), np.array(gradients)


def curvature(compiled: CompiledModel, position: np.ndarray) -> np.ndarray:
    """The Hessian of minus the log density."""
    size = len(position)
    step = min(size, _DIRECTIONS_PER_CALL)
    multiply = compiled.program(_curvature_times, position, compiled.data, np.eye(step, size))
    directions = (np.eye(step, size, start) for start in range(0, size, step))
    return np.concatenate([multiply(position, compiled.data, block) for block in directions])[:size]


def rough_curvature(compiled: CompiledModel, position: np.ndarray) -> np.ndarray:
    """`curvature` from differences of gradients, which needs nothing more to be compiled.

    A first pass finds each parameter's scale, and the second steps by a small part of that.
    """
    steps = 1e-6 * (1 + np.abs(position))
    for _ in range(2):
        above, below = (energies(compiled, position + np.diag(x))[1] for x in (steps, -steps))
        with np.errstate(all="ignore"):
            hessian = (above - below) / (2 * steps[:, None])
            scales = hessian.diagonal() ** -0.5
        steps = np.where(np.isfinite(scales) & (scales > 0), 1e-3 * scales, steps)
    return (hessian + hessian.T) / 2


def covariance_factor(hessian: np.ndarray) -> np.ndarray | None:
    """``F`` with ``F @ F.T`` the inverse of the curvature, or None if that is no maximum's."""
    try:
        upper = linalg.cholesky(hessian, overwrite_a=True)
    except (linalg.LinAlgError, ValueError):
        return None
    return linalg.lapack.dtrtri(upper, overwrite_c=True)[0]


def marginal_scales(compiled: CompiledModel, position: np.ndarray) -> np.ndarray:
    """Rough inverse square roots of the curvature's diagonal, at a cost linear in the size.

    Coordinates are probed in interleaved groups with random signs, so that each estimate is
    disturbed only by the others in its group.
    """
    size, groups = len(position), 2 * _DIRECTIONS_PER_CALL
    probes = np.zeros((groups, size))
    signs = np.random.default_rng(0).choice([-1, 1], size)
    probes[np.arange(size) % groups, np.arange(size)] = signs
    blocks = np.split(probes, 2)
    multiply = compiled.program(_curvature_times, position, compiled.data, blocks[0])
    products = [np.asarray(multiply(position, compiled.data, block)) for block in blocks]
    diagonal = np.abs((np.array(blocks) * products).sum(axis=1).sum(axis=0))
    usable = np.isfinite(diagonal) & (diagonal > 0)
    if not usable.any():
        return np.ones(size)
    # An estimate that noise has pushed towards zero would force tiny steps on all the others.
    return np.maximum(np.where(usable, diagonal, 1), np.quantile(diagonal[usable], 0.1)) ** -0.5


def _energy_and_gradient(
    compiled: CompiledModel, position: jax.Array, data: Data
) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(lambda x: -compiled.log_density(x, data))(position)


def _curvature_times(
    compiled: CompiledModel, position: jax.Array, data: Data, directions: jax.Array
) -> jax.Array:
    _, multiply = jax.linearize(jax.grad(lambda x: -compiled.log_density(x, data)), position)
    return compiled.map(multiply, directions)


def laplace(model: pm.Model | Recipe, options: Options, rng: np.random.Generator) -> xr.DataTree:
    """Draws from a Gaussian with the posterior's curvature at the mode."""
    with compiled(model, options) as target:
        if (size := len(target.start)) > MAX_SIZE:
            raise ValueError(
                f"inference='laplace' takes at most {MAX_SIZE:,} parameters, and this model "
                f"has {size:,}. Use 'nuts' or 'map'."
            )
        if target.jump is not None:
            raise ValueError(
                "The posterior has several peaks, as under a mixture prior, and "
                "inference='laplace' would describe only one. Use 'nuts' or 'map'."
            )
        mode = highest_mode(target)
        if (factor := covariance_factor(curvature(target, mode))) is None:
            raise ValueError(
                "The posterior has no peak to fit a Gaussian to: it is flat or curves upwards in "
                "some direction. Use inference='nuts'."
            )
        mean = _variational_mean(target, mode, factor, rng)
        return target.result(mean + rng.normal(size=(1, options.draws, size)) @ factor.T)


def point(model: pm.Model | Recipe, options: Options, rng: np.random.Generator) -> xr.DataTree:
    """The mode on the unconstrained scale, as a single draw."""
    with compiled(model, options) as target:
        return target.result(highest_mode(target)[None, None])


def _variational_mean(
    target: CompiledModel, mode: np.ndarray, factor: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The centre that brings the Gaussian closest to the posterior (van Niekerk and Rue, 2024).

    In many dimensions the mode can lie far from the mean: a scale that competes with noise is
    too small where that noise is zero. Antithetic draws leave a Gaussian posterior's mode as it is.
    """
    noise = rng.normal(size=(_PAIRS, len(mode))) @ factor.T
    cloud = mode + np.concatenate([noise, -noise])

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = energies(target, cloud + factor @ shift)
        return values.mean(), gradients.mean(axis=0) @ factor

    options = {"maxiter": 20, "gtol": 0.02}
    found = optimize.minimize(objective, 0 * mode, jac=True, method="L-BFGS-B", options=options)
    return mode + factor @ found.x if np.isfinite(found.fun) else mode
