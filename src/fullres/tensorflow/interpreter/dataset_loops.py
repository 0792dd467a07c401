"""Folds a loop over a data set into one op, so that the layers in its body reach the interpreter.

Inside a `tf.function`, AutoGraph writes `for x in dataset` as a chain of data sets. The loop's body
is the scan's function, and the middle link is there only if the loop has a `break`.

    dataset ─► ScanDataset ─► TakeWhileDataset ─► ReduceDataset
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core import op_types, tf_private
from ..core.op_types import DATASET_LOOP, Role
from ..core.tf_private import tf
from ..core.values import Value
from ..graph.graph import GraphOp, Subgraph, read_function
from ..graph.schedule import Instruction, Schedule
from ..graph.while_loops import in_order
from ..resources.read_ahead import Gate
from .random_ops import RandomStreams

_REDUCE, _SCAN, _TAKE_WHILE = "ReduceDataset", "ScanDataset", "TakeWhileDataset"


class Stage(NamedTuple):
    """One link of the chain, with the places of its operands among the loop's inputs."""

    type: str
    state: slice
    captured: slice


def fold_dataset_loops(graph: Subgraph) -> Subgraph:
    """Replace each reduction that runs layers, in branches and loops too, and return the graph."""
    for op in graph.ops:
        for body in op.bodies:
            fold_dataset_loops(body)
        if op.type == _REDUCE:
            _fold(op)
    if not any(op.type == DATASET_LOOP for op in graph.ops):
        return graph
    # The links of a folded chain would only make TensorFlow hold on to the loop's variables.
    read = {op for op, _ in graph.results}
    for op in reversed(in_order(graph.ops)):
        if op.type in (_SCAN, _TAKE_WHILE) and op not in read:
            op.type, op.role, op.inputs = "NoOp", Role.FORWARD, []
        elif op in read or op.role is not Role.FORWARD:
            read.update(source for source, _ in op.inputs)
    return graph


def _fold(reduction: GraphOp) -> None:
    chain = [reduction]
    while (source := _source_of(chain[0])).type in (_SCAN, _TAKE_WHILE):
        chain.insert(0, source)
    bodies = [
        fold_dataset_loops(read_function(op.attrs.get("f") or op.attrs["predicate"], f"{op.name}/"))
        for op in chain
    ]
    if not any(map(_has_layers, bodies)):
        return
    inputs, stages = chain[0].inputs[:1], []
    for op in chain:
        start, middle = len(inputs), len(inputs) + len(op.attrs.get("Tstate", ()))
        inputs += op.inputs[1:]
        stages.append(Stage(op.type, slice(start, middle), slice(middle, len(inputs))))
    states = _length(stages[0].state)
    element = bodies[0].arguments[states : len(bodies[0].arguments) - _length(stages[0].captured)]
    reduction.controls = [control for op in chain for control in op.controls]
    reduction.type, reduction.role = DATASET_LOOP, Role.FUNCTIONAL
    reduction.inputs, reduction.bodies = inputs, bodies
    reduction.attrs = {
        "stages": stages,
        "output_types": [argument.types[0] for argument in element],
        "output_shapes": _shapes_of(chain[0], states, len(element)),
    }


def _length(places: slice) -> int:
    return places.stop - places.start


def _source_of(op: GraphOp) -> GraphOp:
    source, position = op.inputs[0]
    while source.role is Role.FORWARD:
        source, position = source.inputs[position]
    return source


def _shapes_of(op: GraphOp, first: int, count: int) -> list[Any]:
    """Return the shapes that an op's function was traced with, for some of its arguments."""
    attrs = tf_private.function_def(op.attrs.get("f") or op.attrs["predicate"]).arg_attr
    protos = [attrs[i].attr["_output_shapes"].list.shape for i in range(first, first + count)]
    shapes = [tf.TensorShape(each[0] if each else None) for each in protos]
    return [None if shape.rank is None else shape.as_list() for shape in shapes]


def _has_layers(graph: Subgraph) -> bool:
    return any(op_types.is_layer(op.type) or any(map(_has_layers, op.bodies)) for op in graph.ops)


def restart_streams(bodies: list[Schedule], streams: RandomStreams) -> None:
    """Begin the random ops anew, as TensorFlow does: it makes their kernels for each loop."""
    for instruction in (each for body in bodies for each in body.instructions):
        restart_streams(instruction.bodies, streams)
        if instruction.kernel and op_types.is_random(instruction.op.type):
            instruction.cached = None
            streams.forget(instruction.kernel)


def run(
    loop: Instruction, inputs: list[Any], call: Callable[[Schedule, list[Any]], list[Any]],
    gate: Gate,
) -> list[Any]:  # fmt: skip
    """Return a loop's results. `call` runs one of its bodies."""
    stages = loop.op.attrs["stages"]
    for element in _elements(inputs[0], loop.op.attrs, gate):
        for stage, body in zip(stages, loop.bodies):
            state = inputs[stage.state]
            results = call(body, [*state, *element, *inputs[stage.captured]])
            if stage.type != _TAKE_WHILE:
                inputs[stage.state], element = results[: len(state)], results[len(state) :]
            elif not results[0].array():
                return inputs[stages[-1].state]
    return inputs[stages[-1].state]


def _elements(dataset: Value, attrs: dict[str, Any], gate: Gate) -> Iterator[list[Value]]:
    types = attrs["output_types"]
    flat = "output_types", types, "output_shapes", attrs["output_shapes"]
    iterator = tf_private.execute("AnonymousIteratorV3", [], flat, 1)
    tf_private.execute("MakeIterator", [dataset.eager(), *iterator], (), 0)
    while True:
        try:
            with gate.opened():
                element = tf_private.execute("IteratorGetNext", iterator, flat, len(types))
        except tf.errors.OutOfRangeError:
            return
        yield list(map(Value.of_eager, element))
