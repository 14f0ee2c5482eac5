"""A PyMC model as JAX functions that take the data as an argument, so that it compiles once."""

from __future__ import annotations

import inspect
import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import xarray as xr

from bayes_transfer.inference.compiling.devices import choose_device
from bayes_transfer.inference.compiling.programs import Store
from bayes_transfer.inference.compiling.sizes import is_small
from bayes_transfer.inference.deferred import pm
from bayes_transfer.inference.options import Options, Recipe, Transport
from bayes_transfer.runtime.workers import threads

if TYPE_CHECKING:
    from bayes_transfer.inference.compiling.translation import Translation

type Data = Mapping[str, np.ndarray | jax.Array]

# From here a GPU is faster than a CPU: the number of parameters, or of values in the data.
_LARGE_PARAMETERS, _LARGE_DATA = 1400, 2**20
_RECENT: OrderedDict[tuple, Source] = OrderedDict()
_MAX_RECENT = 32


class Source:
    """A model, or all those that a `Recipe` gives for data of one shape, with its programs.

    A *position* is one flat vector of all free variables on their unconstrained scales.

    Attributes
    ----------
    start : the position of the initial point
    dtypes : those of its `pm.Data`, by name
    dims, coords : its variables' dimensions, and their labels
    """

    def __init__(self, model: pm.Model | Recipe, name: str | None = None) -> None:
        self._model, self.store = model, Store(name)
        self.functions: dict[tuple, Callable] = {}
        if content := self.store.read("outline"):
            outline = json.loads(content)
        else:
            outline = self._outline(as_json=name is not None)
            self.store.write("outline", lambda: json.dumps(outline).encode())
        self.start, self.dtypes = np.array(outline["start"]), outline["data"]
        self.dims, self.coords = outline["dims"], outline["coords"]

    @classmethod
    def of(cls, model: pm.Model | Recipe) -> Source:
        """For a recipe, the one that served earlier data of the same shapes, if there is one."""
        if not isinstance(model, Recipe):
            return cls(model)
        shapes = sorted((name, np.shape(values)) for name, values in model.data.items())
        form = f"{shapes} {sorted(model.settings.items())}"
        functions = tuple(filter(None, (model.build, model.jump)))
        if (key := (*functions, form)) not in _RECENT:
            # Only this package's own functions are known to be the same in the next process.
            names = [f"{f.__module__}.{f.__qualname__}" for f in functions if _is_ours(f)]
            _RECENT[key] = cls(model, f"{names} {form}" if len(names) == len(functions) else None)
            if len(_RECENT) > _MAX_RECENT:
                _RECENT.popitem(last=False)
        _RECENT.move_to_end(key)
        return _RECENT[key]

    @cached_property
    def translation(self) -> Translation:
        from bayes_transfer.inference.compiling.translation import Translation

        if isinstance(self._model, Recipe):
            return Translation(self._model.model(), from_zero=True)
        return Translation(self._model, from_zero=False)

    def _outline(self, as_json: bool) -> dict[str, Any]:
        """All that is needed of the model besides its functions."""
        model = self.translation.model
        coords = {dim: labels for dim, labels in model.coords.items() if labels is not None}
        return {
            "start": self.translation.start.tolist(),
            "data": {name: values.dtype.str for name, values in self.translation.data.items()},
            "dims": dict(model.named_vars_to_dims),
            "coords": {d: np.array(v).tolist() if as_json else [*v] for d, v in coords.items()},
        }


class CompiledModel:
    """A `Source` with its data, on one device and in one precision. `compiled` makes one.

    Attributes
    ----------
    data : on the device, the values of a recipe's `pm.Data`, or all the constants of a model
    recipe : None for a model that was given as it is
    small : whether it is compiled as `sizes` describes
    """

    def __init__(self, model: pm.Model | Recipe, options: Options) -> None:
        self.source = source = Source.of(model)
        self.recipe = recipe = model if isinstance(model, Recipe) else None
        given = recipe.data if recipe else source.translation.data
        self._given = data = {name: np.array(given[name], x) for name, x in source.dtypes.items()}
        self.transport = options.guide if isinstance(options.guide, Transport) else None
        self.start, self._omit, self._store = source.start, options.omit, source.store
        if not recipe:
            lifted = source.translation.lift(options.omit)
            data = lifted.data
            if lifted.digest and not self.transport:
                self._store = Store.shared(lifted.digest, lifted.private)
        size = sum(values.size for values in data.values())
        large = len(source.start) >= _LARGE_PARAMETERS or size >= _LARGE_DATA
        self.device = choose_device(options.device, large)
        if self.transport:
            data = {**data, **{f"transport/{k}": x for k, x in self.transport.arrays.items()}}
        self.data = jax.device_put(data, self.device)
        self.jump = recipe.jump if recipe else None
        self.small = self.device.platform == "cpu" and is_small(len(self.start), data)
        self._form = (jax.config.jax_enable_x64, self.small)

    def log_density(self, position: jax.Array, data: Data) -> jax.Array:
        """The unnormalised log posterior, Jacobians included."""
        position, jacobian = self.transported(position, data)
        return self._function("log_density")(position, data) + jacobian

    def transported(self, position: jax.Array, data: Data) -> tuple[jax.Array, jax.Array | int]:
        """The model's own position, and the log Jacobian. Only a `Transport` moves it."""
        if self.transport is None:
            return position, 0
        arrays = {name: data[f"transport/{name}"] for name in self.transport.arrays}
        values, jacobian = self.transport.function(position, arrays)
        model = self.source.translation.model
        parts = [values[model.values_to_rvs[v].name].ravel() for v in model.value_vars]
        return jax.numpy.concatenate(parts), jacobian

    def map(self, function: Callable[[jax.Array], Any], rows: jax.Array) -> Any:
        """Apply ``function`` to each row, to as many at once as the data's size leaves room for."""
        largest = max([len(self.start), *(value.size for value in self.data.values())])
        room = 2**18 if self.device.platform == "cpu" else 2**26
        batch = 2 ** int(np.log2(max(1, min(len(rows), room // largest))))
        return jax.lax.map(function, rows, batch_size=batch)

    def program(self, function: Callable, *arguments: object, **static: object) -> Callable:
        """``function(self, ..., **static)``, compiled once for such arguments."""
        name = f"{function.__module__}.{function.__qualname__} {static} {self.small}"
        return self._store.program(partial(function, self, **static), name, arguments, self.device)

    def outputs(self, count: int) -> tuple[Callable, np.ndarray]:
        """The program that `result` needs for so many positions, and the shape of its input."""
        rows = 1 if count == 1 else 512 if self.small else 128
        example = np.zeros((rows, len(self.start)), jax.dtypes.canonicalize_dtype(float))
        return self.program(_outputs, example, self.data, omit=self._omit), example

    def result(self, positions: np.ndarray, statistics: Data | None = None) -> xr.DataTree:
        """The labelled variables at ``positions`` (chain, draw, ...), as ArviZ takes them."""
        flat = positions.reshape(-1, positions.shape[-1])
        evaluate, example = self.outputs(len(flat))

        def block(first: int) -> tuple:
            rows = flat[np.minimum(first + np.arange(len(example)), len(flat) - 1)]
            return evaluate(rows.astype(example.dtype, copy=False), self.data)

        def fill(first: int, made: dict) -> None:
            parts = jax.tree.leaves(made)
            for whole, part in zip(jax.tree.leaves(groups), parts, strict=True):
                whole[first : first + len(part)] = np.asarray(part)[: len(flat) - first]

        made, observed = block(0)
        groups = jax.tree.map(lambda x: np.empty((len(flat), *x.shape[1:]), x.dtype), made)
        fill(0, made)
        rest = range(len(example), len(flat), len(example))
        with threads() as pool:
            list(pool.map(lambda first: fill(first, block(first)[0]), rest))
        drawn = jax.tree.map(lambda x: x.reshape(*positions.shape[:2], *x.shape[1:]), groups)
        drawn["sample_stats"] = statistics
        fixed = {"observed_data": jax.tree.map(np.array, observed), "constant_data": self._given}
        nodes = {name: self._dataset(v, ("chain", "draw")) for name, v in drawn.items() if v}
        nodes |= {name: self._dataset(v, ()) for name, v in fixed.items() if v}
        return xr.DataTree.from_dict(nodes)

    def _dataset(self, variables: Data, leading: tuple[str, ...]) -> xr.Dataset:
        named = {}
        for name, values in variables.items():
            rank = values.ndim - len(leading)
            own = self.source.dims.get(name, (None,) * rank)[:rank]
            dims = (*leading, *(dim or f"{name}_dim_{i}" for i, dim in enumerate(own)))
            named[name] = xr.Variable(dims, values)
        sizes = {dim: size for variable in named.values() for dim, size in variable.sizes.items()}
        labels = {d: self.source.coords.get(str(d), np.arange(n)) for d, n in sizes.items()}
        return xr.Dataset(named, labels)

    def _function(self, name: str, *settings: object) -> Callable:
        """Made only if a program is not on disk, and so within a trace, which it must outlive."""
        if (key := (name, self.device, self._form, *settings)) not in self.source.functions:
            with jax.ensure_compile_time_eval():
                make = getattr(self.source.translation, name)
                self.source.functions[key] = make(self.small, *settings)
        return self.source.functions[key]


@contextmanager
def compiled(
    model: pm.Model | Recipe, options: Options, *, single: bool = False
) -> Iterator[CompiledModel]:
    """The model on its device, where JAX works within the block.

    It does so in float64, unless ``single`` precision is allowed and the recipe is standardised.
    """
    with jax.enable_x64(not (single and isinstance(model, Recipe) and model.standardised)):
        target = CompiledModel(model, options)
        with jax.default_device(target.device):
            yield target


def _outputs(
    model: CompiledModel, positions: jax.Array, data: Data, omit: tuple[str, ...]
) -> tuple[dict, dict]:
    """The groups that vary with the position, and the observed values."""
    function = model._function("outputs", omit)

    def drawn(position: jax.Array) -> dict:
        groups = function(model.transported(position, data)[0], data)
        return {k: v for k, v in groups.items() if k != "observed_data"}

    return model.map(drawn, positions), function(positions[0], data)["observed_data"]


def _is_ours(function: object) -> bool:
    plain = inspect.isfunction(function) and function.__closure__ is None
    return plain and function.__module__.startswith("bayes_transfer.")
