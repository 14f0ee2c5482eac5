"""Fit a PyMC model by any method, and label the result for ArviZ."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import xarray as xr

from bayes_transfer.data.validation import one_of, positive_integer
from bayes_transfer.inference import convergence, nuts
from bayes_transfer.inference.compiled import CompiledModel, Data, Groups
from bayes_transfer.inference.convergence import ConvergenceWarning
from bayes_transfer.inference.mode import Mode, covariance_factor, find_mode, marginal_scales

if TYPE_CHECKING:
    import pymc as pm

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
        values = _values(compiled, data)
        groups, attrs = run(
            compiled, jax.device_put(values), draws, np.random.default_rng(rng), progressbar
        )
        return _label(compiled, groups, values, coords or {}, {"inference": method, **attrs})


def highest_mode(compiled: CompiledModel, data: Data, starts: Iterable[np.ndarray]) -> np.ndarray:
    """The position of the highest of the peaks that are climbed from ``starts``."""
    with jax.enable_x64(True):
        return _checked_mode(compiled, jax.device_put(_values(compiled, data)), starts)


def at_mode(
    compiled: CompiledModel, data: Data, position: np.ndarray, coords: Mapping[str, Any]
) -> xr.DataTree:
    """The result of ``fit(compiled, "map")`` for a mode that was found by other means."""
    with jax.enable_x64(True):
        values = _values(compiled, data)
        groups = _record(compiled, values, position[None])
        return _label(compiled, groups, values, coords, {"inference": "map"})


def _values(compiled: CompiledModel, data: Data | None) -> dict[str, np.ndarray]:
    given = data or {}
    return {name: np.asarray(given.get(name, v), v.dtype) for name, v in compiled.data.items()}


def _fit_nuts(
    compiled: CompiledModel, data: Data, draws: int, rng: np.random.Generator, progressbar: bool
) -> tuple[Groups, dict[str, float]]:
    sample = partial(nuts.sample, compiled, data, rng=rng, draws=draws, progressbar=progressbar)
    whitening = _whitening(compiled, data, find_mode(compiled, data))
    groups, whitening = sample(whitening, warmup=125, target_accept=0.7)
    check = convergence.check(groups)
    if not check.passed and (check.stumbled or draws >= _AMPLE_DRAWS):
        # A second run, on the scales that the first saw: with smaller steps if the posterior is far
        # from Gaussian, and with every other draw dropped, so that those kept are less alike.
        groups.clear()
        accept = 0.95 if check.stumbled else 0.85
        groups = _thinned(sample(whitening, draws=2 * draws, warmup=500, target_accept=accept)[0])
        check = convergence.check(groups)
    if not check.passed:
        warnings.warn(check.advice(), ConvergenceWarning, stacklevel=4)
    return groups, check.as_attrs()


def _thinned(groups: Groups) -> Groups:
    diverging = groups["sample_stats"]["diverging"]
    diverging[:, ::2] |= diverging[:, 1::2]
    return jax.tree.map(lambda values: values[:, ::2].copy(), groups)


def _whitening(compiled: CompiledModel, data: Data, mode: Mode) -> nuts.Whitening:
    size = len(mode.position)
    # The correlations at one of several modes say little about the others.
    ones, dense = np.ones(size), size <= _MAX_DENSE_SIZE and compiled.leap is None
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


def _checked_mode(
    compiled: CompiledModel, data: Data, starts: Iterable[np.ndarray | None] = (None,)
) -> np.ndarray:
    mode = min((find_mode(compiled, data, start) for start in starts), key=lambda m: m.energy)
    if mode.failure:
        warnings.warn(
            f"The optimiser did not reach the posterior mode ({mode.failure}). "
            "Check the data for extreme values, or use inference='nuts'.",
            ConvergenceWarning,
            stacklevel=5,
        )
    return mode.position


def _record(compiled: CompiledModel, data: Data, positions: np.ndarray) -> Groups:
    recorded = compiled.run(CompiledModel.outputs, positions, data)
    return jax.tree.map(lambda values: np.array(values)[None], recorded)


def _label(
    compiled: CompiledModel,
    groups: Groups,
    data: dict[str, np.ndarray],
    coords: Mapping[str, Any],
    attrs: dict[str, Any],
) -> xr.DataTree:
    observed = jax.tree.map(np.array, compiled.run(CompiledModel.observed, data))
    fixed = {"observed_data": observed, "constant_data": data}
    labels = {**compiled.coords, **coords}

    def dataset(variables: Mapping[str, np.ndarray], leading: tuple[str, ...]) -> xr.Dataset:
        named = {}
        for name, values in variables.items():
            rank = values.ndim - len(leading)
            own = compiled.dims.get(name, (None,) * rank)[:rank]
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
