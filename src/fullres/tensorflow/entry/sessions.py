"""Runs the calls of a `Session` of TensorFlow 1, whose variables and queues live in it."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...diagnostics.warn import WarnOnce
from ...dispatch.session import Session
from ..core import op_types, tf_private
from ..core.attributes import RESOURCE, VARIANT, is_handle
from ..core.op_types import READ, Role
from ..core.tf_private import tf
from ..core.values import DEAD, Handle, Value
from ..graph.graph import read_session
from ..graph.ref_variables import add_reads
from ..graph.schedule import Instruction, Schedule
from ..graph.session_copy import FedCopy, add_stand_in, empty_like, new_scope
from ..interpreter.interpreter import Call, Interpreter
from ..interpreter.linear import WRITES
from ..interpreter.placement import Placement
from ..interpreter.random_ops import RandomStreams, is_seeded
from ..interpreter.special_ops import as_one_tensor
from ..interpreter.variables import VariableStore
from ..resources.read_ahead import Gate
from .routing import GraphRoute, engine_of
from .session_variables import SessionVariables

# What these make lasts for one call of the session, or cannot be fed to the next.
_BOUND_TO_ONE_CALL = re.compile(
    r"TemporaryVariable$|^MutexLock|Dataset|SessionHandle|AsOptional$|^TensorArray(V2)?$|^Stack$"
)
# For each graph, the copies of its ops with state, by the op's name and the handles that it takes.
_copies: WeakKeyDictionary[Any, dict[tuple[Any, ...], str]] = WeakKeyDictionary()
_streams: WeakKeyDictionary[Any, RandomStreams] = WeakKeyDictionary()  # by TensorFlow's session


class SessionCall:
    """One combination of feeds, fetches and targets, all by their names."""

    def __init__(
        self, session: Session, store: SessionVariables, feeds: Sequence[str],
        fetches: Sequence[str], targets: Sequence[str],
    ) -> None:  # fmt: skip
        self.session, self.feeds, self.fetches, self.targets = session, feeds, fetches, targets
        self.store, graph = store, store.graph
        add_reads(subgraph := read_session(graph, feeds, fetches, targets))
        self.route = GraphRoute(session, Schedule(subgraph))
        self._known: dict[Instruction, list[Value]] = {}  # batches of one shape, without values
        self._inputs: list[Instruction] = []  # These ops run first, to show the batch's shapes.
        self._copy: FedCopy | None = None
        kernels = [each.kernel for each in self.route.schedule.instructions if each.kernel]
        self._seeded = list(filter(is_seeded, kernels))
        self._sort_inputs(graph)
        ops = list(self.route.schedule.all_ops())
        names = [f"{op.name}:0" for op in ops if op.in_session and op.type in op_types.VARIABLES]
        self._variables = store.all_named(names)
        self._keeps_handles = any("Dataset" in op.type for op in ops)
        # Each other write would take calls of the session for itself.
        self._can_hold = all(op.type in WRITES for op in ops if op_types.is_write(op.type))

    def __call__(
        self, tf_session: Any, arrays: Sequence[Any], options: Any, metadata: Any,
        natively: Callable[[], list[Any]],
    ) -> list[Any]:  # fmt: skip
        """Return the fetched arrays. `natively` leaves the whole call to TensorFlow."""
        route, schedule, streams = self.route, self.route.schedule, _streams.get(tf_session)
        if streams and any(map(streams.has_skipped, self._seeded)):
            route.require_interpreter()
        if not route.may_be_large(lambda: [np.asarray(array).nbytes for array in arrays]):
            self.store.release(self._variables, self._keeps_handles)
            return natively()
        small = {name: array for name, array in zip(self.feeds, arrays) if np.ndim(array) == 0}
        names = [f"{each.op.name}:{i}" for each in self._inputs for i in range(len(each.outputs))]
        batch = tf_private.session_run(tf_session, small, names, [], options) if names else []
        shapes = tuple(map(np.shape, (*arrays, *batch)))
        if not route.has_fitted(shapes):
            arguments = [
                Value.of_array(array, instruction.op.types[0], is_shared=True)
                for array, instruction in zip(arrays, schedule.instructions)
            ]
            rest = iter(batch)
            given = {
                each: [Value.of_array(next(rest), dtype) for dtype in each.op.types]
                for each in self._inputs
            }
            with Gate.of(self.session).closed():
                if (
                    not route.fits(shapes, arguments, self._known | given)
                    and not self._has_obstacle
                ):
                    del batch, rest
                    resources = _SessionResources(tf_session, small, options)
                    return self._interpret(resources, arguments, given)
        self.store.release(self._variables, self._keeps_handles)
        if not names:
            return natively()
        copy = self._copy = self._copy or FedCopy(
            tf_session.graph, [*self.feeds, *names], self.fetches, self.targets
        )
        feeds = dict(zip(copy.feeds, (*arrays, *batch)))
        return tf_private.session_run(
            tf_session, feeds, copy.fetches, copy.targets, options, metadata
        )

    def _interpret(
        self,
        resources: "_SessionResources",
        arguments: list[Any],
        given: dict[Instruction, list[Value]],
    ) -> list[Any]:
        placement, schedule = Placement(self.session, engine_of(self.session)), self.route.schedule
        if placement.on_gpu and self._can_hold:
            resources.variables = self.store
            self.store.preload(self._variables)
        else:
            self.store.release(self._variables)
        interpreter = Interpreter(placement, resources)
        with interpreter.running(schedule):
            interpreter.give(given)
            return _fetched(placement, resources, interpreter.run(schedule, arguments))

    def _sort_inputs(self, graph: Any) -> None:
        instructions = self.route.schedule.instructions
        followed = {control for each in instructions for control in each.op.controls}
        for each in [each for each in self.route.inputs if each.op.in_session]:
            op, outputs = each.op, graph.get_operation_by_name(each.op.name).outputs
            if all(tensor.shape.is_fully_defined() for tensor in outputs):
                self._known[each] = [
                    Value(tuple(t.shape.as_list()), n) for t, n in zip(outputs, op.types)
                ]
            elif op in followed or op.name in self.targets or {RESOURCE, VARIANT} & {*op.types}:
                self.route.is_interpreted = True
            else:
                self._inputs.append(each)
        # A copy of a seeded op would have a stream of its own.
        if self._inputs and self._seeded:
            self.route.is_interpreted = True

    @cached_property
    def _has_obstacle(self) -> bool:
        """Return whether only TensorFlow can run the call. Warn, unless it will raise an error."""
        for op in self.route.schedule.all_ops():
            if op.type == "Placeholder" and op.role is not Role.ARGUMENT:
                return True
            if _BOUND_TO_ONE_CALL.search(op.type):
                message = (
                    f"This call of the session runs outside the budget, because its op `{op.name}` "
                    f"({op.type}) cannot be parted from the rest. Run that op in a call of its own."
                )
                WarnOnce(message).give()
                return True
        return False


def _fetched(placement: Placement, resources: "_SessionResources", results: list[Any]) -> list[Any]:
    if any(value is DEAD for value in results):
        message = "Retval does not have value: it is in a branch that was not taken."
        raise tf.errors.InvalidArgumentError(None, None, message)
    handles = [value.name for value in results if isinstance(value, Handle)]
    read = dict(zip(handles, resources.fetch({}, handles, []) if handles else ()))
    results = [as_one_tensor(placement, value) for value in results]
    placement.evaluate([value for value in results if isinstance(value, Value)])
    arrays = [read[v.name] if isinstance(v, Handle) else v.copy_to_host() for v in results]
    return [array[()] if isinstance(array, np.ndarray) else array for array in arrays]


class _SessionResources:
    """Implements `interpreter.Resources`.

    A feed cuts no control edge, so an op that has any would drag the large ops along. Such an op
    is copied into the graph once, with placeholders for its inputs.
    """

    batches = True

    def __init__(self, tf_session: Any, small_feeds: dict[str, Any], options: Any) -> None:
        self.tf_session, self.graph, self.options = tf_session, tf_session.graph, options
        self.small_feeds = small_feeds  # A handle can depend on one, as an iterator's does.
        self.streams = _streams.setdefault(tf_session, RandomStreams())
        self.variables: VariableStore | None = None
        self.copies = _copies.setdefault(self.graph, {})

    def claims(self, instruction: Instruction, inputs: Sequence[Any]) -> bool:
        calls = "f" in instruction.op.attrs  # Only the session knows that function.
        return calls or any(type(value) is Handle for value in inputs)

    def fetch(self, feeds: dict[str, Any], fetches: list[str], targets: list[str]) -> list[Any]:
        feeds = {**self.small_feeds, **feeds}
        return tf_private.session_run(self.tf_session, feeds, fetches, targets, self.options)

    def run(self, calls: Sequence[Call]) -> list[list[Any]]:
        self._copy([call for call in calls if not _runs_as_it_is(*call)])
        feeds, targets, outputs = {}, [], []
        for instruction, inputs in calls:
            op = instruction.op
            if op.type == READ:
                outputs.append([inputs[0].name])
                continue
            is_own = _runs_as_it_is(instruction, inputs)
            name = op.name if is_own else self.copies[_key(instruction, inputs)]
            names: list[Any] = [f"{name}:{i}" for i in range(len(op.types))]
            outputs.append([
                text if not is_handle(dtype) else inputs[0] if instruction.writes else Handle(text)
                for text, dtype in zip(names, op.types)
            ])  # fmt: skip
            if is_own and _makes_handle(instruction):
                continue
            targets.append(name)
            for i, value in enumerate(inputs):
                if isinstance(value, Value):
                    place = _full(op.node_def.input[i]) if is_own else f"{name}_{i}:0"
                    feeds[place] = value.array()
        fetches = list(dict.fromkeys(t for each in outputs for t in each if isinstance(t, str)))
        arrays = dict(
            zip(fetches, self.fetch(feeds, fetches, targets) if fetches or targets else ())
        )
        return [
            [
                Value.of_array(arrays[text], dtype) if isinstance(text, str) else text
                for text, dtype in zip(each, instruction.op.types)
            ]
            for each, (instruction, _) in zip(outputs, calls)
        ]

    def _copy(self, calls: Sequence[Call]) -> None:
        new = {key: call for call in calls if (key := _key(*call)) not in self.copies}
        if not new:
            return
        definition, handles = empty_like(self.graph), {}
        scope, names = new_scope(self.graph), dict[tuple[Any, ...], str]()
        for key, (instruction, inputs) in new.items():
            op, name = instruction.op, f"op{len(names)}"
            node, names[key] = definition.node.add(name=name, op=op.type), f"{scope}/{name}"
            for attr, value in op.node_def.attr.items():
                if not attr.startswith("_"):
                    node.attr[attr].CopyFrom(value)
            for i, value in enumerate(inputs):
                node.input.append(f"{name}_{i}")
                if isinstance(value, Value):
                    holder = definition.node.add(name=f"{name}_{i}", op="Placeholder")
                    holder.attr["dtype"].type = value.dtype
                else:
                    handles[f"{name}_{i}:0"] = tensor = self.graph.get_tensor_by_name(value.name)
                    add_stand_in(definition, f"{name}_{i}", tensor.dtype.as_datatype_enum)
        tf_private.extend_graph(self.graph, definition, handles, scope)
        self.copies.update(names)


def _runs_as_it_is(instruction: Instruction, inputs: list[Any]) -> bool:
    """Return whether the graph's own op can run alone. A random one then keeps its stream."""
    op = instruction.op
    if op.type == READ or (op.in_session and _makes_handle(instruction)):
        return True
    if not op.in_session or any(text.startswith("^") for text in op.node_def.input):
        return False
    return all(
        value.name == _full(text) if isinstance(value, Handle) else op_types.is_random(op.type)
        for value, text in zip(inputs, op.node_def.input)
    )


def _makes_handle(instruction: Instruction) -> bool:
    types = instruction.op.types
    return bool(types) and all(map(is_handle, types)) and not instruction.writes


def _key(instruction: Instruction, inputs: list[Any]) -> tuple[Any, ...]:
    return instruction.op.name, *[value for value in inputs if isinstance(value, Handle)]


def _full(name: str) -> str:
    return name if ":" in name else f"{name}:0"
