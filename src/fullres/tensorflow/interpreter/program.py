"""A stretch of a graph as a flat list of PyTorch calls, for inputs of the same shapes as before.

Shapes and constants have been folded into the calls' arguments. A step reads and writes registers.
The first of them holds the call's `Placement`, which the steps on the host take.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...diagnostics.source_location import SourceLocation, standing_at
from ...dispatch.engine.engine import Engine
from ...dispatch.front_end import is_registered, is_resident, past_the_engine, register
from ..core.values import Value
from .variables import Transaction, Variable

SMALL_CONSTANT = 256  # bytes. Up to here, constants are compared by their contents.
VIEWS = {"movedim", "permute", "expand", "unsqueeze", "squeeze", "narrow", "unbind"}


class Route(Enum):
    ENGINE = auto()
    VIEW = auto()  # It touches no memory, and so need not pass the engine.
    SMALL = auto()  # Nor need this one, unless the engine knows an operand.


class Register(NamedTuple):
    number: int


@dataclass(slots=True)
class ProgramStep:
    function: Callable[..., Any]
    args: list[Any]  # with a `Register` for each operand
    kwargs: dict[str, Any]
    results: int | list[int]
    route: Route
    location: SourceLocation | None
    reads: list[int]
    # Where each register goes among `args`, or None if some lie deeper than that.
    operands: list[tuple[int, int]] | None
    frees: list[int] = field(default_factory=list)

    @property
    def outputs(self) -> list[int]:
        return [self.results] if isinstance(self.results, int) else self.results


class ValueSource(NamedTuple):
    """Where a program has a value: as it is, in a register, or as a tensor in a register."""

    constant: Any = None
    register: int = 0
    tensor: int = 0
    shape: tuple[int, ...] = ()
    dtype: int = 0


class Input(NamedTuple):
    signature: Any
    source: ValueSource


def signature_of(value: Any) -> Any:
    """Return all that a program assumes about one of its inputs."""
    if type(value) is not Value:
        return value if isinstance(value, tuple) else type(value)  # A session's handle is a tuple.
    if not value.is_constant:
        return value.shape, value.dtype, value.tensor is None
    if 0 < value.nbytes <= SMALL_CONSTANT:
        return value.shape, value.dtype, value.array().tobytes()
    return value


@dataclass(eq=False)
class GraphProgram:
    stop: int = 0  # the position of the first op after it
    inputs: dict[int, Input] = field(default_factory=dict)  # by their places
    handles: dict[int, Variable] = field(default_factory=dict)  # what some of those stand for
    reads: dict[Variable, tuple[int, Input]] = field(default_factory=dict)  # with their types
    controls: set[int] = field(default_factory=set)  # None of these ops may be dead.
    steps: list[ProgramStep] = field(default_factory=list)
    registers: int = 1
    peak: int = 0  # the most bytes that its own tensors take at one time
    consumed: list[int] = field(default_factory=list)  # the places that nothing reads later
    outputs: dict[int, ValueSource] = field(default_factory=dict)
    writes: dict[Variable, ValueSource] = field(default_factory=dict)

    def run(
        self, values: list[Any], dead: set[int], transaction: Transaction, may_bypass: bool,
        makes_activations: bool,
    ) -> bool:  # fmt: skip
        """Run on a graph's values and return True, or return False if these do not suit it."""
        registers = self._load(values, transaction)
        if registers is None or (dead and not dead.isdisjoint(self.controls)):
            return False
        for place in self.consumed:
            values[place] = None
        try:
            done = self._bypass(registers, makes_activations) if may_bypass else 0
            _execute(self.steps[done:], registers)
        except BaseException:
            registers.clear()  # A traceback would keep them alive.
            raise
        for place, source in self.outputs.items():
            values[place] = _value_at(source, registers)
        for variable, source in self.writes.items():
            transaction.writes[variable] = _value_at(source, registers)
        return True

    def _bypass(self, registers: list[Any], makes_activations: bool) -> int:
        """Run steps past the engine while there is room, and return how many that were.

        The engine then learns of the tensors that still live, so that it can spill them later.
        """
        placement, done = registers[0], 0
        with placement.session.working("a graph") as engine:
            if self.peak > engine.pool.room or not _are_resident(engine, registers):
                return 0
            with suppress(torch.OutOfMemoryError):
                for step in self.steps:
                    args, kwargs = _arguments(step, registers)
                    _store(step, step.function(*args, **kwargs), registers)
                    done += 1
            for tensor in _tensors_in(registers):
                register(engine, tensor, makes_activations)
        return done

    def _load(self, values: list[Any], transaction: Transaction) -> list[Any] | None:
        registers: list[Any] = [None] * self.registers
        registers[0], find = transaction.placement, transaction.store.find
        if not all(_takes(given, values[place], registers) for place, given in self.inputs.items()):
            return None
        if not all(find(values[place]) is variable for place, variable in self.handles.items()):
            return None
        for variable, (dtype, given) in self.reads.items():
            if not _takes(given, transaction.read(variable, dtype), registers):
                return None
        return registers


def _tensors_in(registers: list[Any]) -> Iterator[Tensor]:
    for each in registers:
        x = each.tensor if type(each) is Value else each
        if x is not None and isinstance(x, Tensor):  # Most are empty, and `isinstance` is slow.
            yield x


def _are_resident(engine: Engine, registers: list[Any]) -> bool:
    is_any_virtual = engine.storages.virtual_bytes > 0
    return not is_any_virtual or all(is_resident(engine, x) for x in _tensors_in(registers))


def _takes(given: Input, value: Any, registers: list[Any]) -> bool:
    signature, source = given
    if signature_of(value) != signature:
        return False
    if source.register:
        registers[source.register] = value
    if source.tensor:
        registers[source.tensor] = value.tensor
    return True


def _value_at(source: ValueSource, registers: list[Any]) -> Any:
    if source.register:
        return registers[source.register]
    if source.tensor:
        return Value(source.shape, source.dtype, tensor=registers[source.tensor])
    return source.constant


def _execute(steps: Sequence[ProgramStep], registers: list[Any]) -> None:
    engine = registers[0].engine
    for step in steps:
        args, kwargs = _arguments(step, registers)
        route, returned = step.route, None
        if route is Route.VIEW or (
            route is Route.SMALL
            and not any(is_registered(engine, registers[i]) for i in step.reads)
        ):
            try:
                with past_the_engine():
                    returned = step.function(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # The engine will make room.
        if returned is None:
            with standing_at(step.location):
                returned = step.function(*args, **kwargs)
        _store(step, returned, registers)


def _arguments(step: ProgramStep, registers: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    if step.operands is None:
        return _filled(step.args, registers), _filled(step.kwargs, registers)
    args = step.args.copy()
    for i, number in step.operands:
        args[i] = registers[number]
    return args, step.kwargs


def _store(step: ProgramStep, returned: Any, registers: list[Any]) -> None:
    if isinstance(step.results, int):
        registers[step.results] = returned
    else:
        for number, result in zip(step.results, returned):
            registers[number] = result
    for number in step.frees:
        registers[number] = None


def _filled(item: Any, registers: list[Any]) -> Any:
    kind = type(item)
    if kind is Register:
        return registers[item.number]
    if kind is dict:
        return {key: _filled(each, registers) for key, each in item.items()}
    return kind([_filled(each, registers) for each in item]) if kind in (list, tuple) else item
