"""A graph apart from its constants, so that models which differ only in those share a program.

Whatever depends on no free variable is computed here, once, and becomes an argument: the data, the
numbers in the priors, and such terms as a count's log factorial. What stays in the graph is its
structure: shapes, scalar indices, and the few numbers that PyTensor's rewrites must see.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from numpy.exceptions import AxisError
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import basic, blockwise, elemwise, math, subtensor
from pytensor.tensor.pad import Pad
from pytensor.tensor.shape import Reshape, Shape, Shape_i

_INDEXERS = (subtensor.AdvancedSubtensor, subtensor.AdvancedIncSubtensor)
# These take an array of integers without needing its values in advance.
_READERS = (elemwise.Elemwise, blockwise.Blockwise, math.Dot, Scan, *_INDEXERS)
# The arrays that these must know in advance are only sizes.
_SHAPERS = (Reshape, basic.Split, Pad)
# Within a loop's body constants stay where they are, and any but these may be data.
_PLAIN = (None, -np.inf, -1, -0.5, 0, 0.5, 1, 2, np.inf)
_LIBRARIES = ("builtins", "collections", "copyreg", "numpy", "pymc", "pytensor")


class Lifted:
    """``outputs``, as functions of the ``free`` variables and of arguments.

    Attributes
    ----------
    data : the arguments' values. Single numbers share one vector, which is quicker to pass.
    digest : the same for two graphs only if they have one ``context`` and differ in nothing but
        ``data``. It is None if an operation is the user's own, whose code may have changed.
    private : whether the structure itself holds numbers that may be a user's data
    """

    def __init__(self, free: Sequence[Variable], outputs: Sequence[Variable], context: str) -> None:
        self._steps: list[tuple[Apply, list[Variable]]] = []
        self._places: dict[Variable, int | str] = {}
        self._numbers: list[float] = []
        self._arrays: dict[tuple, Variable] = {}
        self._known: dict[Variable, Any] = {}
        self._moving = set(free)  # Whatever depends on their values, and not only their shapes.
        self.data: dict[str, np.ndarray] = {}
        self.private = False
        self._ends = {output: output.copy() for output in outputs}
        self._outputs = [self._ends[output] for output in outputs]
        for node in toposort(self._outputs):
            self._visit(node)
        self.data["numbers"] = np.array(self._numbers, float)
        self.digest = self._digest([*free, *self._places], context)

    def graph(self, outputs: Sequence[Variable]) -> tuple[list, list, Callable]:
        """The arguments, some of the outputs, and a function from `data` to the former's values."""
        new: dict[Variable, Variable] = {}
        for node, inputs in self._steps:
            made = node.clone_with_new_inputs([new.get(v, v) for v in inputs], strict=False)
            new |= zip(node.outputs, made.outputs, strict=True)
        return [*self._places], [new[self._ends[v]] for v in outputs], self._arguments

    def _arguments(self, data: Mapping[str, Any]) -> list[Any]:
        return [
            data[place]
            if isinstance(place, str)
            else data["numbers"][place].astype(v.dtype).reshape(v.type.shape)
            for v, place in self._places.items()
        ]

    def _visit(self, node: Apply) -> None:
        self._known |= {v: v.data for v in node.inputs if isinstance(v, Constant)}
        measures = isinstance(node.op, Shape | Shape_i)
        if measures and None not in (sizes := node.inputs[0].type.shape):
            self._known[node.outputs[0]] = np.array(sizes, "i8")[getattr(node.op, "i", ...)]
            return
        kept = isinstance(node.op, Scan | basic.AllocEmpty) or node.outputs[0] in self._outputs
        if not kept and all(v in self._known for v in node.inputs):
            with suppress(AxisError):  # PyTensor lets a scalar be summed over an axis.
                self._known |= _computed(node, self._known)
                return
        if isinstance(node.op, subtensor.AdvancedSubtensor | subtensor.Subtensor):
            self._check_bounds(node)
        if not measures and self._moving & {*node.inputs}:
            self._moving.update(node.outputs)
        inputs = [
            self._input(node, i) if v in self._known else v for i, v in enumerate(node.inputs)
        ]
        self._steps.append((node, inputs))

    def _check_bounds(self, node: Apply) -> None:
        """Raise NumPy's IndexError, where JAX would take the nearest element in silence."""
        array, *index = node.inputs
        if None not in array.type.shape and all(v in self._known for v in index):
            blank = np.broadcast_to(np.zeros((), array.dtype), array.type.shape)
            _computed(node, {array: blank} | {v: self._known[v] for v in index})

    def _input(self, node: Apply, i: int) -> Variable:
        """An argument in place of the node's known input, or else a constant."""
        variable, value = node.inputs[i], self._known[node.inputs[i]]
        index = isinstance(node.op, _INDEXERS) and i >= 1 + hasattr(node.op, "set_instead_of_inc")
        if index and variable.ndim == 1 and variable.dtype == "bool":
            variable = pt.constant(value := np.flatnonzero(value))  # As for missing values.
        dense = type(variable.type) is pt.TensorType
        if not dense or self._is_structure(node, i, np.asarray(value)):
            self.private |= np.size(value) > 1 and not isinstance(node.op, _SHAPERS)
            if dense:
                return pt.constant(value, dtype=variable.dtype)
            return variable.type.make_constant(value)
        dtype = variable.dtype
        if isinstance(node.op, elemwise.Elemwise) and dtype != "bool":
            # A scale of 2 and one of 2.5 are the same argument.
            wide = any(v.dtype == "float64" and v in self._moving for v in node.inputs)
            dtype = "float64" if wide else dtype
        if np.size(value) == 1 and ("float" in dtype or np.abs(value) < 2**53):
            self._numbers.append(np.asarray(value, float).item())
            argument = pt.tensor(dtype=dtype, shape=np.shape(value))
            self._places[argument] = len(self._numbers) - 1
            return argument
        if (variable, dtype) not in self._arrays:
            argument = self._arrays[variable, dtype] = pt.tensor(dtype=dtype, shape=np.shape(value))
            self._places[argument] = name = f"array {len(self.data)}"
            self.data[name] = np.asarray(value, dtype)
        return self._arrays[variable, dtype]

    def _is_structure(self, node: Apply, i: int, value: np.ndarray) -> bool:
        op = node.op
        moves = node.outputs[0] in self._moving or node.outputs[0] in self._outputs
        if not (isinstance(op, elemwise.Elemwise) and moves):
            readable = isinstance(op, _READERS) and moves and value.ndim and value.dtype != bool
            # The shape of a scalar is an empty array of floats.
            return not value.size or (value.dtype.kind != "f" and not readable)
        if value.size != 1:
            return False
        if isinstance(op.scalar_op, ps.Pow):
            return i == 1 and abs(value.item()) in (0.5, 1, 2, 3, 4)
        if isinstance(op.scalar_op, ps.Switch):  # The other branch may have no gradient.
            return i == 0 and self._moving >= {*node.inputs[1:]}
        # 1 - p and 1 + exp(x) have more exact forms.
        first = isinstance(op.scalar_op, ps.Sub) and i == 0
        return value.item() == 1 and (first or isinstance(op.scalar_op, ps.Add))

    def _digest(self, inputs: list[Variable], context: str) -> str | None:
        writer = _Writer(content := io.BytesIO())
        try:
            writer.dump(
                (context, [*self._places.values()], _described(inputs, self._steps, self._outputs))
            )
        except (pickle.PicklingError, AttributeError, TypeError):
            return None
        self.private |= writer.private
        return hashlib.sha256(content.getvalue()).hexdigest()


def _computed(node: Apply, known: Mapping[Variable, Any]) -> dict[Variable, Any]:
    """The node's outputs, by NumPy and with nothing compiled."""
    given = [v.data if isinstance(v, Constant) else known[v] for v in node.inputs]
    if isinstance(node.op, OpFromGraph):
        inner = dict(zip(node.op.inner_inputs, given, strict=True))
        for step in toposort(node.op.inner_outputs):
            inner |= _computed(step, inner)
        found = [v.data if isinstance(v, Constant) else inner[v] for v in node.op.inner_outputs]
        return dict(zip(node.outputs, found, strict=True))
    cells = {v: [None] for v in node.outputs} | {
        v: [x] for v, x in zip(node.inputs, given, strict=True)
    }
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, cells, {v: [True] for v in cells}, [], impl="py")()
    return {v: cells[v][0] for v in node.outputs}


def _described(inputs: Sequence[Variable], steps: Sequence[tuple], outputs: Sequence) -> tuple:
    """The operations and their wiring, without any name or identity."""
    made = [*inputs, *(v for node, _ in steps for v in node.outputs)]
    numbers = {v: number for number, v in enumerate(made)}

    def refer(variables: Sequence[Variable]) -> list:
        return [numbers[v] if v in numbers else (repr(v.type), v.data) for v in variables]

    wiring = [(node.op, refer(read)) for node, read in steps]
    return [repr(v.type) for v in made], wiring, refer(outputs)


class _Writer(pickle.Pickler):
    """Spells out operations for the digest. Nothing is ever read back."""

    fast, private = True, False

    def reducer_override(self, obj: Any) -> Any:
        named = isinstance(obj, type | FunctionType)
        module = (obj if named else type(obj)).__module__
        if module.partition(".")[0] not in _LIBRARIES:
            raise pickle.PicklingError(module)
        if isinstance(obj, AbstractFunctionGraph):
            steps = [(node, node.inputs) for node in toposort(obj.outputs, obj.inputs)]
            fixed = [v.data for _, read in steps for v in read if isinstance(v, Constant)]
            self.private |= any(np.size(x) > 1 or np.ravel(x)[0] not in _PLAIN for x in fixed)
            return tuple, (_described(obj.inputs, steps, obj.outputs),)
        return NotImplemented
