"""Fit a PyMC model by any method, and label the result for ArviZ."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import pymc as pm
import xarray as xr

from bayes_transfer.data.validation import one_of, positive_integer
from bayes_transfer.inference import convergence, nuts
from bayes_transfer.inference.compiled import CompiledModel, Data, Groups
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.inference.mode import Mode, covariance_factor, find_mode, marginal_scales

MAX_LAPLACE_SIZE = 8192
# Above this many parameters a dense whitening costs more per step than it saves in steps.
_MAX_DENSE_SIZE = 256
# With fewer draws than this, a healthy sampler may miss the check for want of them alone.
_AMPLE_DRAWS = 1000


def fit(
    model: pm.Model | CompiledModel,
    method: str = "nuts",
    *,
    data: Data | None = None,
    coords: Mapping[str, Any] | None = None,
    draws: int = 1000,
    rng: np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Infer the posterior of a model whose free variables are continuous.

    Parameters
    ----------
    model
        A model, or one that is already compiled.
    method
        ``"nuts"``: 4 chains of ``draws``, checked for convergence. ``"laplace"``: one chain of
        ``draws`` from the Gaussian at the mode. ``"map"``: the mode, as a single draw. The mode
        is that of the unconstrained scale.
    data, coords
        Replace the model's own `pm.Data` and coordinates with others of the same shapes.

    Returns
    -------
    xarray.DataTree
        ``posterior``, ``log_likelihood``, ``observed_data``, ``constant_data`` and, for NUTS,
        ``sample_stats``.
    """
    run = METHODS[one_of("inference", method, METHODS)]
    draws = positive_integer("draws", draws, least=10)
    with jax.enable_x64(True):
        compiled = model if isinstance(model, CompiledModel) else CompiledModel(model)
        given = data or {}
        values = {
            name: np.asarray(given.get(name, own), own.dtype) for name, own in compiled.data.items()
        }
        groups, attrs = run(
            compiled, jax.device_put(values), draws, np.random.default_rng(rng), progressbar
        )
        fixed = {"observed_data": compiled.observed(values), "constant_data": values}
    return _label(compiled.model, groups, fixed, coords or {}, {"inference": method, **attrs})


def _fit_nuts(
    compiled: CompiledModel, data: Data, draws: int, rng: np.random.Generator, progressbar: bool
) -> tuple[Groups, dict[str, float]]:
    sample = partial(nuts.sample, compiled, data, rng=rng, draws=draws, progressbar=progressbar)
    whitening = _whitening(compiled, data, find_mode(compiled, data))
    groups, whitening = sample(whitening, warmup=125, target_accept=0.7)
    check = convergence.check(groups)
    if not check.passed and (check.stumbled or draws >= _AMPLE_DRAWS):
        # A posterior far from Gaussian gets a second, slower run, on the scales that the first saw.
        groups.clear()
        groups, _ = sample(whitening, warmup=500, target_accept=0.95)
        check = convergence.check(groups)
    if not check.passed:
        warnings.warn(check.advice(), ConvergenceWarning, stacklevel=4)
    return groups, check.as_attrs()


def _whitening(compiled: CompiledModel, data: Data, mode: Mode) -> nuts.Whitening:
    size = len(mode.position)
    ones, dense = np.ones(size), size <= _MAX_DENSE_SIZE
    unwhitened = nuts.Whitening(compiled.start, np.eye(size) if dense else None, ones)
    if mode.failure:  # A centred hierarchy, for one, has no mode.
        return unwhitened
    if not dense:
        return nuts.Whitening(mode.position, None, marginal_scales(compiled, data, mode.position))
    factor = covariance_factor(compiled, data, mode.position)
    return unwhitened if factor is None else nuts.Whitening(mode.position, factor, ones)


def _fit_laplace(
    compiled: CompiledModel, data: Data, draws: int, rng: np.random.Generator, progressbar: bool
) -> tuple[Groups, dict[str, float]]:
    size = len(compiled.start)
    if size > MAX_LAPLACE_SIZE:
        raise ValueError(
            f"inference='laplace' takes at most {MAX_LAPLACE_SIZE:,} parameters, and this model "
            f"has {size:,}. Use 'nuts' or 'map'."
        )
    position = _checked_mode(compiled, data)
    factor = covariance_factor(compiled, data, position)
    if factor is None:
        raise ValueError(
            "The posterior has no peak to fit a Gaussian to: it is flat or curves upwards in "
            "some direction. Use inference='nuts'."
        )
    return _record(compiled, data, position + rng.normal(size=(draws, size)) @ factor.T), {}


def _fit_map(
    compiled: CompiledModel, data: Data, draws: int, rng: np.random.Generator, progressbar: bool
) -> tuple[Groups, dict[str, float]]:
    return _record(compiled, data, _checked_mode(compiled, data)[None]), {}


METHODS: dict[str, Callable[..., tuple[Groups, dict[str, float]]]] = {
    "nuts": _fit_nuts,
    "laplace": _fit_laplace,
    "map": _fit_map,
}


def _checked_mode(compiled: CompiledModel, data: Data) -> np.ndarray:
    mode = find_mode(compiled, data)
    if mode.failure:
        warnings.warn(
            f"The optimiser did not reach the posterior mode ({mode.failure}). "
            "Check the data for extreme values, or use inference='nuts'.",
            ConvergenceWarning,
            stacklevel=5,
        )
    return mode.position


def _record(compiled: CompiledModel, data: Data, positions: np.ndarray) -> Groups:
    recorded = compiled.jit(CompiledModel.outputs)(positions, data)
    return jax.tree.map(lambda values: np.array(values)[None], recorded)


def _label(
    model: pm.Model,
    groups: Groups,
    fixed: Groups,
    coords: Mapping[str, Any],
    attrs: dict[str, Any],
) -> xr.DataTree:
    labels = {**{k: np.array(v) for k, v in model.coords.items() if v is not None}, **coords}

    def dataset(variables: Mapping[str, np.ndarray], leading: tuple[str, ...]) -> xr.Dataset:
        named = {}
        for name, values in variables.items():
            rank = values.ndim - len(leading)
            own = model.named_vars_to_dims.get(name, (None,) * rank)[:rank]
            dims = (*leading, *(dim or f"{name}_dim_{i}" for i, dim in enumerate(own)))
            named[name] = xr.Variable(dims, values)
        sizes = {dim: size for variable in named.values() for dim, size in variable.sizes.items()}
        return xr.Dataset(named, {d: labels.get(str(d), np.arange(n)) for d, n in sizes.items()})

    nodes = {
        group: dataset(values, ("chain", "draw")) for group, values in groups.items() if values
    }
    nodes["posterior"].attrs = {"inference_library": "bayes-transfer", **attrs}
    nodes |= {group: dataset(values, ()) for group, values in fixed.items() if values}
    return xr.DataTree.from_dict(nodes)
