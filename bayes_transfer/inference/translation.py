"""A PyMC model as JAX functions of a position and the data. Importing this loads PyMC."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import JAX
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.math import Dot

from bayes_transfer.inference import small_models

if TYPE_CHECKING:
    from bayes_transfer.inference.compiled import Data, Groups

# Draws of a variable with more elements than this are kept in float32, to halve their memory.
_LARGE = 256


class Translation:
    """``data`` holds the values of the model's `pm.Data`, and ``start`` is its initial point."""

    def __init__(self, model: pm.Model) -> None:
        if discrete := [variable.name for variable in model.discrete_value_vars]:
            raise ValueError(
                f"The free variables {discrete} are discrete, so they have no gradient. "
                "Marginalise them, or use pm.sample."
            )
        self.model = model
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

    def log_density(self, position: jax.Array, data: Data) -> jax.Array:
        return self._log_density(position, data)[0]

    def outputs(self, position: jax.Array, data: Data) -> Groups:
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

    def observed(self, data: Data) -> dict[str, jax.Array]:
        variables = self.model.observed_RVs
        if not variables:
            return {}
        values = self._convert([self.model.rvs_to_values[v] for v in variables])(self.start, data)
        return {v.name: value for v, value in zip(variables, values, strict=True)}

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
            in2out(_expand_product).rewrite(graph)
        function = jax_funcify(graph)
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])

        def evaluate(position: jax.Array, data: Data) -> Any:
            parts = zip(jax.numpy.split(position, ends[:-1]), self._shapes, strict=True)
            return function(
                *(part.reshape(shape) for part, shape in parts), *(data[v.name] for v in given)
            )

        return evaluate


@node_rewriter([Dot])
def _expand_product(graph: FunctionGraph, node: Apply) -> list[Any] | None:
    """Write a small matrix product as a sum of elementwise products."""
    left, right = node.inputs
    sizes = (*left.type.shape, *right.type.shape[1:])
    if len(sizes) != 3 or math.prod(size or 1 for size in sizes) > 16 * small_models.MAX_ARRAY_SIZE:
        return None
    return [(left[:, :, None] * right[None]).sum(axis=1)]
