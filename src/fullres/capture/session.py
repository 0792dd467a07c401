"""One budget from entry to exit: installs the mode, serialises its threads, and restores all."""

import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import FullresError, UsageError
from ..sizes import MIB, Size, format_size
from ..store.backend import Backend
from ..store.cuda import CudaBackend
from ..store.folder import Folder
from ..store.shortage import BudgetError, Shortage
from . import internals, sizeless
from .binding import Binding
from .census import live_tensors
from .complaint import budget_error
from .engine import Engine
from .escapes import guarding_escapes
from .interrupts import Interrupts
from .ops import Invocation, OpInfo

_info_of = cache(OpInfo)
SMALLEST_LIMIT = 32 * MIB  # below it, the interpreter's own ups and downs would use it all


@dataclass(frozen=True)
class Settings:
    limit: Size
    device: torch.device | None
    host_limit: Size
    folder: Folder
    tile: int | None


class Session:
    current: "Session | None" = None

    def __init__(self, settings: Settings, progress: Callable[[int, int], None] | None = None):
        self.settings, self.progress = settings, progress
        self.engine: Engine | None = None
        self.peak = 0
        self._mode = internals.Mode(self._handle)
        self._lock = threading.RLock()  # CUDA's backward pass has a thread of its own
        self._inside = 0  # how deep the lock's owner is in the engine
        self._interrupts = Interrupts()
        self._exits = ExitStack()
        self._binding = Binding(settings.device)
        self._complained = False  # then the tensors that it left behind need not raise again
        self._dormant = False  # in a forked worker, and after the exit

    def enter(self) -> None:
        internals.check_support()
        if Session.current is not None:
            raise UsageError(
                "A fullres budget is already active in this process, and budgets do not nest. "
                "Remove the inner `fullres.budget`, or run the script without `fullres run`."
            )
        with ExitStack() as exits:
            exits.callback(self._close)
            with internals.below_the_mode():
                self._begin()
            Session.current = self
            exits.enter_context(self._interrupts)
            exits.enter_context(guarding_escapes(self._escaping))
            exits.callback(self._bring_back)
            exits.enter_context(self._mode)
            self._exits = exits.pop_all()

    def exit(self, failing: bool) -> None:
        try:
            self._exits.close()
        except Exception as error:
            if not failing and not self._complained:
                raise
            warnings.warn(f"fullres: some tensors are lost. {error}", stacklevel=3)

    def _begin(self) -> None:
        """The CPU's count starts now, even if it is only known later that the work runs there."""
        named = self.settings.device
        if self.settings.limit.nbytes is not None:
            _check_limit(self.settings.limit.nbytes)
        if named is None or named.type == "cpu":
            alive = live_tensors(torch.device("cpu"))
            self._cpu = Backend.cpu(self.settings.folder, sum(map(internals.storage_size, alive)))
            if named is not None:
                self._bind(named, alive)
        elif torch.cuda.is_initialized():
            self._binding.device = torch.empty(0, device=named).device
            self._bind(self._binding.device)

    def _bind(self, device: torch.device, alive: list[Tensor] | None = None) -> None:
        settings = self.settings
        if self.engine is not None:
            self._bring_back()
            self.engine.close()
        if device.type == "cpu":
            backend = self._cpu
        else:
            backend = CudaBackend(device, settings.folder, settings.host_limit)
        gauge = backend.gauge
        limit = settings.limit.resolve(gauge.capacity(), gauge.used() + gauge.spare())
        if device.type != "cpu":  # on Windows the driver would page instead of refusing
            limit = min(limit, gauge.used() + gauge.spare())
        _check_limit(limit)
        alive = live_tensors(device) if alive is None else alive
        self.engine = Engine(
            backend, limit, settings.tile, alive, self._between_tasks, self._backward_ended
        )
        gauge.start(limit)

    def _close(self) -> None:
        self._dormant, Session.current = True, None
        if self.engine is not None:
            self.peak = self.engine.final_peak or self.engine.backend.gauge.peak()
            self.engine.close()

    def _handle(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if types and not all(map(internals.is_plain_type, types)):
            return NotImplemented
        info = _info_of(op)
        if self._dormant:
            return op(*args, **kwargs)
        if info.is_composite:
            return self._mode.call_composite(op, args, kwargs)
        engine = self.engine
        if info.is_view and (internals.CAN_SWAP or not engine or not engine.storages.hollow_bytes):
            return op(*args, **kwargs)
        with self._lock:
            self._inside += 1
            self._interrupts.held += 1
            try:
                call = Invocation(info, args, kwargs)
                if not engine or call.device != engine.device:
                    if device := self._binding.choose(call):
                        self._bind(device)
                    if (engine := self.engine) is None:
                        return op(*args, **kwargs)
                view = sizeless.view(engine.storages, call) if info.is_view else NotImplemented
                return engine.run(call) if view is NotImplemented else view
            except FullresError:
                self._complained = True
                raise
            finally:
                self._inside -= 1
                self._interrupts.release()

    @contextmanager
    def _working(self, what: str) -> Iterator[Engine]:
        """For work that starts outside the mode."""
        engine = self.engine
        assert engine is not None
        with self._lock, internals.below_the_mode():
            self._inside += 1
            self._interrupts.held += 1
            try:
                engine.backend.follow_stream()
                yield engine
            except Shortage as shortage:
                raise budget_error(engine.storages, shortage, what) from None
            finally:
                self._inside -= 1
                self._interrupts.release()

    def _between_tasks(self, done: int, total: int) -> None:
        self._interrupts.deliver()
        if self.progress is not None:
            self.progress(done, total)

    def _backward_ended(self, number: int) -> None:
        if not self._dormant:
            with self._working("backward") as engine:
                engine.finish_backward(number)

    @contextmanager
    def _escaping(self, name: str, tensors: list[Tensor], exports: bool) -> Iterator[list[Tensor]]:
        with self._lock:
            passive = self._dormant or self.engine is None or self._inside
        if passive:
            yield tensors
            return
        with ExitStack() as during:
            with self._working(name) as engine:
                storages = engine.storages
                if name == "tolist":
                    tensors = [engine.refiller.excerpt(tensor) for tensor in tensors]
                for tensor in tensors:
                    storages.notice(tensor, activation=False)
                slots = [slot for slot in map(storages.find, tensors) if slot is not None]
                during.enter_context(storages.locked(slots))
                engine.refiller.expose([slot for slot in slots if slot.value is not None])
                for slot in slots:
                    slot.pinned |= exports
                    if name not in ("tolist", "__repr__"):
                        storages.recall_loans(slot)
            yield tensors

    def _bring_back(self) -> None:
        """Give every live tensor real memory, the weights and the optimiser's state first."""
        if self._dormant or self.engine is None:
            return
        if self.engine.storages.hollow_bytes:
            gc.collect()  # garbage is not worth computing
        with self._working("the end of the budget") as engine:
            if engine.device.type != "cpu":
                engine.lift_limit()
            engine.refiller.refill_all()

    def _before_fork(self) -> None:
        """A child cannot share the spill file, so what a data set might hold must be real."""
        if self.engine is not None and not self._inside and self.engine.device.type == "cpu":
            with self._working("fork") as engine:
                engine.refiller.refill_all()

    def _after_fork(self) -> None:
        self._dormant, self._lock, Session.current = True, threading.RLock(), None
        if self.engine is not None and self.engine.device.type == "cpu":
            self.engine.backend.gauge.stop()


def _check_limit(limit: int) -> None:
    if limit < SMALLEST_LIMIT:
        raise BudgetError(
            f"A budget of {format_size(max(limit, 0))} would be out of memory at once. "
            f"Give at least {SMALLEST_LIMIT // MIB}MiB, with its unit."
        )


def _at_fork(step: Callable[[Session], None]) -> Callable[[], None]:
    return lambda: step(Session.current) if Session.current else None


if sys.platform != "win32":
    os.register_at_fork(
        before=_at_fork(Session._before_fork), after_in_child=_at_fork(Session._after_fork)
    )
