"""Runs the calls of `tf.function` and of Keras, whose variables live in eager execution."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any
from weakref import finalize

from ...dispatch.session import Session
from ..core import op_types, tf_private
from ..core.attributes import RESOURCE, VARIANT
from ..core.op_types import Role
from ..core.tf_private import FunctionDef
from ..core.values import Value
from ..graph.graph import read_function
from ..graph.peak_estimate import native_peak
from ..graph.schedule import Instruction, Schedule
from ..interpreter.dataset_loops import fold_dataset_loops
from ..interpreter.interpreter import Call, Interpreter
from ..interpreter.placement import Placement
from ..interpreter.random_ops import RandomStreams, flat_shape, is_seeded
from ..interpreter.variables import VariableStore
from ..interpreter.virtual_tensor import VirtualTensor, hand_over, value_of
from ..resources.read_ahead import Gate
from .eager_variables import EagerVariables
from .routing import GraphRoute, engine_of

_MOST_SHAPES = 256
_LONGEST_DRAW = 1 << 20  # numbers
_numbers = count()


class Function:
    """One concrete function of the program."""

    def __init__(self, session: Session, name: str, variables: EagerVariables) -> None:
        self.session, self.name, self.variables = session, name, variables
        self.route = GraphRoute(session, Schedule(fold_dataset_loops(read_function(name))))
        schedule, self._resources = self.route.schedule, _EagerResources(variables)
        self._keeps_handles = any("Dataset" in op.type for op in schedule.all_ops())
        self._is_forward = name.startswith("__forward")  # It returns its activations to a tape.
        self._seeded = [i for i in schedule.instructions if i.kernel and is_seeded(i.kernel)]
        self._native_calls = Counter[tuple[Any, ...]]()  # by their shapes, if any op is seeded
        self._tensors = [
            i
            for i, instruction in enumerate(schedule.instructions[: len(schedule.arguments)])
            if instruction.op.types != [RESOURCE]
        ]

    def __call__(self, inputs: Sequence[Any], natively: Callable[[str, list[Any]], Any]) -> Any:
        """Return the results. `natively` makes TensorFlow call a function, by its name."""
        route, tensors = self.route, [inputs[i] for i in self._tensors]
        is_virtual = any(type(tensor) is VirtualTensor for tensor in tensors)
        is_virtual = is_virtual or (route.is_interpreted and bool(self._seeded))
        if not is_virtual and not route.may_be_large(lambda: [value_of(t).nbytes for t in tensors]):
            self._note_native_call(tuple(map(tf_private.shape_of, tensors)))
            self._leave_variables(inputs)
            return natively(self.name, list(inputs))
        fetched = self._fetch_inputs(inputs)
        tensors += [tensor for batch in fetched.values() for tensor in batch]
        shapes = tuple(map(tf_private.shape_of, tensors))
        is_virtual = is_virtual or (self._is_forward and not route.leaves_room())
        if is_virtual or not route.has_fitted(shapes):
            arguments = list(map(value_of, inputs))
            given = {each: list(map(Value.of_eager, batch)) for each, batch in fetched.items()}
            with Gate.of(self.session).closed():
                fits = not is_virtual and route.fits(shapes, arguments, given)
                if not fits or (self._is_forward and not route.leaves_room()):
                    del fetched, tensors
                    return self._interpret(arguments, given)
        self._note_native_call(shapes)
        self._leave_variables(inputs)
        if not fetched:
            return natively(self.name, list(inputs))
        return natively(self._remainder.name, [*inputs, *tensors[len(self._tensors) :]])

    @cached_property
    def _inputs(self) -> list[Instruction]:
        """Return the function's own ops that fetch a batch whose shapes are not known ahead."""
        own = {node.name for node in tf_private.function_def(self.name).node_def}
        return [
            each
            for each in self.route.inputs
            if each.op.name in own and each.op.inputs[0].op.role is Role.ARGUMENT
            if any(
                shape is None or None in shape for shape in each.op.attrs.get("output_shapes", ())
            )
        ]

    @cached_property
    def _remainder(self) -> "_Registered":
        """Return the function without its `_inputs`, whose results it takes as arguments."""
        definition, renamed = tf_private.function_def(self.name), {}
        gone = {each.op.name: each.op for each in self._inputs}
        for name, op in gone.items():
            for i, dtype in enumerate(op.types):
                arguments = definition.signature.input_arg
                shapes = definition.arg_attr[len(arguments)].attr["_output_shapes"].list.shape
                shapes.append(op.node_def.attr["output_shapes"].list.shape[i])
                new = arguments.add(name=f"fullres_batch_{len(arguments)}", type=dtype)
                renamed[f"{name}:components:{i}"] = new.name
        for i, node in reversed(list(enumerate(definition.node_def))):
            inputs = [renamed.get(t, t) for t in node.input if t[0] != "^" or t[1:] not in gone]
            node.input[:] = inputs
            if node.name in gone:
                del definition.node_def[i]
        for key, text in list(definition.ret.items()):
            definition.ret[key] = renamed.get(text, text)
        for key in [key for key, name in definition.control_ret.items() if name in gone]:
            del definition.control_ret[key]
            definition.signature.control_output.remove(key)
        if "_input_shapes" in definition.attr:
            del definition.attr["_input_shapes"]
        return _Registered(definition)

    def _fetch_inputs(self, inputs: Sequence[Any]) -> dict[Instruction, list[Any]]:
        fetched = {}
        for each in self._inputs:
            assert each.kernel is not None
            iterator = inputs[self.route.schedule.arguments.index(each.inputs[0])]
            attrs, outputs = each.kernel.flat_attrs, each.kernel.outputs
            fetched[each] = tf_private.execute(each.op.type, [iterator], attrs, outputs)
        return fetched

    def _leave_variables(self, inputs: Sequence[Any]) -> None:
        self.variables.before_op("Dataset" if self._keeps_handles else "Call", inputs)

    def _note_native_call(self, shapes: tuple[Any, ...]) -> None:
        if self._seeded and (
            shapes in self._native_calls or len(self._native_calls) < _MOST_SHAPES
        ):
            self._native_calls[shapes] += 1

    def _catch_up(self, arguments: list[Any], given: dict[Instruction, list[Value]]) -> None:
        """Draw as many numbers as the calls did that TensorFlow has run, so that streams go on."""
        while self._native_calls:
            shapes, calls = self._native_calls.popitem()
            earlier, rest = list(arguments), iter(shapes)
            for i in self._tensors:
                earlier[i] = Value(next(rest), getattr(arguments[i], "dtype", VARIANT))
            batches = {
                each: [Value(shape, value.dtype) for value, shape in zip(values, rest)]
                for each, values in given.items()
            }
            peak = native_peak(self.route.schedule, earlier, batches)
            for each in self._seeded:
                assert each.kernel is not None
                total = calls * peak.draws.get(each, 0) if peak else 0
                self._resources.streams.note(each.kernel, total)
                for start in range(0, total, _LONGEST_DRAW):
                    shape = flat_shape(min(_LONGEST_DRAW, total - start), each.op.attrs["T"])
                    self._resources.run([(each, [shape])])

    def _interpret(self, arguments: list[Any], given: dict[Instruction, list[Value]]) -> list[Any]:
        self.variables.collect()
        placement = Placement(self.session, engine_of(self.session))
        interpreter = Interpreter(placement, self._resources)
        self.route.is_interpreted = self.route.is_interpreted or bool(self._seeded)
        with interpreter.running(self.route.schedule):
            self._catch_up(arguments, given)
            interpreter.give(given)
            return hand_over(placement, interpreter.run(self.route.schedule, arguments))


class _EagerResources:
    """Implements `interpreter.Resources`."""

    batches = False

    def __init__(self, variables: VariableStore) -> None:
        self.streams = RandomStreams()
        self.variables: VariableStore | None = variables

    def claims(self, instruction: Instruction, inputs: Sequence[Any]) -> bool:
        return instruction.op.is_compiled and op_types.is_random(instruction.op.type)

    def run(self, calls: Sequence[Call]) -> list[list[Any]]:
        return [self._run(*call) for call in calls]

    def _run(self, instruction: Instruction, inputs: list[Value]) -> list[Value]:
        op, kernel = instruction.op, instruction.kernel
        assert kernel is not None
        name, attrs = op.type, kernel.flat_attrs
        if op_types.is_random(op.type):
            # Each random op of a graph has a stream of its own, and XLA has other generators.
            instruction.cached = instruction.cached or _Registered(_alone(instruction, inputs))
            name, attrs = instruction.cached.name, ()
        results = tf_private.execute(name, [v.eager() for v in inputs], attrs, kernel.outputs)
        return [Value.of_eager(each, is_shared=op.type == "ReadVariableOp") for each in results]


class _Registered:
    """A function that TensorFlow can call under `name`, for as long as this object lives."""

    def __init__(self, definition: Any) -> None:
        self.name = definition.signature.name = f"__fullres_{next(_numbers)}"
        finalize(self, tf_private.add_function(definition)).atexit = False


def _alone(instruction: Instruction, inputs: list[Value]) -> Any:
    """Return a function that consists of this one op."""
    op, definition = instruction.op, FunctionDef()
    signature, node = definition.signature, definition.node_def.add(name="op", op=op.type)
    signature.is_stateful = True
    for name, attr in op.node_def.attr.items():
        if not name.startswith("_"):
            node.attr[name].CopyFrom(attr)
    for i, value in enumerate(inputs):
        node.input.append(signature.input_arg.add(name=f"input_{i}", type=value.dtype).name)
    for output, dtype in zip(tf_private.op_def(op.type).output_arg, op.types):
        result = signature.output_arg.add(name=f"result_{output.name}", type=dtype)
        definition.ret[result.name] = f"op:{output.name}:0"
    if op.is_compiled:
        definition.attr["_XlaMustCompile"].b = True
    return definition
