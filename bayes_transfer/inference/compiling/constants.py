"""A graph apart from its constants, so that models which differ only in those share a program.

Whatever depends on no free variable is computed here, once, and becomes an argument: the data, the
numbers in the priors, and such terms as a count's log factorial. What stays in the graph is its
structure: shapes, scalar indices, and the few numbers that PyTensor's rewrites must see.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import basic, blockwise, elemwise, math, subtensor
from pytensor.tensor.shape import Reshape, Shape, Shape_i

# These take an array of integers without needing its values in advance.
_READERS = (
    elemwise.Elemwise,
    blockwise.Blockwise,
    math.Dot,
    Scan,
    subtensor.AdvancedSubtensor,
    subtensor.AdvancedIncSubtensor,
)
# Within a loop's body constants stay where they are, and any but these may be data.
_PLAIN = (None, -np.inf, -1, -0.5, 0, 0.5, 1, 2, np.inf)
_LIBRARIES = ("builtins", "collections", "copyreg", "numpy", "pymc", "pytensor")


class Lifted:
    """``outputs``, as functions of the ``free`` variables and of arguments.

    Attributes
    ----------
    data : the arguments' values. Single numbers share one vector, which is quicker to pass.
    digest : the same for two graphs only if they differ in nothing but ``data``, and have
        the same ``context``. It is None if the
        graph has an operation of the user's own, whose code may have changed.
    private : whether the structure itself holds numbers that may be a user's data
    """

    def __init__(self, free: Sequence[Variable], outputs: Sequence[Variable], context: str) -> None:
        self._steps: list[tuple[Apply, list[Variable]]] = []
        self._places: dict[Variable, int | str] = {}
        self._numbers: list[float] = []
        self._arrays: dict[tuple, Variable] = {}
        self._known: dict[Variable, Any] = {}
        self._moving = set(free)  # A free variable's shape is not known yet, but does not move.
        self.data: dict[str, np.ndarray] = {}
        self.private = False
        self._ends = {output: output.copy() for output in outputs}
        self._outputs = [self._ends[output] for output in outputs]
        for node in toposort(self._outputs):
            self._visit(node)
        self.data["numbers"] = np.array(self._numbers, float)
        self.digest = self._digest([*free, *self._places], context)

    def graph(self, free: Mapping, outputs: Sequence[Variable]) -> tuple[list, list, Callable]:
        """Some of the outputs, with these stand-ins for the free variables.

        Gives the arguments, the outputs, and a function from `data` to the arguments' values.
        """
        new = dict(free)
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
        for v in node.inputs:
            if isinstance(v, Constant | SharedVariable):
                self._known[v] = v.data if isinstance(v, Constant) else v.get_value(borrow=True)
        opaque = isinstance(node.op, HasInnerGraph | basic.AllocEmpty)
        if all(v in self._known for v in node.inputs) and not (
            opaque or node.outputs[0] in self._outputs
        ):
            cells = {v: [self._known.get(v)] for v in (*node.inputs, *node.outputs)}
            with np.errstate(all="ignore"):
                node.op.make_thunk(node, cells, {v: [True] for v in cells}, [], impl="py")()
            self._known |= {v: cells[v][0] for v in node.outputs}
            return
        if not isinstance(node.op, Shape | Shape_i) and self._moving & {*node.inputs}:
            self._moving.update(node.outputs)
        inputs = [
            self._input(node, i) if v in self._known else v for i, v in enumerate(node.inputs)
        ]
        self._steps.append((node, inputs))

    def _input(self, node: Apply, i: int) -> Variable:
        """An argument in place of the node's known input, or else a constant."""
        variable, value = node.inputs[i], self._known[node.inputs[i]]
        if not isinstance(variable.type, pt.TensorType) or self._is_structure(node, i):
            self.private |= np.size(value) > 1 and not isinstance(node.op, Reshape)
            if isinstance(variable.type, pt.TensorType):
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

    def _is_structure(self, node: Apply, i: int) -> bool:
        value, op = np.asarray(self._known[node.inputs[i]]), node.op
        moves = node.outputs[0] in self._moving or node.outputs[0] in self._outputs
        if not (isinstance(op, elemwise.Elemwise) and moves):
            readable = isinstance(op, _READERS) and moves and value.ndim and value.dtype != bool
            return value.dtype.kind != "f" and not readable
        if value.size != 1:
            return False
        if isinstance(op.scalar_op, ps.Pow):
            return i == 1 and abs(value.item()) in (0.5, 1, 2, 3, 4)
        if isinstance(
            op.scalar_op, ps.Switch
        ):  # The branch that is not taken may have no gradient.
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
