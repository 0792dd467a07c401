"""Takes the dispatch mode away while steps fit with room to spare, and brings it back in time.

Even an idle dispatch mode costs more than a small kernel, and keeps `torch.compile` from working.
A function mode is cheap, sees each call of the forward pass, and can have the call run again.

    watching --a step fits--> on trial --so does the next--> aside
    dispatch mode             both modes <--anything new--  function mode
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..memory.oom import is_oom
from .engine.engine import Engine
from .engine.live_tensors import live_storages, saved_by_autograd
from .files import unbounded
from .pytorch import torch_private

_LOG = logging.getLogger("fullres")
_MOST_IN_USE = 0.7  # of the capacity, in a step that fits with room to spare
_MOST_GROWTH = 1.25  # of a step, over the largest that was seen under the dispatch mode
_SECONDS_PER_READING = 0.1  # of the memory in use between steps, which a leak would raise
_MOST_CALLS = 1 << 14  # that are remembered
_TENSORS, _SEQUENCES = {Tensor, torch.nn.Parameter}, {tuple, list, torch.Size}


class StandAside(TorchFunctionMode):
    """Owns which of the two modes are active on the budget's thread, and what is known to fit."""

    def __init__(self, engine: Engine, mode: torch_private.Mode, ops: Callable[[], int]) -> None:
        """`ops` counts the arithmetic ops that the dispatch mode has seen."""
        super().__init__()
        self.mode, self._ops = mode, ops
        self.is_aside = self.has_left_mode = self.has_compiled = False
        self._is_listening = self._is_paused = self._has_missed = False
        self._calls: set[Any] = set()
        self._inert: set[Any] = set()  # functions that return no tensor
        self._made = self._most_made = self._largest_made = 0  # bytes of results, in one step
        self._ops_seen = self._at_rest = self._leeway = self._wait = self._failures = 0
        self._next_reading, self._survivors = 0.0, 0
        torch_private.hide_from_compiler(StandAside._watch)
        self.serve(engine)

    def serve(self, engine: Engine) -> None:
        """Begin anew with that engine, since the budget may move from the host to a GPU."""
        self.engine, self._wait = engine, 2 * self._is_listening
        engine.storages.freezes += self.is_aside or self.has_compiled
        # Only an allocator's cap can refuse a result in time. Without it, the shapes must be known.
        self._by_shapes = not engine.pool.probe.is_capped

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        return self._watch(func, args, kwargs or {})

    def _watch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_aside:
            return self._learn(func, args, kwargs)
        is_inert = func in self._inert
        if not (is_inert or (_key(func, args, kwargs) if self._by_shapes else func) in self._calls):
            self.step_in(f"`{getattr(func, '__name__', func)}` is called in a new way")
        elif self.engine.storages.virtual_bytes or unbounded.engines:
            self.step_in("some tensors are out of memory")
        if not self.is_aside:
            return self._learn(func, args, kwargs)
        try:
            returned = func(*args, **kwargs)
        except RuntimeError as error:
            is_ours = is_oom(error) or torch_private.is_refused_read(error)
            if not (is_ours and self.step_in("the allocator refused")):
                raise
        else:
            if not is_inert:
                self._made += _bytes_of(returned)
                if self._made > self._most_made:
                    self._review_growth()
            return returned
        return self._learn(func, args, kwargs)

    def _learn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call under the dispatch mode, and note that it has been seen."""
        torch_private.renew_dispatch_keys()
        self._has_missed |= self._ops() != self._ops_seen
        key = _key(func, args, kwargs) if self._by_shapes else func
        try:
            returned = func(*args, **kwargs)
        finally:
            self._ops_seen = self._ops()
        self._made += (nbytes := _bytes_of(returned))
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls.add(key)
        if nbytes or (returned is None and not _only_sets(func)):
            self._inert.discard(func)
        elif not isinstance(returned, (Tensor, tuple, list)) or type(returned) is torch.Size:
            self._inert.add(func)
        return returned

    def admits_compiled(self, code: object, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether compiled code may run: its arguments have fitted without the compiler."""
        key = _key(code, args, kwargs)
        if self.is_aside and key not in self._calls:
            self.step_in("compiled code is called in a new way")
        if self._is_listening and not self.is_aside:
            self._calls.add(key)
        self.has_compiled |= self.is_aside
        return self.is_aside

    def step_in(self, reason: str) -> bool:
        """Bring the dispatch mode back, and return whether that was possible here."""
        if not self.is_aside or torch_private.is_under_a_mode():
            return False
        if self.has_compiled and torch_private.is_in_compiled_code():
            return False
        _LOG.info("stepping in, because %s", reason)
        self.is_aside, self._ops_seen = False, self._ops()
        torch_private.insert_outermost(self.mode)
        storages = self.engine.storages
        storages.is_unwatched = False
        storages.freezes -= not self.has_compiled  # Its backward pass reads through pointers.
        with torch_private.below_the_mode():
            self.engine.pool.measure()
        return True

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Take the function mode off the stack meanwhile."""
        was_paused = self._is_paused
        self.pause()
        try:
            yield
        finally:
            if not was_paused:
                self.resume()

    def pause(self) -> None:
        if self._is_listening and not self._is_paused:
            self._has_missed |= not self.is_aside and self._ops() != self._ops_seen
            self._is_paused = torch_private.pop_function_mode(self)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused, self._ops_seen = False, self._ops()
            torch_private.push_function_mode(self)

    def before_backward(self) -> None:
        if self.engine.storages.virtual_bytes or self.engine.policy.under_pressure:
            self.step_in("some tensors are out of memory")
        if self._is_listening and not self.is_aside:
            torch_private.renew_dispatch_keys()

    def after_backward(self) -> None:
        """Decide how the next step runs. No mode's handler is on the stack now."""
        engine, made, self._made = self.engine, self._made, 0
        if self.has_compiled and not self.is_aside:
            engine.storages.freezes -= 1
        self.has_compiled = False
        if self.is_aside:
            engine.observer.passed_unseen()
            if (now := perf_counter()) >= self._next_reading:
                self._next_reading = now + _SECONDS_PER_READING
                if self._uses_more_than(self._at_rest + self._leeway):
                    self.step_in("the memory in use grows from step to step")
                    self._wait = 16  # so that the diagnostics can find a leak
            return
        peak, capacity = engine.step_peak(), engine.pool.capacity
        fits = peak <= _MOST_IN_USE * capacity and not engine.was_short()
        if self._has_missed:  # Some ops, such as TorchScript's, pass no function mode.
            self._failures += 1
            self._wait = 1 << min(self._failures + 1, 12)
        self._has_missed, self._wait = False, max(0, self._wait - 1)
        survivors, self._survivors = self._survivors, len(engine.storages.activations)
        if not fits or self._wait or unbounded.engines or not self._is_alone():
            self._stop_listening()
        elif not self._is_listening:
            self._is_listening, self._ops_seen = True, self._ops()
            torch_private.push_function_mode(self)
        elif self._survivors <= survivors:  # More may be a leak, which the diagnostics should see.
            self._largest_made = max(self._largest_made, made)
            growth = min(_MOST_GROWTH, (1 + capacity / max(peak, 1)) / 2)
            self._most_made = int(growth * self._largest_made)
            self._leeway = (capacity - peak) // 4
            self._stand_aside()

    def close(self) -> None:
        self._stop_listening()
        if self.is_aside or self.has_compiled:
            self.is_aside = self.engine.storages.is_unwatched = False
            self.engine.storages.freezes -= 1

    def _stand_aside(self) -> None:
        engine = self.engine
        _LOG.info("standing aside, since the steps fit")
        if self.has_left_mode:
            torch_private.remove_mode(self.mode)
        else:
            self.mode.__exit__(None, None, None)
        self.is_aside = self.has_left_mode = engine.storages.is_unwatched = True
        engine.storages.freezes += 1  # Other threads still pass the engine.
        engine.policy.before_pressure = self._register_all
        self._at_rest = engine.pool.probe.used()

    def _stop_listening(self) -> None:
        if self._is_listening and not self._is_paused:
            torch_private.remove_function_mode(self)
        self._is_listening = self._is_paused = False
        self._largest_made = 0
        self._calls.clear()

    def _is_alone(self) -> bool:
        """Return whether no other mode would be left in the wrong order, and nothing is traced."""
        is_idle = self.engine.observer.in_backward is not None
        return is_idle and torch_private.is_the_only_mode(self.mode, self)

    def _review_growth(self) -> None:
        """Without a graph the results die as they go, as in a loop over a validation set."""
        if torch.is_grad_enabled() or self._uses_more_than(self._at_rest + self._leeway):
            self.step_in("this step is larger than those before")
        else:
            self._made = self._most_made // 2

    def _uses_more_than(self, nbytes: int) -> bool:
        probe = self.engine.pool.probe
        if probe.used() <= nbytes:
            return False
        probe.trim()  # The allocator may just be holding freed memory.
        return probe.used() > nbytes

    def _register_all(self) -> None:
        """Find the tensors that were made out of the engine's sight, so that they can spill."""
        engine = self.engine
        alive = live_storages(engine.device)
        for tensor in saved_by_autograd([each.tensor for each in alive]):
            engine.storages.register(tensor, activation=not isinstance(tensor, torch.nn.Parameter))
        for each in alive:
            engine.storages.register(each.tensor, each.is_result)
        engine.pool.measure()


def _bytes_of(returned: Any) -> int:
    if type(returned) is Tensor:
        return returned.numel() * returned.itemsize
    if isinstance(returned, Tensor):
        with torch_private.without_torch_function():
            return returned.numel() * returned.itemsize
    if isinstance(returned, (tuple, list)) and returned and isinstance(returned[0], Tensor):
        return sum(map(_bytes_of, returned))
    return 0


def _only_sets(func: Any) -> bool:
    return getattr(func, "__name__", "") in ("__set__", "_set_grad_enabled")


def _key(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return all of a call that bears on the size of its results."""
    sizes = [a.shape if type(a) in _TENSORS and not a.is_nested else _size(a) for a in args]
    return (func, *sizes, *map(_size, kwargs.values())) if kwargs else (func, *sizes)


def _size(argument: Any) -> Any:
    kind = type(argument)
    if kind is int or kind is bool or argument is None:
        return argument
    if kind is float:  # A factor of scale matters, and a learning rate does not.
        return argument if argument > 1 else None
    if kind in _SEQUENCES:
        return tuple([item if type(item) is int else _size(item) for item in argument])
    if isinstance(argument, Tensor):
        with torch_private.without_torch_function():
            return argument.numel() if argument.is_nested else argument.shape
    if kind is dict:
        return _size([*argument.values()])
    return argument if kind is torch.dtype else kind
