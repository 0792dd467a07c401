"""Foresees the memory that TensorFlow itself would need for a graph, from its shape inference.

The graph is copied with the real shapes of its inputs, without its writes, and with each branch and
each loop's body once. The answer only decides who runs the graph, so it may be rough.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ..core import op_types, tf_private
from ..core.attributes import REFERENCE, RESOURCE, TORCH_TYPES
from ..core.op_types import READ, Role
from ..core.tf_private import tf
from ..core.values import Value
from .schedule import Instruction, Schedule

_LONGEST_CONSTANT = 1024  # bytes. A larger one is no shape, so its values do not matter.
_MANY, _LONG_AXIS = 256, 4096  # These stand for an unknown batch size, and any other unknown size.
_FETCHES = {"IteratorGetNext", "IteratorGetNextSync"}


class NativePeak(NamedTuple):
    nbytes: int
    largest: int  # of the activations that a translated op reads or makes
    variables: int  # These bytes are not part of the peak.
    draws: dict[Instruction, int]  # how many numbers each random op outside a loop draws


def native_peak(
    schedule: Schedule, arguments: Sequence[Any], given: Mapping[Instruction, list[Value]]
) -> NativePeak | None:
    """Return the peak, or None if the shapes are unknown or contradict each other."""
    copy = _Copy(given)
    kept = copy.add(schedule, [copy.stand_in(value) for value in arguments], False)
    if copy.is_blind:
        return None
    with tf.Graph().as_default() as graph:
        try:
            tf.graph_util.import_graph_def(copy.graph_def, name="")
        except (ValueError, TypeError, tf.errors.OpError):
            return None
    tensors = {tensor.name: tensor for op in graph.get_operations() for tensor in op.outputs}
    shapes = {
        name: t.shape.as_list() if t.shape.rank is not None else None for name, t in tensors.items()
    }
    sizes = {
        name: t.dtype.size if t.dtype.as_datatype_enum in TORCH_TYPES else 0
        for name, t in tensors.items()
    }
    return _peak(copy.entries, kept, shapes, sizes, copy.variable_bytes())


class _CopiedOp(NamedTuple):
    """An op of the copy, with the names of its tensors there."""

    instruction: Instruction
    inputs: list[str]
    outputs: list[str]
    in_loop: bool


class _Copy:
    def __init__(self, given: Mapping[Instruction, list[Value]]) -> None:
        self.given, self.graph_def = given, tf.compat.v1.GraphDef()
        self.graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
        self.entries: list[_CopiedOp] = []
        self.is_blind = False  # whether a batch has an unknown number of axes
        self._fetched: set[str] = set()  # the optionals that hold a batch

    def stand_in(self, value: Any) -> str:
        """Add a tensor with the shape and the type of a value."""
        if not isinstance(value, Value):
            return self._placeholder(tf.variant.as_datatype_enum)
        variable = value.dtype == RESOURCE and tf_private.variable_shape(value.eager())
        if not variable:
            return self._placeholder(value.dtype, value.shape)
        node = self._node("VarHandleOp")
        node.attr["shape"].shape.CopyFrom(variable[0])
        node.attr["dtype"].type = variable[1]
        return f"{node.name}:0"

    def add(self, schedule: Schedule, arguments: Sequence[str], in_loop: bool) -> list[str]:
        """Add a graph's ops, and return its results."""
        names = dict(zip(schedule.arguments, arguments))
        for instruction in schedule.instructions:
            if instruction.op.role is not Role.ARGUMENT:
                inputs = [names[place] for place in instruction.inputs]
                names.update(zip(instruction.outputs, self._op(instruction, inputs, in_loop)))
        return [names[place] for place in schedule.results]

    def variable_bytes(self) -> int:
        attrs = [node.attr for node in self.graph_def.node if node.op in op_types.VARIABLES]
        return sum(
            _known(tf.TensorShape(each["shape"].shape).as_list())
            * TORCH_TYPES[each["dtype"].type].itemsize
            for each in attrs
            if each["dtype"].type in TORCH_TYPES and not each["shape"].shape.unknown_rank
        )

    def _op(self, instruction: Instruction, inputs: list[str], in_loop: bool) -> list[str]:
        op, bodies = instruction.op, instruction.bodies
        if op.type in op_types.BRANCHES:
            return [self.add(body, inputs[1:], in_loop) for body in bodies][-1]
        if op.type == op_types.DATASET_LOOP:
            return self._dataset_loop(instruction, inputs)
        if bodies:
            return self.add(bodies[-1], inputs, True)[-len(op.types) :]
        if op.role is Role.FORWARD or op.type == READ:
            return inputs
        if op.role is Role.MERGE:
            return [inputs[-1], self._placeholder(op.types[1], ())]
        if op.role is Role.SWITCH or instruction.writes:
            return inputs[:1] * len(op.types)
        if instruction in self.given:
            outputs = list(map(self.stand_in, self.given[instruction]))
        elif op.type in _FETCHES or (op.type == "OptionalGetValue" and inputs[0] in self._fetched):
            outputs = self._batch(op.attrs["output_types"], op.attrs["output_shapes"])
        elif op.role is Role.CONSTANT and op.attrs["value"].ByteSize() > _LONGEST_CONSTANT:
            shape = [dim.size for dim in op.attrs["value"].tensor_shape.dim]
            outputs = [self._placeholder(op.types[0], shape)]
        elif any(attr.HasField("func") for attr in op.node_def.attr.values()):
            outputs = [self._placeholder(dtype % REFERENCE) for dtype in op.types]
        else:
            node = self._node(op.type)
            node.input.extend(inputs)
            for name, attr in op.node_def.attr.items():
                if not name.startswith("_"):
                    node.attr[name].CopyFrom(attr)
            outputs = [f"{node.name}:{i}" for i in range(len(op.types))]
        if op.type == "IteratorGetNextAsOptional":
            self._fetched.update(outputs)
        self.entries.append(_CopiedOp(instruction, inputs, outputs, in_loop))
        return outputs

    def _dataset_loop(self, instruction: Instruction, inputs: list[str]) -> list[str]:
        attrs = instruction.op.attrs
        element = self._batch(attrs["output_types"], attrs["output_shapes"])
        for stage, body in zip(attrs["stages"], instruction.bodies):
            state = inputs[stage.state]
            results = self.add(body, [*state, *element, *inputs[stage.captured]], True)
            if stage.type == "ScanDataset":
                element = results[len(state) :]
        return results

    def _batch(self, types: list[int], shapes: list[Any]) -> list[str]:
        """Add a batch that is only fetched while the graph runs, and take it to be a large one."""
        guesses = [
            shape and [size or (_LONG_AXIS if axis else _MANY) for axis, size in enumerate(shape)]
            for shape in shapes
        ]
        self.is_blind = self.is_blind or None in shapes
        return list(map(self._placeholder, types, guesses))

    def _placeholder(self, dtype: int, shape: Sequence[int] | None = None) -> str:
        node = self._node("Placeholder")
        node.attr["dtype"].type = dtype
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        return f"{node.name}:0"

    def _node(self, op_type: str) -> Any:
        return self.graph_def.node.add(name=f"n{len(self.graph_def.node)}", op=op_type)


def _peak(
    entries: list[_CopiedOp],
    kept: list[str],
    shapes: dict[str, Any],
    item_sizes: dict[str, int],
    variables: int,
) -> NativePeak:
    sizes = {name: item_sizes[name] * _known(shape) for name, shape in shapes.items()}
    last = {name: i for i, entry in enumerate(entries) for name in (*entry.outputs, *entry.inputs)}
    last.update(dict.fromkeys(kept, len(entries)))
    weights, trips = set(), 1
    for instruction, inputs, outputs, _ in entries:
        op_type = instruction.op.type
        if op_type in ("ReadVariableOp", "VariableV2", "Variable"):
            weights.add(tuple(shapes[outputs[0]] or ()))
        elif op_type in ("TensorListFromTensor", "TensorArrayScatterV3"):
            trips = max(trips, _known((shapes[inputs[2 * ("Array" in op_type)]] or [])[:1]))
    live: dict[str, int] = {}
    used = peak = largest = working = 0
    for i, (instruction, inputs, outputs, in_loop) in enumerate(entries):
        op, kernel = instruction.op, instruction.kernel
        for name in outputs:
            if shapes[name] is None or None in shapes[name]:
                # The size depends on data. Take the op to make as much as it reads.
                growth = 2 if op_types.is_convolution(op.type) else 1
                read = max(
                    [sizes[n] for n in inputs if tuple(shapes[n] or ()) not in weights], default=0
                )
                sizes[name] = max(sizes[name], growth * read)
            if op.role is Role.KERNEL or op_types.is_input(op.type) or op_types.is_random(op.type):
                live[name] = 0 if op.type in ("Reshape", "Squeeze", "ExpandDims") else sizes[name]
                used += live[name]
        if in_loop and op_types.is_accumulating(op.type):
            used += trips * max(sizes[name] for name in inputs[1:])
        if kernel and kernel.translation:
            touched = [n for n in (*inputs, *outputs) if tuple(shapes[n] or ()) not in weights]
            largest = max([largest, *[sizes[name] for name in touched]])
        if instruction.has_layers:  # Such kernels copy their operands into other layouts.
            working = max(working, sum(sizes[name] for name in (*inputs, *outputs)))
        peak = max(peak, used)
        for name in (*inputs, *outputs):
            is_gradient = name in outputs and tuple(shapes[name] or ()) in weights
            if last[name] == i and not is_gradient:
                used -= live.pop(name, 0)
    draws = {
        entry.instruction: _known(shape)
        for entry in entries
        if op_types.is_random(entry.instruction.op.type) and not entry.in_loop
        if (shape := shapes[entry.outputs[0]]) is not None and None not in shape
    }
    return NativePeak(peak + working, largest, variables, draws)


def _known(shape: Sequence[int | None] | None) -> int:
    return prod(n for n in shape or () if n is not None)
