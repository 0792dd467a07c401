"""One budget from entry to exit: it installs the dispatch mode and serialises its threads."""

import gc
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ..devices.base import Backend
from ..devices.registry import HOST, backend_for, is_host
from ..errors import FullresError, UsageError
from ..ir.tiles import storage_of
from ..memory.file_backed import is_file_backed
from ..memory.oom import BudgetError, InternalOOM
from ..memory.tiers.spill_dir import SpillDir
from ..sizes import MIB, Size, format_size
from . import mkldnn, standby, torch210_views, torch_private
from .device_selection import DeviceSelection
from .dispatcher import Engine
from .handover import Handover
from .live_tensors import live_tensors
from .observer import Observer
from .op_info import OpCall, info_of

SMALLEST_LIMIT = 32 * MIB  # The interpreter's own ups and downs would use up a smaller budget.
_CONVOLUTION = torch.ops.aten.convolution.default

Progress = Callable[[int, int], None]  # It is given the tasks that are done, and their total.
Patch = Callable[["Session"], AbstractContextManager[object]]  # It holds for the session's life.


@dataclass(frozen=True)
class Settings:
    """The arguments of `fullres.budget`, parsed."""

    limit: Size
    device: torch.device | None
    host_limit: Size
    folder: SpillDir
    tile: int | None


class Session:
    """Hands every op to the engine, which it makes once the budget's device is known.

    Patches reach the engine through `idle_engine` and `working`.
    """

    current: "Session | None" = None

    def __init__(
        self,
        settings: Settings,
        patches: Sequence[Patch],
        observe: Callable[[Engine], Observer],
        progress: Progress | None = None,
    ) -> None:
        self.settings, self.progress = settings, progress
        self.engine: Engine | None = None
        self.host: Backend | None = None  # It counts from the entry, if it may become the device.
        self.peak = 0  # This and `error` are set at the exit.
        self.error: BaseException | None = None
        self._patches, self._observe = patches, observe
        self.mode = torch_private.Mode(self.handle)
        self._lock = threading.RLock()
        self._depth = 0  # This counts how often the lock's owner has entered the engine.
        self._holds = 0  # While this is positive, the program's signal handlers wait.
        self._postponed: deque[tuple[Callable[[], object], bool]] = deque()
        self._exits, self._applied = ExitStack(), ExitStack()
        self._elsewhere: list[ref[Tensor]] | None = None  # on other devices at the entry
        self._selection = DeviceSelection(settings.device)
        self._materializes_at_exit = True
        self._raised = False  # Tensors that a failure left behind need not raise again at the exit.
        self._dormant = False  # In a forked child and after the exit, ops pass straight through.

    def enter(self) -> None:
        """Apply the patches and start to handle this thread's ops."""
        torch_private.check_support()
        if Session.current is not None:
            raise UsageError(
                "A fullres budget is already active in this process, and budgets do not nest. "
                "Remove the inner `fullres.budget`, or run the script without `fullres run`."
            )
        torch_private.prepare_meta_kernels()  # before memory is counted
        with ExitStack() as exits:
            exits.callback(self._close)
            applied = exits.enter_context(self._applied)
            applied.enter_context(standby.under_a_budget())
            for patch in self._patches:
                applied.enter_context(patch(self))
            with self._inside():
                self._begin()
            Session.current = self
            exits.callback(self._materialize_all)
            self.mode.__enter__()
            exits.callback(self._leave_mode)
            self._exits = exits.pop_all()

    def can_exit(self) -> bool:
        """Return whether this thread entered the mode, and has left every mode inside it."""
        return self._dormant or self.mode.is_innermost()

    def exit(self, error: BaseException | None, materialize: bool = True) -> None:
        """Undo `enter`, after any `error`. Without `materialize` the virtual tensors are lost."""
        self.error, self._materializes_at_exit = error, materialize
        try:
            self._exits.close()
        except Exception as later:
            if error is None and materialize and not self._raised:
                self.error = later
                raise
            warnings.warn(f"fullres: some tensors are lost. {later}", stacklevel=4)

    def leave_in_child(self) -> None:
        """Let a forked child run plain PyTorch, and leave the parent's spill file alone."""
        self._dormant, self._lock, Session.current = True, threading.RLock(), None
        self._postponed.clear()
        self._exits.pop_all()
        self._leave_mode()
        self._applied.close()

    def handle(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op. Every op of the program passes here, so each line costs time."""
        if self._dormant or torch_private.is_faking():
            return op(*args, **kwargs)
        if types and not all(map(torch_private.is_plain_type, types)):
            return NotImplemented
        if op is torch_private.INNER_CONVOLUTION:  # A traced model calls this one.
            op, args = _CONVOLUTION, args[:9]
        elif op is _CONVOLUTION and torch_private.is_tracing():
            return self.mode.call_traced(args)
        info = info_of(op)
        if info.is_composite:
            return self.mode.call_composite(op, args, kwargs)
        engine = self.engine
        if op is mkldnn.TO_MKLDNN and mkldnn.is_wrapped(
            args[0], engine.storages if engine else None
        ):
            with self.mode.pushed():
                return mkldnn.converted(*args)
        if info.is_view and (
            torch_private.CAN_SWAP
            or not (standby.engines or (engine and engine.storages.virtual_bytes))
        ):
            return info.kernel(*args, **kwargs)
        try:
            with self._lock:
                self._depth += 1
                try:
                    call = OpCall(info, args, kwargs)
                    if not engine or call.device != engine.device:
                        if device := self._selection.choose(call):
                            self._bind(device)
                        engine = self.engine
                    if standby.engines and standby.is_involved(call):
                        return standby.run(call, engine)
                    if engine is None:
                        return call.run(args)
                    if info.is_view:
                        view = torch210_views.view(engine.storages, call)
                        if view is not NotImplemented:
                            return view
                    return engine.run(call)
                finally:
                    self._depth -= 1
        except FullresError:
            self._raised = True
            raise
        except KeyboardInterrupt as interrupt:  # The engine's frames would bury the user's.
            raise interrupt.with_traceback(None) from None
        finally:
            if self._postponed:
                self._run_postponed()

    @contextmanager
    def working(self, what: str) -> Iterator[Engine]:
        """Lock the engine for work that does not start with an op. Errors call the work `what`."""
        engine = self.engine
        assert engine is not None
        try:
            with self._inside():
                engine.backend.follow_stream()
                yield engine
        except InternalOOM as oom:
            raise engine.budget_error(oom, what) from None
        except KeyboardInterrupt as interrupt:
            raise interrupt.with_traceback(None) from None
        finally:
            if self._postponed:
                self._run_postponed()

    def engine_on(self, device: torch.device) -> Engine:
        """Return the engine, for a front end that places its tensors itself and wants `device`."""
        with self._inside():
            if self.engine is None or (self.engine.backend.is_host and not is_host(device)):
                self._selection.device = torch.empty(0, device=device).device
                self._bind(self._selection.device)
            assert self.engine is not None
            return self.engine

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Make signal handlers wait until the block ends, if this thread is the one they stop."""
        holds = _on_main_thread()
        self._holds += holds
        try:
            yield
        finally:
            self._holds -= holds
            self._run_postponed()

    @property
    def is_busy(self) -> bool:
        """Tell whether any thread is in the engine at this moment."""
        return self._depth > 0

    def is_inside(self) -> bool:
        """Return whether this thread is in the engine.

        It never waits, because the engine may need a lock that the caller holds.
        """
        if not self._lock.acquire(blocking=False):
            return False
        inside = self._depth > 0
        self._lock.release()
        return inside

    def idle_engine(self) -> Engine | None:
        """Return the engine, or None if there is none or the call comes from the engine itself."""
        with self._lock:
            return None if self._dormant or self._depth else self.engine

    def run_when_idle(self, action: Callable[[], object], only_raises: bool = False) -> None:
        """Run user code that has cut into the main thread, as soon as it may use tensors.

        An action that `only_raises` need not wait for the op's end, but only for its current tile.
        """
        if self._holds or self.is_inside():
            self._postponed.append((action, only_raises))
        elif self._dormant:
            action()
        else:
            with torch_private.above_the_mode(self.mode):
                action()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            try:
                with torch_private.below_the_mode():
                    yield
            finally:
                self._depth -= 1

    def _run_postponed(self) -> None:
        while self._postponed and _on_main_thread() and not (self._holds or self.is_inside()):
            self.run_when_idle(*self._postponed.popleft())

    def _between_tasks(self, done: int, total: int) -> None:
        if self._postponed and _on_main_thread() and not self._holds:
            for action, only_raises in list(self._postponed):
                if only_raises:
                    self._postponed.remove((action, True))
                    action()
        if self.progress is not None:
            self.progress(done, total)

    def _backward_ended(self, number: int) -> None:
        if not self._dormant:
            with self.working("backward") as engine:
                engine.finish_backward(number)

    def _begin(self) -> None:
        """Start to count the host's memory now, although the device may not be known yet."""
        named = self.settings.device
        if self.settings.limit.nbytes is not None:
            _check_limit(self.settings.limit.nbytes)
        if named is None or is_host(named):
            everywhere = live_tensors(None)
            alive = [tensor for tensor in everywhere if tensor.device == HOST]
            # Searching the heap takes as long as a small step, so the first op must not repeat it.
            self._elsewhere = [ref(tensor) for tensor in everywhere if tensor.device != HOST]
            self.host = self._open(HOST, alive)
            if named is not None:
                self._bind(named, alive)
        elif backend_for(named).is_initialized():
            self._selection.device = torch.empty(0, device=named).device
            self._bind(self._selection.device)

    def _open(self, device: torch.device, alive: list[Tensor]) -> Backend:
        settings, storages = (
            self.settings,
            map(storage_of, filter(torch_private.storage_key, alive)),
        )
        held = sum(storage.nbytes() for storage in storages if not is_file_backed(storage))
        return backend_for(device).open(device, settings.folder, settings.host_limit, held)

    def _bind(self, device: torch.device, alive: list[Tensor] | None = None) -> None:
        """Make the engine for `device`, in place of any earlier one."""
        if self.engine is not None:
            self._materialize_all(ending=False)
            self.engine.close()
        found, self._elsewhere = self._elsewhere, None
        if alive is None and found is not None and not is_host(device):
            alive = [t for t in (tensor() for tensor in found) if t is not None]
            torch_private.own(alive)
        alive = live_tensors(device) if alive is None else alive
        backend = self.host if self.host and is_host(device) else self._open(device, alive)
        limit = backend.resolve_limit(self.settings.limit)
        _check_limit(limit)
        self.engine = Engine(
            backend, limit, self.settings.tile, alive, self._between_tasks, self._backward_ended,
            self._observe,
        )  # fmt: skip
        self._applied.enter_context(standby.caching_for(self.engine))
        backend.probe.start(limit)

    def _materialize_all(self, ending: bool = True) -> None:
        """Give every live tensor that no file can give real memory, the weights first."""
        if self._dormant or not self._materializes_at_exit:
            return
        if self.engine is not None and self.engine.storages.virtual_bytes:
            gc.collect()  # Garbage is not worth computing.
        with self._inside():
            Handover(self.engine, retype=ending).carry_out()
        if self.engine is None:
            return
        with self.working("the end of the budget") as engine:
            if not engine.materializer.can_map:  # Otherwise what does not fit goes to a file.
                engine.lift_limit()
            engine.materializer.materialize_all(engine.storages.virtual_records())

    def _leave_mode(self) -> None:
        if self.mode.is_innermost():  # Otherwise it stays on the stack and passes every op on.
            self.mode.__exit__(None, None, None)

    def _close(self) -> None:
        self._dormant, Session.current = True, None
        if self.engine is not None:
            self.peak = self.engine.final_peak or self.engine.backend.probe.peak()
            self.engine.close()
        self._run_postponed()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _check_limit(limit: int) -> None:
    if limit < SMALLEST_LIMIT:
        raise BudgetError(
            f"A budget of {format_size(max(limit, 0))} would be out of memory at once. "
            f"Give at least {SMALLEST_LIMIT // MIB}MiB, with its unit."
        )
