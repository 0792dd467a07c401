"""One budget from entry to exit: it installs the dispatch mode and serialises its threads."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from weakref import ref

import torch

from ..devices.base import Backend
from ..devices.registry import HOST, backend_for, is_host
from ..errors import UsageError
from ..ir.tiles import storage_of
from ..memory.file_backed import is_file_backed
from ..memory.oom import BudgetError, InternalOOM
from ..memory.tiers.spill_dir import SpillDir
from ..sizes import MIB, Size, format_size
from . import leftovers, mkldnn
from .aside import StandAside
from .calls.op_info import INFOS, READ_BY_POINTER, OpCall, OpInfo, info_of, tensors_in
from .device_selection import DeviceSelection
from .engine.engine import SMALLEST_LIMIT, Engine
from .engine.live_tensors import LiveStorage, live_storages
from .engine.observer import Observer
from .execute import quantile, sizeless_views
from .files import unbounded
from .files.handover import Handover
from .policy.base import NOT_RUN
from .pytorch import torch_private

_CONVOLUTION = torch.ops.aten.convolution.default

Progress = Callable[[int, int], None]  # It is given the tasks that are done, and their total.
Ending = Literal["bring back", "hand over", "abandon"]  # for the storages that are still virtual
Extension = Callable[["Session"], AbstractContextManager[object]]  # It holds while a session lives.

# The program's signal handlers that have cut into the engine, and whether each only raises.
_postponed: deque[tuple[Callable[[], object], bool]] = deque()
_holds: list[None] = []  # While it has entries, they wait.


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

    Patches reach the engine through `idle_engine` and `working`. A session that is no budget only
    serves the `leftover` of one, which is an engine whose storages could not all come back.
    """

    current: "Session | None" = None

    def __init__(
        self,
        settings: Settings,
        patches: Sequence[Extension],
        observe: Callable[[Engine], Observer],
        progress: Progress | None = None,
        leftover: Engine | None = None,
    ) -> None:
        self.settings, self.progress = settings, progress
        self.is_budget, self.leftover = leftover is None, leftover
        self.engine: Engine | None = None
        self.host: Backend | None = None  # It counts from the entry, if it may become the device.
        self.peak = 0  # This and `error` are set at the exit.
        self.error: BaseException | None = None
        self.ending: Ending | None = None
        self._patches, self._observe = patches, observe
        self.mode = torch_private.Mode(self.handle) if self.is_budget else _AFTER_A_BUDGET
        self.aside: StandAside | None = None
        self.arithmetic_ops = 0
        self._thread, self._lock = threading.get_ident(), threading.RLock()
        self._depth = 0  # This counts how often the lock's owner has entered the engine.
        self._exits, self._applied = ExitStack(), ExitStack()
        self._elsewhere: list[tuple[Any, ...]] | None = None  # on other devices at the entry
        self._selection = DeviceSelection(settings.device)
        self._dormant = False  # In a forked child and after the exit, ops pass straight through.

    @staticmethod
    def in_a_budget() -> bool:
        """Return whether a budget is active in this process."""
        return Session.current is not None and Session.current.is_budget

    def enter(self) -> None:
        """Apply the patches and start to handle this thread's ops. If it raises, call `exit`."""
        if (earlier := Session.current) is not None:
            earlier.exit(None, "hand over")
            self.leftover = earlier.leftover
        torch_private.remove_mode(_AFTER_A_BUDGET)
        torch_private.prepare_meta_kernels()  # before memory is counted
        self._exits.callback(self._close)
        self._exits.enter_context(self._applied).enter_context(unbounded.under_a_budget())
        for patch in self._patches:
            self._applied.enter_context(patch(self))
        with self._inside():
            self._begin()
        Session.current = self
        self._exits.callback(self._bring_back)
        if self.is_budget:
            self.mode.__enter__()
        else:  # Modes that were entered before the budget can still be left.
            torch_private.insert_outermost(self.mode)
        self._exits.callback(self._leave_mode)

    def can_exit(self) -> bool:
        """Return whether this thread entered the mode, and has left every mode inside it."""
        is_aside = self.aside and self.aside.is_aside and threading.get_ident() == self._thread
        return self._dormant or bool(is_aside) or self.mode.is_innermost()

    def exit(self, error: BaseException | None, ending: Ending = "bring back") -> None:
        """Undo `enter`, after any `error`. Unless abandoned, virtual storages become `leftover`."""
        self.error, self.ending = error, ending
        try:
            self._exits.close()
        except Exception as later:
            if error is None:  # Otherwise the program's own exception is the one to see.
                self.error = later
                raise

    def leave_in_child(self) -> None:
        """Let a forked child run plain PyTorch, and leave the parent's spill file alone."""
        self._dormant, self._lock, Session.current = True, threading.RLock(), None
        _postponed.clear()
        self._exits.pop_all()
        self._leave_mode()
        self._applied.close()

    def handle(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op. Every op of the program passes here, so each line costs time."""
        info, engine = INFOS.get(id(op)) or info_of(op), self.engine
        if info.is_view and torch_private.CAN_SWAP and not (types or info.is_redirected):
            return info.kernel(*args, **kwargs)
        if self._dormant or torch_private.is_faking():
            return op(*args, **kwargs)
        if types and not all(map(torch_private.is_plain_type, types)):
            return NotImplemented
        if info.is_redirected:
            if op is torch_private.INNER_CONVOLUTION:  # A traced model calls this one.
                info, args = info_of(_CONVOLUTION), args[:9]
            elif (returned := self._redirect(info, args, kwargs)) is not NOT_RUN:
                return returned
        if info.is_view and (
            torch_private.CAN_SWAP
            or not (unbounded.engines or (engine and engine.storages.virtual_bytes))
        ):
            return info.kernel(*args, **kwargs)
        try:
            with self._lock:
                self._depth += 1
                self.arithmetic_ops += info.is_arithmetic
                try:
                    if engine is None or engine.steps is None or info.is_view:
                        return self._run(OpCall(info, args, kwargs))
                    in_file = unbounded.engines and unbounded.is_involved(
                        OpCall(info, args, kwargs)
                    )
                    if engine.steps.streamer.is_awake and engine.stream_for(
                        call := OpCall(info, args, kwargs), not in_file
                    ):
                        return engine.run(call)
                    return engine.steps.run(info, args, kwargs, self._run, not in_file)
                finally:
                    self._depth -= 1
        except KeyboardInterrupt as interrupt:  # The engine's frames would bury the user's.
            raise interrupt.with_traceback(None) from None
        finally:
            if _postponed:
                _run_postponed()

    def _redirect(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the ops that stand in for this one, or return `NOT_RUN` if none do."""
        op, engine = info.op, self.engine
        if op is _CONVOLUTION and torch_private.is_tracing():
            return self.mode.call_traced(args)
        if info.is_composite:
            if engine is not None and engine.storages.virtual_bytes:
                for tensor in tensors_in(args):  # Its views will not tell which are weights.
                    engine.storages.find_weight(tensor)
            with self.sizes_in_memory(op, args) as resident, self.mode.pushed():
                return quantile.expand(op, resident, kwargs)
        if op is mkldnn.TO_MKLDNN and mkldnn.is_wrapped(
            args[0], engine.storages if engine else None
        ):
            with self.mode.pushed():
                return mkldnn.converted(*args)
        return NOT_RUN

    def _run(self, call: OpCall) -> Any:
        """Run an op the general way, on whichever engine holds its operands."""
        engine = self.engine
        if not engine or call.device != engine.device:
            if device := self._selection.choose(call):
                self._bind(device)
            engine = self.engine
            if device and engine and engine.steps and call.info.is_layer:  # It begins a step.
                return engine.steps.run(call.info, call.args, call.kwargs, self._run, False)
        if unbounded.engines and unbounded.is_involved(call):
            return unbounded.run(call, engine)
        if engine is None:
            return call.run(call.args)
        if call.info.is_view:
            view = sizeless_views.view(engine.storages, call)
            if view is not NotImplemented:
                return view
        return engine.run(call)

    @contextmanager
    def working(self, what: str) -> Iterator[Engine]:
        """Lock the engine for work that does not start with an op. Errors call the work `what`."""
        engine = self.engine
        assert engine is not None
        try:
            with self._inside():
                engine.backend.follow_stream()
                engine.catch_up()
                yield engine
        except InternalOOM as oom:
            raise engine.budget_error(oom, what) from None
        except KeyboardInterrupt as interrupt:  # The same object would get its frames back.
            raise type(interrupt)(*interrupt.args) from None
        finally:
            if _postponed:
                _run_postponed()

    @contextmanager
    def sizes_in_memory(self, op: Any, args: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield a composite op's arguments, with those resident that it reads through a pointer."""
        places, args = READ_BY_POINTER.get(op.name().removeprefix("aten::"), ()), list(args)
        with ExitStack() as holds:
            if places and not torch_private.is_faking() and self.idle_engine():
                with self.working(info_of(op).name) as engine:
                    for place in places:
                        args[place] = engine.materializer.excerpt(args[place])
                        holds.enter_context(engine.materializer.exposed([args[place]]))
            yield args

    def standing_aside(self) -> StandAside | None:
        """Return what decides when the mode may leave, if this is the thread that entered it."""
        engine = self.engine
        if (
            engine is None
            or engine.forced
            or threading.get_ident() != self._thread
            or self._dormant
        ):
            return None
        if self.aside is None:
            self.aside = StandAside(engine, self.mode, lambda: self.arithmetic_ops)
        return self.aside

    def step_in(self, reason: str) -> None:
        """See to it that the mode is active on the thread that entered it, if this is that."""
        if self.aside is not None and threading.get_ident() == self._thread:
            self.aside.step_in(reason)

    def engine_on(self, device: torch.device) -> Engine:
        """Return the engine, for a front end that places its tensors itself and wants `device`."""
        with self._inside():
            if self.engine is None or (self.engine.backend.is_host and not is_host(device)):
                self._selection.device = torch.empty(0, device=device).device
                self._bind(self._selection.device)
            assert self.engine is not None
            return self.engine

    @staticmethod
    @contextmanager
    def holding_signals() -> Iterator[None]:
        """Make signal handlers wait until the block ends, if this thread is the one they stop."""
        holds = [None] * _on_main_thread()
        _holds.extend(holds)
        try:
            yield
        finally:
            del _holds[: len(holds)]
            _run_postponed()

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

    @contextmanager
    def _inside(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            try:
                with torch_private.below_the_mode():
                    yield
            finally:
                self._depth -= 1

    def _between_tasks(self, done: int, total: int) -> None:
        if _postponed and _on_main_thread() and (not _holds or self.ending == "bring back"):
            for action, only_raises in list(_postponed):
                if only_raises:
                    _postponed.remove((action, True))
                    action()
        if self.progress is not None:
            self.progress(done, total)

    def _backward_ended(self, number: int) -> None:
        if not self._dormant:
            with self.working("backward") as engine:
                engine.finish_backward(number)

    def _begin(self) -> None:
        """Start to count the host's memory now, although the device may not be known yet."""
        named, limit = self.settings.device, self.settings.limit.nbytes
        if limit is not None:
            _check_limit(limit)
        if named is not None and not is_host(named) and backend_for(named).is_initialized():
            named = self._selection.device = torch.empty(0, device=named).device
        if self.leftover is not None:
            device = self.leftover.device
            self._bind(device, serves=named in (None, device))
            if named is None:
                self._selection.device = device
            elif self._selection.device not in (None, device):
                self._bind(named)
        elif named is None or is_host(named):
            everywhere = live_storages(None)
            alive = [found for found in everywhere if found.tensor.device == HOST]
            # Searching the heap takes as long as a small step, so the first op must not repeat it.
            self._elsewhere = [(ref(t), *rest) for t, *rest in everywhere if t.device != HOST]
            self.host = self._open(HOST, _bytes_of(alive))
            if named is not None:
                self._bind(named, alive)
        elif self._selection.device is not None:
            self._bind(named)

    def _open(self, device: torch.device, held: int) -> Backend:
        settings = self.settings
        return backend_for(device).open(device, settings.folder, settings.host_limit, held)

    def _bind(
        self, device: torch.device, alive: list[LiveStorage] | None = None, serves: bool = True
    ) -> None:
        """Make the engine for `device`, in place of any other. It is bounded if it `serves`."""
        if self.engine is not None:
            self._vacate(self.engine)
        earlier, tile = self.leftover, self.settings.tile if serves else None
        if earlier is not None:  # It knows every storage, and its own blocks lie on the heap too.
            alive, backend = [], self._open(device, earlier.pool.held - earlier.pool.untracked)
            self.host = backend if backend.is_host else None
        else:
            alive = self._alive_on(device) if alive is None else alive
            is_open = self.host is not None and is_host(device)
            backend = self.host if self.host and is_open else self._open(device, _bytes_of(alive))
        limit = backend.resolve_limit(self.settings.limit if serves else Size())
        limit = limit if self.is_budget else max(limit, SMALLEST_LIMIT)
        _check_limit(limit)
        if earlier is not None and self.is_budget:
            leftovers.fit_into(earlier, limit, tile or backend.tile_size(limit), tile is not None)
        self.engine = Engine(
            backend, limit, tile, alive, self._between_tasks, self._backward_ended, self._observe,
            earlier,
        )  # fmt: skip
        self.leftover = None
        if self.aside is not None:
            self.aside.serve(self.engine)
        self._applied.enter_context(unbounded.caching_for(self.engine))
        if self.is_budget:
            self.engine.policy.release_segments(limit)
        backend.probe.start(limit)

    def _alive_on(self, device: torch.device) -> list[LiveStorage]:
        found, self._elsewhere = self._elsewhere, None
        if found is None or is_host(device):
            return live_storages(device)
        alive = [LiveStorage(tensor(), *rest) for tensor, *rest in found]
        alive = [each for each in alive if each.tensor is not None]
        torch_private.own([each.tensor for each in alive])
        return alive

    def _vacate(self, engine: Engine) -> None:
        """Give every storage real memory, since the budget moves to another device."""
        Handover(engine, retype=False).carry_out()
        engine.lift_limit()
        try:
            engine.materializer.materialize_all(engine.storages.virtual_records())
        except (InternalOOM, torch.OutOfMemoryError):
            raise UsageError(
                f"An earlier budget has left tensors on {engine.device} that do not fit there, and "
                "fullres serves one device at a time. Delete them, or move them to the CPU."
            ) from None
        engine.end()
        engine.close()
        self.engine = None

    def _bring_back(self) -> None:
        if not self._dormant and self.ending == "bring back":
            with self._inside():
                if self.engine is not None and self.engine.storages.virtual_bytes:
                    gc.collect()  # Garbage is not worth computing.
                Handover(self.engine, retype=True).carry_out()
            if self.engine is not None:
                with self.working("the end of the budget") as engine:
                    leftovers.bring_back(engine, failed=self.error is not None)

    def _leave_mode(self) -> None:
        if self.aside is not None:
            self.aside.close()
        if not self.is_budget or (self.aside and self.aside.has_left_mode):
            torch_private.remove_mode(self.mode)
        elif self.mode.is_innermost():  # Otherwise it stays on the stack and passes every op on.
            self.mode.__exit__(None, None, None)

    def _close(self) -> None:
        with self._inside():
            self._dormant, Session.current = True, None
            if (engine := self.engine) is None:
                return
            self.peak = engine.final_peak or engine.backend.probe.peak()
            try:
                engine.end()
            finally:
                engine.collect()
                if engine.storages.virtual_bytes and self.ending != "abandon":
                    self.leftover = engine
                else:
                    engine.close()


def run_when_idle(action: Callable[[], object], only_raises: bool, wait: bool = False) -> None:
    """Run user code that has cut into the main thread, as soon as it may use tensors.

    An action that `only_raises` need not wait for the op's end, but only for its current tile.
    """
    session = Session.current
    if wait or _holds or (session and session.is_inside()):
        _postponed.append((action, only_raises))
    elif session is None:
        action()
    else:
        with torch_private.above_the_mode(session.mode):
            action()


def _run_postponed() -> None:
    while _postponed and _on_main_thread() and not _holds:
        if Session.current and Session.current.is_inside():
            return
        run_when_idle(*_postponed.popleft())


def _to_current(op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand an op to whichever session is active, since only its own thread can remove a mode."""
    session = Session.current
    if session is None or session.is_inside():
        return op(*args, **kwargs)
    return session.handle(op, types, args, kwargs)


_AFTER_A_BUDGET = torch_private.Mode(_to_current)


def _bytes_of(alive: list[LiveStorage]) -> int:
    storages = [storage_of(each.tensor) for each in alive]
    return sum(storage.nbytes() for storage in storages if not is_file_backed(storage))


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _check_limit(limit: int) -> None:
    if limit < SMALLEST_LIMIT:
        raise BudgetError(
            f"A budget of {format_size(max(limit, 0))} would be out of memory at once. "
            f"Give at least {SMALLEST_LIMIT // MIB}MiB, with its unit."
        )
