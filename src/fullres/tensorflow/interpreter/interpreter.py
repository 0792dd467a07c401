"""Runs a graph op by op: the large ones in the engine, and the others in TensorFlow.

Whatever needs numbers from the engine waits until nothing else can run, so that one pass computes
them all. So do a session's ops with state, which then share one call. The writes to variables and
the small ops that lead up to them come last, after everything that could run out of memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from heapq import heappop, heappush
from operator import is_
from typing import Any, Protocol

import torch

from ...dispatch.front_end import as_backward_pass, in_this_thread
from ...dispatch.pytorch import torch_private
from ..core import op_types
from ..core.op_types import READ, Role
from ..core.values import DEAD, Value
from ..graph.schedule import Instruction, Schedule
from ..resources import host_memory
from ..resources.read_ahead import Gate
from . import dataset_loops
from .drawn import Drawn
from .linear import LinearExecution
from .placement import Placement
from .random_ops import DRAWS, RandomStreams
from .special_ops import as_constants, cached_shapes, constant, merge, run_special
from .variables import Transaction, VariableStore

_FOLDED = 256  # Results of constants are kept from run to run, up to this many bytes.
Call = tuple[Instruction, list[Any]]  # with its inputs


class Resources(Protocol):
    """Runs the ops with state where that state lives: in a session, or in eager execution."""

    batches: bool  # whether a call costs so much that ops should share it
    streams: RandomStreams
    variables: VariableStore | None  # None if they are to stay in TensorFlow

    def claims(self, instruction: Instruction, inputs: Sequence[Any]) -> bool:
        """Return whether an op without state has to run there too."""

    def run(self, calls: Sequence[Call]) -> list[list[Any]]:
        """Run ops that do not depend on each other, and return the results of each."""


class Interpreter:
    """Serves one call of a function or a session, with all the graphs inside it."""

    def __init__(self, placement: Placement, resources: Resources) -> None:
        self.placement, self.resources = placement, resources
        self.given: dict[Instruction, list[Value]] = {}  # the results of ops that have run already
        self._held: ExitStack | None = None
        store = resources.variables if placement.on_gpu else None
        self._transaction = store and Transaction(placement, store, self.hold_signals)

    @contextmanager
    def running(self, schedule: Schedule) -> Iterator[None]:
        """Hold for the length of the call, until its results have been handed over."""
        with joined(records=schedule.has_backward), self.placement.cpu_time.call():
            try:
                yield
            finally:
                self.given.clear()
                if self._transaction:
                    self._transaction.close()
                self.release_signals()
        holds_back = Gate.of(self.placement.session).holds_back
        if self.placement.engine.backend.is_host and (holds_back or schedule.writes):
            with self.placement.session.working("an input") as engine:
                host_memory.leave_room(engine, for_a_batch=holds_back)

    def give(self, given: dict[Instruction, list[Value]]) -> None:
        """Take over the results of the ops that have run already."""
        while given:
            instruction, results = given.popitem()
            self.given[instruction] = self.placement.arrived(results)
        with self.placement.session.working("an input") as engine:
            host_memory.trim(engine)

    def run(self, schedule: Schedule, arguments: list[Any]) -> list[Any]:
        """Return a graph's results. The list of arguments is emptied, so that they can be freed."""
        execution = (
            LinearExecution(self, self._transaction, schedule, arguments)
            if self._transaction
            else _Execution(self, schedule, arguments)
        )
        try:
            return [v.value(self.placement) if type(v) is Drawn else v for v in execution.finish()]
        finally:
            execution.values.clear()  # A traceback would keep them alive.

    def run_alone(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        """Run one op at once, in the engine or in TensorFlow."""
        if instruction in self.given:
            return self.given.pop(instruction)
        if instruction.op.role is Role.FUNCTIONAL:
            return self.functional(instruction, inputs)
        if (results := self.special(instruction, inputs)) is not None:
            return results
        if instruction.op.role is Role.STATEFUL or self.resources.claims(instruction, inputs):
            return self.with_state([(instruction, inputs)])[0]
        assert instruction.kernel is not None
        return self.placement.run(instruction.kernel, inputs)

    def special(self, instruction: Instruction, inputs: list[Any]) -> list[Any] | None:
        """Return the results of an op on containers or of a large draw, and None for others."""
        op, kernel, placement = instruction.op, instruction.kernel, self.placement
        if kernel and (results := run_special(placement, kernel, inputs)) is not None:
            return results
        if kernel and op.type in DRAWS:

            def own(shape: Value) -> Value:
                return self.resources.run([(instruction, [shape, *inputs[1:]])])[0][0]

            return self.resources.streams.draw(placement, kernel, inputs, own, op.is_compiled)
        return None

    def with_state(self, calls: Sequence[Call]) -> list[list[Any]]:
        """Run ops with state that do not depend on each other, and return their results."""
        placement = self.placement
        values = [value for _, inputs in calls for value in inputs if isinstance(value, Value)]
        placement.evaluate(values)
        if any(instruction.writes for instruction, _ in calls):
            for value in values:
                if value.in_engine:
                    value.array()  # This can still fail, and then nothing has been written.
            self.hold_signals()
        may_wait = any(op_types.may_block(instruction.op.type) for instruction, _ in calls)
        kernel = calls[0][0].kernel
        is_timed = kernel is not None and len(calls) == 1 and not op_types.is_input(kernel.type)
        with (
            Gate.of(placement.session).opened() if may_wait else nullcontext(),
            placement.on_the_cpu(kernel, values) if kernel and is_timed else nullcontext(),
        ):
            results = self.resources.run(calls)
        for (instruction, _), each in zip(calls, results):
            if instruction.op.type in (READ, "ReadVariableOp"):
                placement.weights.add(each[0].shape)
                if placement.engine.backend.is_host and each[0].nbytes >= placement.large:
                    placement.tensor_of(each[0])  # A session's copy can spill from now on.
            else:
                placement.arrived([value for value in each if isinstance(value, Value)])
        return results

    def hold_signals(self) -> None:
        """Make Ctrl-C wait, so that it finds the variables either all updated or none."""
        if self._held is None:
            self._held = ExitStack()
            self._held.enter_context(self.placement.session.holding_signals())

    def release_signals(self) -> None:
        if held := self._held:
            self._held = None
            held.close()

    def functional(self, instruction: Instruction, inputs: list[Any]) -> list[Any]:
        """Run a branch or a loop."""
        op, bodies = instruction.op, instruction.bodies
        if op.type in op_types.BRANCHES:
            choice = inputs.pop(0).array()
            index = int(choice) if "Case" in op.type else int(_is_true(choice))
            return self.run(bodies[index if 0 <= index < len(bodies) else -1], inputs)
        if op.type in op_types.WHILES:
            while _is_true(self.run(bodies[0], list(inputs))[0].array()):
                inputs[:] = self.run(bodies[1], inputs)
            return inputs
        if op.type == op_types.DATASET_LOOP:
            dataset_loops.restart_streams(bodies, self.resources.streams)
            gate = Gate.of(self.placement.session)
            return dataset_loops.run(instruction, inputs, self.run, gate)
        count = op.attrs["variables"]
        constants = inputs[count:]
        while True:
            results = self.run(bodies[0], inputs)
            if all(value is DEAD for value in results[:count]):
                return results[count:]
            inputs[:], results = results[:count] + constants, []


@contextmanager
def joined(records: bool) -> Iterator[None]:
    """Let the engine see this thread's ops, and tell it whether a backward pass will follow."""
    with ExitStack() as stack:
        stack.enter_context(in_this_thread())
        if torch_private.backward_pass() < 0:
            stack.enter_context(torch.set_grad_enabled(records))
        yield


class _Execution:
    """One pass through one graph."""

    def __init__(self, interpreter: Interpreter, schedule: Schedule, arguments: list[Any]) -> None:
        self.interpreter, self.schedule = interpreter, schedule
        self.placement, self.resources = interpreter.placement, interpreter.resources
        self.instructions = schedule.instructions
        self.values: list[Any] = [None] * len(schedule.uses)
        self.uses, self.waits = list(schedule.uses), [each.waits for each in self.instructions]
        self.dead: set[int] = set()
        # The ops whose inputs exist, as heaps of their numbers where their order matters.
        self.ready = [each.number for each in self.instructions if not each.waits]
        self.late: list[int] = []
        self.needing_values: list[Instruction] = []
        self.needing_state: list[Instruction] = []
        self.batch_bytes = 0  # of the inputs of those
        for place, value in zip(schedule.arguments, arguments):
            self.values[place] = value if self.uses[place] else None
        arguments.clear()

    def finish(self) -> list[Any]:
        while self.ready or self.late or self.needing_state or self.needing_values:
            if self._advance(in_backward=torch_private.backward_pass() >= 0):
                as_backward_pass(lambda: self._advance(in_backward=True))
            self._end()
        return [self.values[place] for place in self.schedule.results]

    def _advance(self, in_backward: bool) -> bool:
        """Run all ops but the late ones. Stop and return True where the backward pass begins."""
        while True:
            first = self.instructions[self.ready[0]] if self.ready and self.ready[0] >= 0 else None
            turns = first is not None and first.is_backward and not in_backward
            if self.ready and not turns:
                self._step(self.instructions[abs(heappop(self.ready))])
            elif self.needing_state:
                self._run_batch()
            elif self.needing_values:
                waiting, self.needing_values = self.needing_values, []
                self._evaluate(waiting)
                for instruction in waiting:
                    self._step(instruction, may_wait=False)
            else:
                return turns

    def _end(self) -> None:
        """Run late ops, until one of them leads to more work for the engine."""
        late = self._evaluate([self.instructions[number] for number in self.late])
        self.placement.bring_to_host(late)
        del late
        while not self.needing_values:
            if self.batch_bytes > self.placement.batch_bytes:
                self._run_batch()
            elif self.ready:
                instruction = self.instructions[abs(self.ready[0])]
                if instruction.has_layers or not (instruction.is_tail or self.ready[0] < 0):
                    return
                heappop(self.ready)
                self._step(instruction, may_wait=False)  # Its inputs are freed the sooner.
            elif self.late:
                self._step(self.instructions[heappop(self.late)], may_wait=False)
            elif self.needing_state:
                self._run_batch()
            else:
                return

    def _evaluate(self, instructions: Sequence[Instruction]) -> list[Value]:
        """Compute the small inputs of these ops together, and return them."""
        inputs = [self.values[place] for each in instructions for place in each.inputs]
        small = [v for v in inputs if isinstance(v, Value) and not self.placement.is_activation(v)]
        self.placement.evaluate(small)
        return small

    def _step(self, instruction: Instruction, may_wait: bool = True) -> None:
        op, values = instruction.op, self.values
        role, inputs = op.role, [values[place] for place in instruction.inputs]
        results: list[Any] | None
        if role is Role.MERGE:
            results = merge(inputs)
            if results[0] is DEAD:
                self.dead.add(instruction.number)
        elif any(value is DEAD for value in inputs) or (
            self.dead and not self.dead.isdisjoint(instruction.controls)
        ):
            self.dead.add(instruction.number)
            results = [DEAD] * len(op.types)
        elif role is Role.FORWARD:
            results = inputs
        elif role is Role.ARGUMENT:
            results = [values[place] for place in instruction.outputs[:1]]
        elif role is Role.CONSTANT:
            results = instruction.cached = instruction.cached or constant(instruction)
        elif role is Role.SHAPE:
            results = cached_shapes(instruction, inputs)
        elif (results := self._compute(instruction, inputs, may_wait)) is None:
            return
        self._complete(instruction, results)

    def _compute(
        self, instruction: Instruction, inputs: list[Any], may_wait: bool
    ) -> list[Any] | None:
        """Return an op's results, or None if it has been put off."""
        op, kernel, placement = instruction.op, instruction.kernel, self.placement
        if instruction in self.interpreter.given:
            return self.interpreter.given.pop(instruction)
        if instruction.writes and may_wait:
            heappush(self.late, instruction.number)
            return None
        if op.role is Role.SWITCH or op.role is Role.FUNCTIONAL:
            choice = inputs[1 if op.role is Role.SWITCH else 0] if inputs else None
            if may_wait and isinstance(choice, Value) and choice.in_engine:
                self.needing_values.append(instruction)
                return None
            if op.role is Role.SWITCH:
                return [DEAD, inputs[0]] if inputs[1].array() else [inputs[0], DEAD]
            self._release(instruction)
            return self.interpreter.functional(instruction, inputs)
        if (results := self.interpreter.special(instruction, inputs)) is not None:
            return results
        if op.role is Role.STATEFUL or self.resources.claims(instruction, inputs):
            return self._with_state(instruction, inputs, may_wait)
        assert kernel is not None
        if (kept := instruction.cached) and all(map(is_, kept[0], inputs)):
            return kept[1]
        if placement.translates(kernel, inputs, instruction.is_tail):
            if instruction.has_layers:
                self.interpreter.release_signals()
            return placement.in_engine(kernel, inputs)
        if may_wait and self._puts_off(instruction, inputs):
            return None
        results = placement.in_tensorflow(kernel, inputs)
        if all(v.is_constant for v in inputs) and all(0 < v.nbytes <= _FOLDED for v in results):
            instruction.cached = inputs, as_constants(results)
        return results

    def _puts_off(self, instruction: Instruction, inputs: list[Any]) -> bool:
        """Queue an op of TensorFlow's for later, if that saves a pass or memory."""
        values = [value for value in inputs if isinstance(value, Value)]
        is_lazy = any(value.in_engine for value in values)
        if any(map(self.placement.is_activation, values)):
            return False
        if instruction.is_tail and (is_lazy or any(v.nbytes > _FOLDED for v in values)):
            heappush(self.late, instruction.number)
            return True
        if is_lazy:
            self.needing_values.append(instruction)
        return is_lazy

    def _with_state(
        self, instruction: Instruction, inputs: list[Any], may_wait: bool
    ) -> list[Any] | None:
        lazy = any(isinstance(value, Value) and value.in_engine for value in inputs)
        if may_wait and lazy and self._puts_off(instruction, inputs):
            return None
        if self.resources.batches:
            for place, value in zip(instruction.inputs, inputs):
                self.values[place] = value
                self.batch_bytes += getattr(value, "nbytes", 0)
            self.needing_state.append(instruction)
            return None
        return self.interpreter.with_state([(instruction, inputs)])[0]

    def _run_batch(self) -> None:
        batch, self.needing_state = sorted(self.needing_state, key=lambda each: each.number), []
        self.batch_bytes = 0
        calls = [(each, [self.values[place] for place in each.inputs]) for each in batch]
        for instruction, results in zip(batch, self.interpreter.with_state(calls)):
            self._complete(instruction, results)

    def _release(self, instruction: Instruction) -> None:
        for place in instruction.inputs:
            self.uses[place] -= 1
            if not self.uses[place]:
                self.values[place] = None

    def _complete(self, instruction: Instruction, results: list[Any]) -> None:
        if instruction.op.role is not Role.FUNCTIONAL or instruction.number in self.dead:
            self._release(instruction)
        for place, value in zip(instruction.outputs, results):
            if self.uses[place]:
                self.values[place] = value
        for number in instruction.followers:
            self.waits[number] -= 1
            if not self.waits[number]:
                # A shape is read at once, or its tensor would be kept until the backward pass.
                is_shape = self.instructions[number].op.role is Role.SHAPE
                heappush(self.ready, -number if is_shape else number)


def _is_true(condition: Any) -> bool:
    """Decide as TensorFlow does: a tensor that is no scalar is true unless it is empty."""
    return bool(condition.size if condition.ndim else condition)
