"""A PyMC model as JAX functions of a position and the data. Importing this loads PyMC."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import JAX, Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.math import Dot
from pytensor.xtensor.type import XTensorType

from bayes_transfer.inference.compiling.constants import Lifted
from bayes_transfer.inference.compiling.sizes import MAX_ARRAY_SIZE

_DISPATCH = "pytensor.link.jax.dispatch"


class Translation:
    """``data`` holds the values of the model's `pm.Data`, and ``start`` is its initial point.

    With ``from_zero``, only variables with an ``initval`` start anywhere but at zero.
    """

    def __init__(self, model: pm.Model, from_zero: bool) -> None:
        if discrete := [variable.name for variable in model.discrete_value_vars]:
            raise ValueError(
                f"The free variables {discrete} are discrete, so they have no gradient. "
                "Marginalise them, or pass inference='pymc'."
            )
        self.model = model
        self.data = {variable.name: variable.get_value() for variable in model.data_vars}
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):  # With no C compiler.
            point = model.initial_point(random_seed=0)
        parts = [
            np.zeros_like(point[value.name])
            if from_zero and model.rvs_to_initial_values[model.values_to_rvs[value]] is None
            else point[value.name]
            for value in model.value_vars
        ]
        self._shapes = [part.shape for part in parts]
        self.start = np.concatenate([part.ravel() for part in parts]).astype(float)
        self._free = [
            pt.tensor(v.name, dtype=v.dtype, shape=shape)
            for v, shape in zip(model.value_vars, self._shapes, strict=True)
        ]
        self._lifted: Lifted | None = None

    def positions(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Draw x parameter, with NaN for a variable of which these are no possible values."""
        count, parts = len(next(iter(draws.values()))), []
        for value, shape in zip(self.model.value_vars, self._shapes, strict=True):
            variable = self.model.values_to_rvs[value]
            given, transform = draws.get(variable.name), self.model.rvs_to_transforms[variable]
            if given is None or given.shape[1:] != shape:
                given = np.full((count, *shape), np.nan)
            elif transform is not None:
                with np.errstate(all="ignore"):
                    moved = transform.forward(pt.as_tensor(given), *variable.owner.inputs)
                    given = moved.eval(mode=Mode("py", "fast_compile"))
            parts.append(given.reshape(count, -1))
        return np.hstack(parts, dtype=float)

    def lift(self, omit: Collection[str]) -> Lifted:
        """From now on, the functions' data are all the model's constants."""
        outputs, tree = jax.tree.flatten((self.model.logp(), self._groups(omit)))
        outputs = self._with_shapes([getattr(v, "values", v) for v in outputs], {})
        if any(isinstance(v.type, XTensorType) for v in ancestors(outputs)):  # From pymc.dims.
            outputs = rewrite_graph(outputs, include=["lower_xtensor"])
        self._graphs = tree.unflatten(outputs)
        self._lifted = Lifted(self._free, outputs, f"{tree} {self.model.check_bounds}")
        return self._lifted

    def log_density(self, small: bool) -> Callable:
        """The unnormalised log posterior, Jacobians included."""
        return self._convert(self._graphs[0] if self._lifted else self.model.logp(), small)

    def outputs(self, small: bool, omit: Collection[str]) -> Callable:
        """The groups of a DataTree at one position, less the Deterministics named in ``omit``."""
        return self._convert(self._graphs[1] if self._lifted else self._groups(omit), small)

    def _groups(self, omit: Collection[str]) -> dict[str, dict[str, pt.TensorVariable]]:
        model, observed = self.model, [v for v in self.model.observed_RVs if v.name not in omit]
        named = model.free_RVs + [v for v in model.deterministics if v.name not in omit]
        groups = {
            "posterior": (named, model.replace_rvs_by_values(named)),
            "log_likelihood": (observed, model.logp(observed, sum=False) if observed else []),
            "observed_data": (observed, [model.rvs_to_values[v] for v in observed]),
        }
        return {
            group: {v.name: value for v, value in zip(*pairs, strict=True)}
            for group, pairs in groups.items()
        }

    def _with_shapes(self, outputs: list, given: dict) -> list:
        """With inputs of fixed shapes. Any shared variable that is not ``given`` is a constant."""
        shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable)]
        replacements = {v: pt.constant(v.get_value(borrow=True)) for v in shared} | given
        replacements |= zip(self.model.value_vars, self._free, strict=True)
        return graph_replace([output.copy() for output in outputs], replacements, strict=False)

    def _with_data(self, outputs: list) -> tuple[list, list, Callable]:
        """`Lifted.graph`, with the `pm.Data` as the only arguments."""
        given = {
            v: pt.tensor(v.name, dtype=v.dtype, shape=self.data[v.name].shape)
            for v in self.model.data_vars
        }
        replaced = self._with_shapes(outputs, given)
        return [*given.values()], replaced, lambda data: [data[v.name] for v in given]

    def _convert(self, graphs: Any, small: bool) -> Callable:
        model, (outputs, tree) = self.model, jax.tree.flatten(graphs)
        given, replaced, arguments = (self._lifted.graph if self._lifted else self._with_data)(
            outputs
        )
        graph = FunctionGraph([*self._free, *given], replaced)
        # JAX cannot raise inside a trace, so an invalid parameter must become a density of zero.
        checks = (
            "local_check_parameter_to_ninf_switch"
            if model.check_bounds
            else "local_remove_check_parameter"
        )
        JAX.including(checks).optimizer.rewrite(graph)
        if small:
            in2out(_expand_product).rewrite(graph)
        function = _converter()(graph)
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])

        def evaluate(position: jax.Array, data: Mapping[str, jax.Array]) -> Any:
            parts = zip(jax.numpy.split(position, ends[:-1]), self._shapes, strict=True)
            values = function(*(part.reshape(shape) for part, shape in parts), *arguments(data))
            return jax.tree.unflatten(tree, [jax.numpy.asarray(value) for value in values])

        return evaluate


def obstacle(model: pm.Model) -> str | None:
    """What keeps JAX from differentiating a continuous model's log density, if anything does."""
    try:
        with jax.enable_x64():
            translation = Translation(model, from_zero=False)
            data = translation.lift(omit=()).data
            jax.eval_shape(jax.grad(translation.log_density(False)), translation.start, data)
    except (NotImplementedError, TypeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


@cache
def _converter() -> Callable:
    """PyTensor's ``jax_funcify``, imported without changing JAX's precision for the process.

    That import sets the precision as a side effect, on which ``pm.sample`` with a JAX sampler
    relies. So the effect is put off until anyone else asks the module for the function.
    """
    if _DISPATCH in sys.modules:
        return sys.modules[_DISPATCH].jax_funcify

    def precision() -> bool:  # A new thread sees the process's setting, and not a context's.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: jax.config.jax_enable_x64).result()

    before, module = precision(), import_module(_DISPATCH)
    wanted, converter = precision(), vars(module).pop("jax_funcify")
    jax.config.update("jax_enable_x64", before)

    def on_first_use(name: str) -> Callable:
        if name != "jax_funcify":
            raise AttributeError(name)
        jax.config.update("jax_enable_x64", wanted)
        return vars(module).setdefault(name, converter)

    vars(module)["__getattr__"] = on_first_use
    return converter


@node_rewriter([Dot])
def _expand_product(graph: FunctionGraph, node: Apply) -> list[pt.TensorVariable] | None:
    """Write a small matrix product as a sum of elementwise products."""
    left, right = node.inputs
    sizes = (*left.type.shape, *right.type.shape[1:])
    if len(sizes) != 3 or math.prod(size or 1 for size in sizes) > 16 * MAX_ARRAY_SIZE:
        return None
    return [(left[:, :, None] * right[None]).sum(axis=1)]
