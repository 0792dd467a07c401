"""Runs a graph for a GPU, where the host must hand out work faster than the kernels do it.

The ops run in a fixed order. A stretch of them is recorded when it first runs, and that program
serves for as long as its inputs keep their shapes. An op whose result cannot be foreseen from
shapes ends a stretch, and runs by itself. Variables are read and written in a transaction.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from ...dispatch.front_end import as_backward_pass, is_short
from ...dispatch.pytorch import torch_private
from ..core import op_types
from ..core.attributes import TORCH_TYPES
from ..core.kernel import Kernel
from ..core.op_types import READ, Role
from ..core.tf_private import tf
from ..core.values import DEAD, Handle, Value
from ..graph.linear_order import LinearOrder, Phase
from ..graph.schedule import Instruction, Schedule
from ..ops import UPDATES
from .program import GraphProgram
from .recorder import Operand, Recorder, Symbol
from .special_ops import as_gather, cached_shapes, constant, merge
from .variables import Transaction

# Stretches end at multiples of this, so that the optimiser's outlast a change of the input's size.
_STRETCH = 256
_MOST_PROGRAMS = 8  # for one stretch
_READS = {READ, "ReadVariableOp"}
_ASSIGNS = {"Assign", "AssignVariableOp"}
_SUMS = {
    "AssignAdd": "AddV2", "AssignAddVariableOp": "AddV2",
    "AssignSub": "Sub", "AssignSubVariableOp": "Sub",
}  # fmt: skip
WRITES = {*_ASSIGNS, *_SUMS, *UPDATES}
_ON_VARIABLES = {*_READS, *WRITES, "ResourceGather", "VariableShape"}

Outcome = tuple[list[Any], list[Symbol] | None]  # Without symbols, the op ends its stretch.


@dataclass
class GraphPlan:
    order: LinearOrder
    programs: dict[int, list[GraphProgram]] = field(default_factory=dict)  # by their starts
    was_short: bool = False  # of memory. From then on the engine sees all ops on activations.


_plans: WeakKeyDictionary[Schedule, GraphPlan] = WeakKeyDictionary()


class SingleOps(Protocol):
    def run_alone(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        """Return the results of an op that no program can hold. It may empty `inputs`."""

    def release_signals(self) -> None:
        """Let a Ctrl-C through that has waited since the last writes."""


class LinearExecution:
    """One pass through one graph."""

    def __init__(
        self, ops: SingleOps, transaction: Transaction, schedule: Schedule, arguments: list[Any]
    ) -> None:
        self.ops, self.transaction, self.schedule = ops, transaction, schedule
        self.placement = transaction.placement
        if schedule not in _plans:
            _plans[schedule] = GraphPlan(LinearOrder(schedule))
        self.plan = _plans[schedule]
        self.order, self.programs = self.plan.order, self.plan.programs
        self.values: list[Any] = [None] * len(schedule.uses)
        self.dead: set[int] = set()
        self.position = 0
        for place, value in zip(schedule.arguments, arguments):
            self.values[place] = value if schedule.uses[place] else None
        arguments.clear()

    def finish(self) -> list[Any]:
        for i, phase in enumerate(self.order.phases):
            if phase.is_backward:
                as_backward_pass(partial(self._advance, phase))
            elif i and not phase.has_layers and torch_private.backward_pass() < 0:
                with torch.no_grad():  # An optimiser's ops do not begin the next step.
                    self._advance(phase, is_update=True)
            else:
                self._advance(phase)
        results = [self.values[place] for place in self.schedule.results]
        if self.schedule.writes:
            values = [value for value in results if type(value) is Value]
            self.placement.evaluate([v for v in values if v.nbytes < self.placement.large])
            self.transaction.commit()
        return results

    def _advance(self, phase: Phase, is_update: bool = False) -> None:
        stop, plan, engine = phase.stop, self.plan, self.placement.engine
        if phase.has_layers:
            self.ops.release_signals()
        if self.schedule.has_backward:
            torch.empty(0, device=engine.device)  # It counts steps, even if it sees no other op.
        while (start := self.position) < stop:
            programs = self.programs.get(start, ())
            plan.was_short = plan.was_short or is_short(engine)
            options = not plan.was_short or (is_update and not engine.forced), not is_update
            for program in programs:
                if program.run(self.values, self.dead, self.transaction, *options):
                    self.position = program.stop
                    break
            else:
                program = self._record(min(stop, start - start % _STRETCH + _STRETCH), is_update)
                if program.stop > start:
                    self.programs[start] = [program, *programs][:_MOST_PROGRAMS]

    def _record(self, stop: int, is_update: bool) -> GraphProgram:
        """Run ops until `stop`, or up to and with the first that a program cannot hold."""
        recorder, last_use = Recorder(self.placement, is_update), self.order.last_use
        numbers = set[int]()
        while self.position < stop:
            position, instruction = self.position, self.order.instructions[self.position]
            inputs = [self.values[place] for place in instruction.inputs]
            outcome = self._run(recorder, instruction, inputs)
            for place in instruction.inputs:
                if last_use[place] == position:
                    self.values[place] = None
            results, symbols = outcome or (self._alone(instruction, inputs), None)
            for place, value in zip(instruction.outputs, results):
                self.values[place] = value if last_use[place] > position else None
            self.position += 1
            if symbols is None:
                return recorder.finish(position, last_use)
            recorder.places.update(zip(instruction.outputs, symbols))
            recorder.program.controls.update(n for n in instruction.controls if n not in numbers)
            numbers.add(instruction.number)
        return recorder.finish(stop, last_use)

    def _is_dead(self, instruction: Instruction, inputs: list[Any]) -> bool:
        return any(v is DEAD for v in inputs) or not self.dead.isdisjoint(instruction.controls)

    def _alone(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        op = instruction.op
        if op.role is Role.MERGE:
            results = merge(inputs)
            if results[0] is DEAD:
                self.dead.add(instruction.number)
            return results
        if self._is_dead(instruction, inputs):
            self.dead.add(instruction.number)
            return [DEAD] * len(op.types)
        if op.role is Role.SWITCH:
            return [DEAD, inputs[0]] if inputs[1].array() else [inputs[0], DEAD]
        if op.role is Role.SHAPE:
            return cached_shapes(instruction, inputs)
        if op.role in (Role.KERNEL, Role.STATEFUL):
            store = self.transaction.store
            variables = [variable for variable in map(store.find, inputs) if variable]
            if variables or op.role is Role.STATEFUL:  # It may look at them, or end the data.
                self.transaction.commit()
                store.release(variables, for_good="Dataset" in op.type)
        return self.ops.run_alone(instruction, inputs)

    def _run(
        self, recorder: Recorder, instruction: Instruction, inputs: list[Any]
    ) -> Outcome | None:
        """Run an op that a program may be able to hold, or else return None."""
        op, kernel = instruction.op, instruction.kernel
        if self._is_dead(instruction, inputs):
            return None

        def operands() -> list[Operand]:
            return [(v, recorder.at(place, v)) for place, v in zip(instruction.inputs, inputs)]

        are_tensors = all(type(value) is Value for value in inputs)
        if op.role is Role.FORWARD:
            return inputs, [symbol for _, symbol in operands()]
        if op.role is Role.CONSTANT:
            results = instruction.cached = instruction.cached or constant(instruction)
        elif op.role is Role.SHAPE and are_tensors:
            operands()
            results = cached_shapes(instruction, inputs)
        elif op.in_session and op.type in op_types.VARIABLES:
            results = [Handle(f"{op.name}:0")]
        elif op.type in _ON_VARIABLES:
            return self._on_variables(recorder, instruction, operands())
        elif kernel and are_tensors and _is_pure(instruction, inputs):
            if kernel.type == "EnsureShape":
                is_met = tf.TensorShape(op.attrs["shape"]).is_compatible_with(inputs[0].shape)
                return (inputs, [operands()[0][1]]) if is_met else None
            if (kept := _unchanged(kernel.type, inputs)) is not None:
                return [inputs[kept]], [operands()[kept][1]]
            return self._compute(recorder, kernel, operands())
        else:
            return None
        return results, list(map(recorder.constant, results))

    def _compute(self, recorder: Recorder, kernel: Kernel, operands: list[Operand]) -> Outcome:
        on_device = self.placement.translates(kernel, [value for value, _ in operands])
        return recorder.compute(kernel, operands, on_device)

    def _on_variables(
        self, recorder: Recorder, instruction: Instruction, operands: list[Operand]
    ) -> Outcome | None:
        """Return None for a call that TensorFlow would reject, so that the error is its own."""
        op, kernel, transaction = instruction.op, instruction.kernel, self.transaction
        count = UPDATES[op.type].variables if op.type in UPDATES else 1
        handles, rest = operands[:count], operands[count:]
        variables = [v for handle, _ in handles if (v := transaction.store.find(handle))]
        dtype = op.types[0] if op.type in _READS else op.attrs.get("dtype") or op.attrs.get("T")
        if dtype is None:  # It only asks for the shape.
            dtype = next((each.value.dtype for each in variables if each.value), 0)
        are_tensors = dtype in TORCH_TYPES and all(type(value) is Value for value, _ in rest)
        if len(set(variables)) < count or not are_tensors:
            return None
        old = [value for each in variables if (value := transaction.read(each, dtype))]
        if len(old) < count or not _suits(instruction, old, [value for value, _ in rest]):
            return None
        for (_, symbol), variable in zip(handles, variables):
            if symbol.constant is None:
                recorder.expect(symbol, variable)
        state = [(value, recorder.in_variable(v, value)) for v, value in zip(variables, old)]
        if op.type in _READS:
            self.placement.weights.add(old[0].shape)
            return old, [state[0][1]]
        if op.type == "VariableShape":
            shapes = cached_shapes(instruction, old)
            return shapes, list(map(recorder.constant, shapes))
        assert kernel is not None
        if op.type == "ResourceGather":
            gather, axis = as_gather(kernel, rest[0][0])
            return self._compute(recorder, gather, [*state, *rest, (axis, recorder.constant(axis))])
        symbols: list[Symbol] | None
        if op.type in _ASSIGNS:
            new, symbols = [rest[0][0]], [rest[0][1]]
        elif op.type in _SUMS:
            new, symbols = self._compute(
                recorder, kernel.like(_SUMS[op.type], T=dtype), state + rest
            )
        else:
            new, symbols = recorder.compute(kernel, state + rest, True)
        transaction.writes.update(zip(variables, new))
        passed = handles[: len(op.types)]  # A reference variable is the op's result.
        if symbols is not None:
            recorder.written.update(zip(variables, symbols))
        return [v for v, _ in passed], None if symbols is None else [s for _, s in passed]


def _is_pure(instruction: Instruction, inputs: list[Value]) -> bool:
    """Return whether an op only computes numbers from numbers."""
    op = instruction.op
    if op.role is not Role.KERNEL or op_types.is_random(op.type) or op.type == "SpaceToBatchND":
        return False
    types = [*op.types, *[value.dtype for value in inputs]]
    return "f" not in op.attrs and all(dtype in TORCH_TYPES for dtype in types)


def _unchanged(op_type: str, inputs: list[Value]) -> int | None:
    """Return the position of the input that is also the result, as in `x * 1`."""
    for i in (0, 1) if op_type in op_types.NEUTRALS else ():
        other = inputs[1 - i]
        if other.is_constant and not other.shape and other.array() == op_types.NEUTRALS[op_type]:
            return i
    return None


def _suits(instruction: Instruction, old: list[Value], operands: list[Value]) -> bool:
    op, shape = instruction.op, old[0].shape
    if op.type in _ASSIGNS:
        return operands[0].shape == shape or not op.attrs.get("validate_shape")
    if op.type in _SUMS:
        return operands[0].shape == shape
    if op.type not in UPDATES:
        return True
    if op.type.startswith("ResourceScatter"):
        indices, rows = operands
        is_met = bool(shape) and rows.shape in ((), indices.shape + shape[1:])
        return is_met and old[0].is_floating and bool(old[0].nbytes)
    shapes = sorted([value.shape for value in (*old, *operands)], reverse=True)
    return old[0].is_floating and shapes == [shape] * (len(old) + 1) + [()] * (len(operands) - 1)
