"""Runs a stretch of a graph for the first time, and records its PyTorch calls as a program."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import ref

from torch import OutOfMemoryError, Tensor
from torch.overrides import TorchFunctionMode

from ...diagnostics.source_location import SourceLocation
from ...dispatch.front_end import VIEWS_NEED_NO_ENGINE, is_registered, past_the_engine
from ...ir.tiles import storage_of
from ..core.kernel import Kernel
from ..core.values import Value
from . import foreach
from .placement import Placement
from .program import (
    SMALL_CONSTANT,
    VIEWS,
    GraphProgram,
    Input,
    ProgramStep,
    Register,
    Route,
    ValueSource,
    signature_of,
)
from .special_ops import as_constants
from .variables import Variable

# Any other function that returns no tensor has read values, on which the next calls may depend.
_METADATA = {
    "__get__",
    "__len__",
    "dim",
    "numel",
    "size",
    "stride",
    "is_floating_point",
    "is_complex",
}
_READING_OPERATORS = {"__eq__", "__getitem__", "__rsub__"}
_MOST_SCALARS = 1024
_SIZED_BY_DATA = {"nonzero"}


@dataclass(eq=False, slots=True)
class Symbol:
    """One value of the recorded stretch. It has a register for each form in which it exists."""

    shape: tuple[int, ...]
    dtype: int
    constant: Any = None
    register: int = 0
    tensor: int = 0

    def source(self) -> ValueSource:
        if self.constant is not None:
            return ValueSource(self.constant)
        return ValueSource(
            None, self.register, 0 if self.register else self.tensor, self.shape, self.dtype
        )


Operand = tuple[Any, Symbol]  # with its value in this run


class Recorder(TorchFunctionMode):
    """Each method that runs an op returns a symbol for each result, or None if it cannot repeat."""

    def __init__(self, placement: Placement, is_update: bool) -> None:
        super().__init__()
        self.placement, self.program = placement, GraphProgram()
        self._is_update = is_update  # whether these are an optimiser's ops
        self._foreach_bytes = placement.engine.pool.limit // 32  # what merging may add to the peak
        self.places: dict[int, Symbol] = {}
        self.written: dict[Variable, Symbol] = {}
        self._origins: dict[Symbol, int] = {}  # the places of the inputs
        self._loaded: dict[Variable, Symbol] = {}
        self._constants: dict[Any, Symbol] = {}
        self._computed: dict[tuple[Any, ...], list[Symbol]] = {}  # by the op and its operands
        self._registers: dict[int, tuple[ref[Tensor], int]] = {}  # by the tensors' identities
        self._moves: dict[int, tuple[Any, ...]] = {}  # the arguments of `movedim`, by its result
        self._sizes: dict[int, int] = {}  # the bytes that steps allocate, by their results
        self._location: SourceLocation | None = None
        self._is_repeatable, self._has_writes = True, False
        self._members: dict[int, foreach.Member] = {}  # by the registers of their results

    def at(self, place: int, value: Any) -> Symbol:
        """Return the symbol at a place, which becomes an input if the stretch did not fill it."""
        if place not in self.places:
            self.places[place], self.program.inputs[place] = self._input(value)
            self._origins[self.places[place]] = place
        return self.places[place]

    def expect(self, handle: Symbol, variable: Variable) -> None:
        """Make the program check that this input still stands for this variable."""
        self.program.handles[self._origins[handle]] = variable

    def in_variable(self, variable: Variable, value: Value) -> Symbol:
        if variable not in self.written and variable not in self._loaded:
            self._loaded[variable], given = self._input(value)
            self.program.reads[variable] = value.dtype, given
        return self.written.get(variable) or self._loaded[variable]

    def constant(self, value: Any) -> Symbol:
        symbol = Symbol(getattr(value, "shape", ()), getattr(value, "dtype", 0), value)
        return self._constants.setdefault(signature_of(value), symbol)

    def compute(
        self, kernel: Kernel, operands: Sequence[Operand], on_device: bool
    ) -> tuple[list[Value], list[Symbol] | None]:
        """Run an op without state. Of small ones that repeat another, only the first is kept."""
        mark = len(self.program.steps)
        results, symbols = (self._on_device if on_device else self._on_host)(kernel, operands)
        if symbols and all(value.nbytes <= SMALL_CONSTANT for value in results):
            key = kernel.type, repr(kernel.attrs), *[symbol for _, symbol in operands]
            if (earlier := self._computed.setdefault(key, symbols)) is not symbols:
                self._forget_calls(mark)
                return results, earlier
        return results, symbols

    def finish(self, stop: int, last_use: Sequence[int]) -> GraphProgram:
        """Return the program for the ops before position `stop`."""
        program = self.program
        program.stop = stop
        program.consumed = [place for place in program.inputs if last_use[place] < stop]
        program.outputs = {
            place: symbol.source()
            for place, symbol in self.places.items()
            if last_use[place] >= stop and place not in program.inputs
        }
        program.writes = {variable: symbol.source() for variable, symbol in self.written.items()}
        kept = [*program.outputs.values(), *program.writes.values()]
        outliving = {0, *[source.register or source.tensor for source in kept]}
        steps = _pruned(program.steps, outliving)
        if self._is_update and not self._has_writes:
            most = _peak(steps, self._sizes) + self._foreach_bytes
            fewer = _pruned(foreach.merged(steps, self._members), outliving)
            steps = fewer if _peak(fewer, self._sizes) <= most else _pruned(steps, outliving)
        program.steps, program.peak = steps, _peak(steps, self._sizes)
        needed = outliving.union(*[step.reads for step in steps])

        def trimmed(given: Input) -> Input:
            register, tensor = (n if n in needed else 0 for n in given.source[1:3])
            return Input(given.signature, ValueSource(None, register, tensor))

        program.inputs = {place: trimmed(given) for place, given in program.inputs.items()}
        program.reads = {v: (dtype, trimmed(given)) for v, (dtype, given) in program.reads.items()}
        return program

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "movedim" and (origin := self._moved_back(*args, **kwargs)):
            with past_the_engine():
                returned = function(*args, **kwargs)
            self._registers[id(returned)] = ref(returned), origin
            return returned
        if name in _METADATA and not isinstance(returned := function(*args, **kwargs), Tensor):
            return returned
        operands: list[Tensor] = []
        marked = self._marked(list(args), operands), self._marked(kwargs, operands)
        route, returned = self._route(function, args, kwargs, operands)
        if not (tensors := _tensors_in(returned)) or name in _SIZED_BY_DATA:
            self._is_repeatable = False
            return returned
        results = self._bind(returned) if returned is tensors[0] else [*map(self._bind, returned)]
        self._add(function, *marked, results, route)
        may_merge = self._is_update and not kwargs and tensors[0].nbytes <= self._foreach_bytes
        if may_merge and (member := foreach.as_member(name, args, marked[0], returned)):
            self._members[self._register_of(returned)] = member
        if name == "movedim" and isinstance(results, int) and VIEWS_NEED_NO_ENGINE and not kwargs:
            self._moves[results] = self._register_of(args[0]), *args[1:]
        if route is not Route.VIEW:
            self._sizes[results if isinstance(results, int) else results[0]] = sum(
                each.nbytes for each in tensors
            )
        return returned

    def _route(
        self, function: Any, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> tuple[Route, Any]:
        """Make a call the way that its replays will, and return that route with the result.

        The engine then sees the same ops in both, so that one trace and plan serve them.
        """
        name = function.__name__
        if name in VIEWS and VIEWS_NEED_NO_ENGINE:
            with past_the_engine():
                return Route.VIEW, function(*args, **kwargs)
        # The engine must see each write, since it may have planned to read the target again.
        is_write = "out" in kwargs or (name.endswith("_") and name not in _READING_OPERATORS)
        self._has_writes = self._has_writes or is_write
        if operands and not is_write and all(map(self._is_small, operands)):
            with suppress(OutOfMemoryError), past_the_engine():
                returned = function(*args, **kwargs)
                if all(map(self._is_small, _tensors_in(returned))):
                    return Route.SMALL, returned
                del returned
        return Route.ENGINE, function(*args, **kwargs)

    def _moved_back(self, x: Tensor, source: Any, destination: Any) -> int:
        """Return the register that holds the result already, if this move undoes the last one."""
        origin, *axes = self._moves.get(self._register_of(x), (0,))
        return origin if axes == [destination, source] else 0

    def _input(self, value: Any) -> tuple[Symbol, Input]:
        if isinstance(value, tuple) or getattr(value, "is_constant", False):
            symbol = self.constant(value)
        else:
            symbol = Symbol(getattr(value, "shape", ()), getattr(value, "dtype", 0))
            symbol.register = self._new_register()
            if type(value) is Value and value.tensor is not None:
                symbol.tensor = self._new_register()
        return symbol, Input(signature_of(value), ValueSource(None, symbol.register, symbol.tensor))

    def _on_host(
        self, kernel: Kernel, operands: Sequence[Operand]
    ) -> tuple[list[Value], list[Symbol] | None]:
        results = self.placement.in_tensorflow(kernel, [value for value, _ in operands])
        is_folded = all(symbol.constant is not None for _, symbol in operands)
        if is_folded and all(v.nbytes <= SMALL_CONSTANT and not v.in_engine for v in results):
            return results, list(map(self.constant, as_constants(results)))
        is_sized = is_folded or (
            self._has_static_shapes(kernel, operands) and kernel.type != "Where"
        )
        if not is_sized or any(s.constant is None and not s.register for _, s in operands):
            return results, None
        symbols = [Symbol(v.shape, v.dtype, register=self._new_register()) for v in results]
        inputs = [symbol.constant or Register(symbol.register) for _, symbol in operands]
        numbers = [symbol.register for symbol in symbols]
        self._add(
            _in_tensorflow,
            [Register(0), kernel, repr(kernel.attrs), *inputs],
            {},
            numbers,
            Route.ENGINE,
        )
        return results, symbols

    def _on_device(
        self, kernel: Kernel, operands: Sequence[Operand]
    ) -> tuple[list[Value], list[Symbol] | None]:
        # Equal constants share one tensor on the device.
        operands = [(symbol.constant or value, symbol) for value, symbol in operands]
        placement, values = self.placement, [value for value, _ in operands]
        if not self._has_static_shapes(kernel, operands):
            return placement.in_engine(kernel, values), None
        self._location, self._is_repeatable, self._registers = kernel.location, True, {}

        def translate(translation: Callable[..., Any], attrs: Any, arguments: list[Any]) -> Any:
            for argument, (value, symbol) in zip(arguments, operands):
                if isinstance(argument, Tensor):
                    self._introduce(argument, value, symbol)
            with self:
                return translation(attrs, *arguments)

        mark = len(self.program.steps)
        results = placement.in_engine(kernel, values, translate)
        numbers = [v.tensor is not None and self._register_of(v.tensor) for v in results]
        if not self._is_repeatable or not all(numbers):
            self._forget_calls(mark)
            return results, None
        return results, [Symbol(v.shape, v.dtype, tensor=n) for v, n in zip(results, numbers)]

    def _introduce(self, tensor: Tensor, value: Value, symbol: Symbol) -> None:
        """Tie an operand to its register. A small constant has none, and stays on the device."""
        is_large_constant = symbol.constant is not None and value.nbytes >= self.placement.large
        is_blank = value.tensor is not tensor and not is_large_constant
        if not symbol.tensor and not is_blank and (symbol.constant is None or is_large_constant):
            symbol.tensor = self._new_register()
            args = [Register(0), symbol.constant or Register(symbol.register)]
            self._add(_to_device, args, {}, symbol.tensor, Route.ENGINE)
        if symbol.tensor and not is_blank:
            self._registers[id(tensor)] = ref(tensor), symbol.tensor

    def _has_static_shapes(self, kernel: Kernel, operands: Sequence[Operand]) -> bool:
        translation = kernel.translation
        return bool(translation and all(operands[i][1].constant for i in translation.static))

    def _forget_calls(self, mark: int) -> None:
        """Take back the steps from `mark` on, but for H2D copies, whose registers stay known."""
        steps = self.program.steps
        steps[mark:] = [step for step in steps[mark:] if step.function is _to_device]

    def _is_small(self, tensor: Tensor) -> bool:
        engine = self.placement.engine
        is_small = storage_of(tensor).nbytes() < engine.storages.smallest > tensor.nbytes
        return is_small and not is_registered(engine, tensor)

    def _marked(self, item: Any, operands: list[Tensor]) -> Any:
        """Return arguments with registers for their tensors. One that has none is a constant."""
        if isinstance(item, Tensor):
            operands.append(item)
            return Register(number) if (number := self._register_of(item)) else item
        if (kind := type(item)) is dict:
            return {key: self._marked(each, operands) for key, each in item.items()}
        return kind([self._marked(x, operands) for x in item]) if kind in (list, tuple) else item

    def _register_of(self, tensor: Tensor) -> int:
        known = self._registers.get(id(tensor))
        return known[1] if known and known[0]() is tensor else 0

    def _bind(self, tensor: Tensor | None) -> int:
        number = self._new_register()
        if tensor is not None:
            self._registers[id(tensor)] = ref(tensor), number
        return number

    def _new_register(self) -> int:
        self.program.registers += 1
        return self.program.registers - 1

    def _add(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], results: int | list[int],
        route: Route,
    ) -> None:  # fmt: skip
        reads = _registers_in([args, list(kwargs.values())])
        operands = [(i, each.number) for i, each in enumerate(args) if type(each) is Register]
        flat = operands if len(operands) == len(reads) else None
        step = ProgramStep(function, args, kwargs, results, route, self._location, reads, flat)
        self.program.steps.append(step)


def _pruned(steps: list[ProgramStep], outliving: set[int]) -> list[ProgramStep]:
    """Return the steps but for unused views, and set the registers that each one frees."""
    needed, kept = set(outliving), []
    for step in reversed(steps):
        if step.route is not Route.VIEW or not needed.isdisjoint(step.outputs):
            step.frees = [number for number in {*step.reads, *step.outputs} if number not in needed]
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _peak(steps: list[ProgramStep], sizes: dict[int, int]) -> int:
    """Return the most bytes that the steps hold. A view keeps the memory of its source."""
    owners, holders, used, peak = dict[int, int](), Counter[int](), 0, 0
    for step in steps:
        for number in step.outputs:
            is_view = step.route is Route.VIEW and step.reads
            owners[number] = owners.get(step.reads[0], 0) if is_view else number
            holders[owners[number]] += 1
            used += sizes.get(number, 0)
        peak = max(peak, used)
        for owner in [owners[number] for number in step.frees if number in owners]:
            holders[owner] -= 1
            used -= 0 if holders[owner] else sizes.get(owner, 0)
    return peak


def _tensors_in(returned: Any) -> list[Tensor]:
    parts = returned if isinstance(returned, (list, tuple)) else (returned,)
    return [each for each in parts if isinstance(each, Tensor)]


def _registers_in(item: Any) -> list[int]:
    if type(item) is Register:
        return [item.number]
    return [n for each in item for n in _registers_in(each)] if type(item) in (list, tuple) else []


def _in_tensorflow(placement: Placement, kernel: Kernel, attrs: str, *inputs: Value) -> list[Value]:
    """An optimiser derives the same scalars for each weight, and so in every stretch."""
    if any(value.shape or value.in_engine for value in inputs):
        return placement.in_tensorflow(kernel, inputs)
    key = kernel.type, attrs, *[(value.dtype, value.array().tobytes()) for value in inputs]
    if (results := placement.scalars.get(key)) is None:
        results = placement.in_tensorflow(kernel, inputs)
        if len(placement.scalars) < _MOST_SCALARS and not any(value.shape for value in results):
            placement.scalars[key] = results
    return results


def _to_device(placement: Placement, value: Value) -> Tensor:
    return placement.tensor_of(value)
