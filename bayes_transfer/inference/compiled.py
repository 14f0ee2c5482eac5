"""A PyMC model as JAX functions that take the data as an argument, so that it compiles once."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from bayes_transfer.inference import small_models
from bayes_transfer.inference.programs import Program, Shelf

if TYPE_CHECKING:
    import pymc as pm

    from bayes_transfer.inference.translation import Translation

type Data = Mapping[str, Any]
type Groups = dict[str, dict[str, Any]]
type Leap = Callable[[jax.Array, jax.Array, Data], jax.Array]


class CompiledModel:
    """The log density of a model and of every other one that differs only in its `pm.Data`.

    A *position* is one flat vector of all free variables on their unconstrained scales.

    Attributes
    ----------
    data : the values of its `pm.Data`, by name
    dims, coords : its variables' dimensions, and their labels
    small : whether it is compiled as `small_models` describes
    start : the position of its initial point
    leap : for a posterior with separate modes, a random move ``(key, position, data) -> position``
        between them that leaves it unchanged; NUTS makes one before every draw
    """

    def __init__(self, model: pm.Model | _Task, leap: Leap | None = None) -> None:
        self._source, self.leap = model, leap
        self._shelf = model.shelf(leap) if isinstance(model, _Task) else None
        self._programs: dict[Any, Program] = {}
        if self._shelf and (content := self._shelf.get("outline")):
            outline = json.loads(content)
            self.data = {k: np.asarray(model.data[k], kind) for k, kind in outline["data"].items()}
        else:
            outline, self.data = self._outline(), self._translation.data
            if self._shelf:
                self._shelf.put("outline", json.dumps(outline).encode())
        self.start, self.dims = np.array(outline["start"]), outline["dims"]
        self.coords = {dim: np.array(labels) for dim, labels in outline["coords"].items()}
        self.small = small_models.is_small(len(self.start), self.data)

    def log_density(self, position: jax.Array, data: Data) -> jax.Array:
        """The unnormalised log posterior, Jacobians included."""
        return self._translation.log_density(position, data)

    def outputs(self, positions: jax.Array, data: Data) -> Groups:
        """The ``posterior`` variables and the pointwise ``log_likelihood`` at each position."""
        return self.map(lambda position: self._translation.outputs(position, data), positions)

    def observed(self, data: Data) -> dict[str, jax.Array]:
        """The values of the observed variables."""
        return self._translation.observed(data)

    def map(self, function: Callable[[jax.Array], Any], rows: jax.Array) -> Any:
        """Apply ``function`` to each row, to as many at once as the data's size leaves room for."""
        largest = max([len(self.start), *(value.size for value in self.data.values())])
        return jax.lax.map(function, rows, batch_size=max(1, min(len(rows), 2**21 // largest)))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(self, *arguments)``, through its `program`."""
        return self.program(function, *arguments)(*arguments)

    def program(self, function: Callable[..., Any], *arguments: Any) -> Program:
        """``function(self, ...)``, compiled for such arguments once in this object's life."""
        key = (function, *map(np.shape, jax.tree.leaves(arguments)))
        if key not in self._programs:
            name = f"{function.__module__}.{function.__qualname__}"
            self._programs[key] = Program(partial(function, self), name, arguments, self._shelf)
        return self._programs[key]

    @cached_property
    def _translation(self) -> Translation:
        """Made only if something is missing from the shelf, and so perhaps within a trace, which
        its constants must outlive."""
        from bayes_transfer.inference.translation import Translation

        source = self._source
        with jax.ensure_compile_time_eval():
            return Translation(source.build(**source.data) if isinstance(source, _Task) else source)

    def _outline(self) -> dict[str, Any]:
        """All that is needed of the model besides its functions."""
        translation = self._translation
        coords = translation.model.coords.items()
        return {
            "start": translation.start.tolist(),
            "data": {name: values.dtype.str for name, values in translation.data.items()},
            "dims": dict(translation.model.named_vars_to_dims),
            "coords": {d: _plain(labels) for d, labels in coords if labels is not None},
        }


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

    def shelf(self, leap: Leap | None) -> Shelf | None:
        """Only this package's own functions are known to be the same in the next process."""
        functions = [self.build] if leap is None else [self.build, leap]
        if not all(inspect.isfunction(f) and f.__closure__ is None for f in functions):
            return None
        names = [f"{f.__module__}.{f.__qualname__}" for f in functions]
        ours = all(name.startswith("bayes_transfer.") for name in names)
        return Shelf(f"{names} {self.key[1]}") if ours else None


def _plain(labels: Any) -> Any:
    """Labels as JSON holds them, unless they are of a richer kind."""
    values = np.array(labels)
    return values.tolist() if values.dtype.kind in "biufU" else values


@lru_cache(maxsize=16)
def _compile_once(task: _Task, leap: Leap | None) -> CompiledModel:
    return CompiledModel(task, leap)
