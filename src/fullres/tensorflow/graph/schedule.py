"""Prepares a graph for the interpreter: the order of its ops, their waits and each last use.

Writes to variables come as late as the graph allows, so that a step that fails changes none. An op
without state does not wait for a write that it merely follows. It passes that wait on to the first
op with state that depends on it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..core import op_types
from ..core.kernel import Kernel
from ..core.op_types import READ, Role
from .graph import GraphOp, Output, Subgraph, forwarding, predecessors
from .while_loops import fold_frames, in_order

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")


@dataclass(eq=False, slots=True)
class Instruction:
    """One op, whose inputs and outputs are places in the list of a run's values."""

    op: GraphOp
    number: int
    inputs: list[int]
    outputs: range
    bodies: "list[Schedule]"
    kernel: Kernel | None
    writes: bool
    has_layers: bool
    is_backward: bool
    is_tail: bool = True  # whether no layer depends on it, as with losses and an optimiser's ops
    controls: list[int] = field(default_factory=list)  # If one of these is dead, so is the op.
    followers: list[int] = field(default_factory=list)
    waits: int = 0
    cached: Any = None  # what the interpreter keeps from one run to the next


class Schedule:
    def __init__(self, graph: Subgraph) -> None:
        fold_frames(graph)
        self.instructions: list[Instruction] = []
        self.uses: list[int] = []  # how often each value is read
        self._made: dict[GraphOp, Instruction] = {}
        self._last_write: dict[GraphOp, GraphOp] = {}  # the barrier behind the last that it follows
        self._barrier: GraphOp | None = None
        self._written: set[Any] = set()  # the variables so far, with None for unknown ones
        self.arguments = [self._add(op).outputs[0] for op in graph.arguments]
        for op in in_order(graph.ops):
            self._add(op)
        self.results = [self._place(output) for output in graph.results]
        for instruction in reversed(self.instructions):
            if instruction.has_layers or not instruction.is_tail:
                for source in predecessors(instruction.op):
                    self._made[source].is_tail = self._made[source].writes
        self.writes = any(each.writes for each in self.instructions)
        self.has_layers = any(each.has_layers for each in self.instructions)
        self.has_backward: bool = any(
            each.is_backward or any(body.has_backward for body in each.bodies)
            for each in self.instructions
        )
        del self._made, self._last_write

    def _place(self, output: Output) -> int:
        place = self._made[output.op].outputs[output.position]
        self.uses[place] += 1
        return place

    def _add(self, op: GraphOp, after: tuple[GraphOp, ...] = ()) -> Instruction:
        bodies, first = [Schedule(body) for body in op.bodies], len(self.uses)
        self.uses += [0] * len(op.types)
        has_kernel = op.role in (Role.KERNEL, Role.STATEFUL, Role.CONTAINER) and op.node_def
        self._made[op] = instruction = Instruction(
            op, len(self.instructions), [self._place(output) for output in op.inputs],
            range(first, len(self.uses)), bodies,
            Kernel(op.type, op.attrs, len(op.types), op.name, op.stack) if has_kernel else None,
            writes=op_types.is_write(op.type) or any(body.writes for body in bodies),
            has_layers=op_types.is_layer(op.type) or any(body.has_layers for body in bodies),
            is_backward=op_types.is_gradient(op.type) or bool(_GRADIENT_SCOPE.search(op.name)),
        )  # fmt: skip
        self.instructions.append(instruction)
        op.bodies = []
        barriers = [self._last_write[s] for s in predecessors(op) if s in self._last_write]
        if barriers:
            self._last_write[op] = barrier = max(barriers, key=lambda b: self._made[b].number)
            if op.role is Role.STATEFUL or any(body.has_state for body in bodies):
                after = self._waits_of(op, barrier)
        controls = [control for control in op.controls if not self._made[control].writes]
        if op.type != "ControlTrigger":  # That one runs also after a branch that was not taken.
            instruction.controls = [self._made[control].number for control in controls]
        for source in {*[source for source, _ in op.inputs], *controls, *after}:
            self._made[source].followers.append(instruction.number)
            instruction.waits += 1
        if instruction.writes:
            earlier = (op, self._barrier) if self._barrier else (op,)
            self._last_write[op] = self._barrier = forwarding(f"{op.name}/barrier", [])
            self._add(self._barrier, earlier)
            self._written.add(None if bodies else _variable_of(op))
        return instruction

    def _waits_of(self, op: GraphOp, barrier: GraphOp) -> tuple[GraphOp, ...]:
        """Return the barrier that an op with state waits for. A read minds only its variable."""
        variable = _variable_of(op) if op.type in (READ, "ReadVariableOp") else None
        is_free = variable is not None and not {variable, None} & self._written
        return () if is_free else (barrier,)

    def all_ops(self) -> Iterator[GraphOp]:
        """Yield the ops, with those in branches and loops."""
        for instruction in self.instructions:
            yield instruction.op
            for body in instruction.bodies:
                yield from body.all_ops()

    @property
    def has_state(self) -> bool:
        return any(op.role is Role.STATEFUL for op in self.all_ops())


def _variable_of(op: GraphOp) -> Any:
    """Return what identifies the variable that is an op's first input, or None if it is unclear."""
    source, position = op.inputs[0]
    while source.role is Role.FORWARD and source.inputs:
        source, position = source.inputs[position]
    if source.type in op_types.VARIABLES:
        return source.attrs["shared_name"] or source
    return source if source.role is Role.ARGUMENT else None
