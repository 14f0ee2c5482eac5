"""A PyMC model as JAX functions that take the data as an argument, so that it compiles once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import JAX
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.jax.dispatch import jax_funcify

from bayes_transfer.data.files import cache_directory
from bayes_transfer.inference import small_models

type Data = Mapping[str, Any]
type Groups = dict[str, dict[str, Any]]
type Leap = Callable[[jax.Array, jax.Array, Data], jax.Array]

# Draws of a variable with more elements than this are kept in float32, to halve their memory.
_LARGE = 256


class CompiledModel:
    """The log density of a model and of every other one that differs only in its `pm.Data`.

    A *position* is one flat vector of all free variables on their unconstrained scales.

    Attributes
    ----------
    model : the model that was compiled
    data : the values of its `pm.Data`, by name
    small : whether it is compiled as `small_models` describes
    start : the position of its initial point
    leap : for a posterior with separate modes, a random move ``(key, position, data) -> position``
        between them that leaves it unchanged; NUTS makes one before every draw
    """

    def __init__(self, model: pm.Model, leap: Leap | None = None) -> None:
        if discrete := [variable.name for variable in model.discrete_value_vars]:
            raise ValueError(
                f"The free variables {discrete} are discrete, so they have no gradient. "
                "Marginalise them, or use pm.sample."
            )
        _use_persistent_cache()
        self.model, self.leap = model, leap
        self.data = {variable.name: variable.get_value() for variable in model.data_vars}
        point = model.initial_point(random_seed=0)
        self._shapes = [point[variable.name].shape for variable in model.value_vars]
        self.start = np.concatenate([point[v.name].ravel() for v in model.value_vars]).astype(float)
        self.small = small_models.is_small(len(self.start), self.data)
        self._log_density = self._convert([model.logp()])
        self._named = [*model.free_RVs, *model.deterministics]
        self._outputs = self._convert(
            model.replace_rvs_by_values(self._named)
            + (model.logp(model.observed_RVs, sum=False) if model.observed_RVs else [])
        )
        observations = [model.rvs_to_values[variable] for variable in model.observed_RVs]
        self._observed: Callable[..., Any] = (
            jax.jit(self._convert(observations)) if observations else lambda *_: []
        )
        self._executables: dict[Any, Any] = {}
        self._jitted: dict[Callable[..., Any], Callable[..., Any]] = {}

    def log_density(self, position: jax.Array, data: Data) -> jax.Array:
        """The unnormalised log posterior, Jacobians included."""
        return self._log_density(position, data)[0]

    def outputs(self, positions: jax.Array, data: Data) -> Groups:
        """The ``posterior`` variables and the pointwise ``log_likelihood`` at each position."""
        return self.map(lambda position: self._outputs_at(position, data), positions)

    def map(self, function: Callable[[jax.Array], Any], rows: jax.Array) -> Any:
        """Apply ``function`` to each row, to as many at once as the data's size leaves room for."""
        largest = max([len(self.start), *(value.size for value in self.data.values())])
        return jax.lax.map(function, rows, batch_size=max(1, min(len(rows), 2**21 // largest)))

    def _outputs_at(self, position: jax.Array, data: Data) -> Groups:
        values = [
            value.astype("float32") if value.size > _LARGE and value.dtype == "float64" else value
            for value in self._outputs(position, data)
        ]
        n = len(self._named)
        groups = {
            "posterior": zip(self._named, values[:n], strict=True),
            "log_likelihood": zip(self.model.observed_RVs, values[n:], strict=True),
        }
        return {group: {v.name: value for v, value in pairs} for group, pairs in groups.items()}

    def observed(self, data: Data) -> dict[str, np.ndarray]:
        """The values of the observed variables."""
        values = self._observed(self.start, data)
        return {v.name: np.array(x) for v, x in zip(self.model.observed_RVs, values, strict=True)}

    def jit(self, function: Callable[..., Any]) -> Any:
        """``function(self, ...)`` compiled by JAX; it lives as long as this object does."""
        if function not in self._jitted:
            options = small_models.compiler_options()
            self._jitted[function] = jax.jit(partial(function, self), compiler_options=options)
        return self._jitted[function]

    def ahead_of_time(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`jit`, compiled now for such arguments, rather than by each thread that calls it."""
        key = (function, jax.tree.structure(arguments))
        if key not in self._executables:
            self._executables[key] = self.jit(function).lower(*arguments).compile()
        return self._executables[key]

    def _convert(self, outputs: list[pt.TensorVariable]) -> Callable[[jax.Array, Data], Any]:
        model = self.model
        free = [
            pt.tensor(v.name, dtype=v.dtype, shape=shape)
            for v, shape in zip(model.value_vars, self._shapes, strict=True)
        ]
        given = [
            pt.tensor(v.name, dtype=v.dtype, shape=self.data[v.name].shape) for v in model.data_vars
        ]
        # Any other shared variable, such as the length of a dimension, is fixed at its value.
        replacements = {
            v: pt.constant(v.get_value())
            for v in graph_inputs(outputs)
            if isinstance(v, SharedVariable)
        }
        replacements |= dict(zip([*model.value_vars, *model.data_vars], free + given, strict=True))
        graph = FunctionGraph(free + given, graph_replace(outputs, replacements, strict=False))
        # JAX cannot raise inside a trace, so an invalid parameter must become a density of zero.
        checks = (
            "local_check_parameter_to_ninf_switch"
            if model.check_bounds
            else "local_remove_check_parameter"
        )
        JAX.including(checks).optimizer.rewrite(graph)
        if self.small:
            small_models.expand_products(graph)
        function = jax_funcify(graph)
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])

        def evaluate(position: jax.Array, data: Data) -> Any:
            parts = zip(jax.numpy.split(position, ends[:-1]), self._shapes, strict=True)
            return function(
                *(part.reshape(shape) for part, shape in parts), *(data[v.name] for v in given)
            )

        return evaluate


def compile_once(
    build: Callable[..., pm.Model], data: Mapping[str, np.ndarray], leap: Leap | None = None
) -> CompiledModel:
    """Compile ``build(**data)``, or reuse the result for earlier data of the same shapes.

    ``build`` must put each argument in a `pm.Data` of the same name, and give its free variables
    initial values that do not depend on them.
    """
    return _compile_once(_Task(build, data), leap)


class _Task:
    """A model builder and its data, equal to any other with the same builder and shapes."""

    def __init__(self, build: Callable[..., pm.Model], data: Mapping[str, np.ndarray]) -> None:
        self.build, self.data = build, data
        self.key = (build, tuple((name, np.shape(value)) for name, value in sorted(data.items())))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Task) and self.key == other.key


@lru_cache(maxsize=16)
def _compile_once(task: _Task, leap: Leap | None) -> CompiledModel:
    return CompiledModel(task.build(**task.data), leap)


@cache
def _use_persistent_cache() -> None:
    """Keep XLA's output between processes, unless the user has chosen a place for it."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = cache_directory() / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # Compiling again is slower, but no less correct.
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
