"""The methods that start from the mode: the Laplace approximation, and the mode alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy import optimize

from bayes_transfer.inference.compiling.compiled import CompiledModel, compiled
from bayes_transfer.inference.mode import covariance_factor, energies, highest_mode
from bayes_transfer.inference.options import Options, Recipe

if TYPE_CHECKING:
    import pymc as pm

MAX_SIZE = 8192
_PAIRS = 48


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
        if (factor := covariance_factor(target, mode)) is None:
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
