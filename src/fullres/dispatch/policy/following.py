"""Runs a GPU's steps: traces one under the reactive policy, plans it, and follows that plan.

A plan only says when to call the same swaps and drops that the reactive policy uses, and every op
checks that its operands are resident. So a wrong plan costs time, and changes no value.

    between steps --first layer--> tracing ---end of backward---> between steps
                              \\--> following --another op--> reacting --/
"""

import logging
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ...memory.oom import InternalOOM, is_pinning_refused, is_refusal
from ...planner.step_schedule import Action, Move
from ...planner.step_trace import TracedStorage
from ...sizes import format_size
from ..calls.footprint import footprint
from ..calls.op_info import CONSTANTS, OpCall, OpInfo
from ..pytorch import torch_private
from ..storage.record import State, StorageRecord
from ..storage.table import TRACKED
from .base import NOT_RUN
from .gpu import WholeFirst
from .pace import PaceMeter
from .step_cache import KnownStep, PlanEntry, PlanTable, StepCache
from .tracing import TracedStep, Tracer

Slowly = Callable[[OpCall], Any]  # runs a call the general way
_LOG = logging.getLogger("fullres")
_WATCHED = PlanEntry([], [], False, True)
_STRIDED = torch.strided
_key_of, _backward_pass = torch_private.strided_storage_key, torch_private.backward_pass


class StepRunner:
    """Owns the position in the running step, and its tracer or its plan."""

    def __init__(self, router: WholeFirst, pace: PaceMeter, sees_all: Callable[[], bool]) -> None:
        self.router, self.offloader, self._sees_all = router, router.offloader, sees_all
        self.storages, self.pool, self.costs = router.storages, router.pool, router.costs
        self.pace, self.followed_steps = pace, 0
        self.cache, self._idle_ops, self._refusals = StepCache(), 0, 0
        self._thread, self._pass = 0, -1
        self._read_stream, self._stream = torch_private.stream_reader(router.device), object()
        self._in_step = False
        self._tracer: Tracer | None = None
        self._known: KnownStep | None = None  # what this step is taken for
        self._step: TracedStep | None = None  # its trace, while a plan is followed
        self._infos: list[OpInfo] = []
        self._entries: list[PlanEntry | None] = []
        self._records: dict[TracedStorage, StorageRecord] = {}
        self._position = self._clocked = self._credit = 0
        self._scale = 1.0
        self._last_program: PlanTable | None = None

    def run(self, info: OpInfo, args: Any, kwargs: Any, slowly: Slowly, is_ours: bool) -> Any:
        """Run one op. The device waits if this takes long, so most ops leave within a few lines.

        It `is_ours` unless another engine holds an operand.
        """
        number = _backward_pass()
        if self._in_step and number < 0 and get_ident() != self._thread:
            return slowly(OpCall(info, args, kwargs))
        is_routine, self._pass = is_ours and number == self._pass and not self._sees_all(), number
        if not (self._in_step or (info.is_layer and self._begin(info, args))):
            self._idle_ops += 1
            is_routine = is_routine and not info.is_layer and not self.router.is_tiling
            is_routine = is_routine and not self._reads_activation(args)  # as no optimiser does
            returned = self._call(info, args, kwargs) if is_routine else NOT_RUN
            return slowly(OpCall(info, args, kwargs)) if returned is NOT_RUN else returned
        if self._step is not None:
            position = self._position
            if position < len(self._infos) and self._infos[position] is info:
                self._position = position + 1
                if (entry := self._entries[position]) is not None:
                    return self._follow(entry, info, args, kwargs, is_routine, slowly)
                returned = self._call(info, args, kwargs) if is_routine else NOT_RUN
                return slowly(OpCall(info, args, kwargs)) if returned is NOT_RUN else returned
            self._give_up(f"`{info.name}` came in place of another op")
        elif self._known is not None:  # It has no plan, but may only resemble that step.
            if self._infos[self._position : self._position + 1] != [info]:
                self._known = None
                self.cache.note_mistake()
            self._position += 1
        returned = slowly(call := OpCall(info, args, kwargs))
        if self._tracer is not None:
            self._tracer.add(call, returned)
            if self._tracer.is_endless():
                self._stop_tracing()
        return returned

    def end_backward(self, number: int) -> None:
        """End the step, if this pass was its own and not one within it."""
        if not self.router.ends_step(number):
            return
        if self._tracer is not None:
            self._known = self.cache.remember(self._tracer.finish())
        if self._known is not None and self._step is not None:
            self.followed_steps += 1
            is_refusing = self._retries() > self._refusals and self.router.is_settled
            self._known.refusing_steps += is_refusing
        plain = None
        if self._known is not None and self.router.under_pressure:
            trace = self._known.traced.trace
            plain = max(self._scale * trace.kernel_seconds, len(trace.ops) * self.costs.launch)
        self.pace.end_step(plain)
        if self._in_step:
            self.cache.end_step(self._known, was_followed=self._step is not None)
        self._in_step, self._known, self._step, self._records = False, None, None, {}
        self._stop_tracing()
        self.router.end_step()

    def _call(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the kernel if nothing else is needed, or else return `NOT_RUN`."""
        storages = self.storages
        if info.is_foreach:
            if storages.virtual_bytes or self._guards_values():
                return NOT_RUN
        elif not info.is_simple or (kwargs and kwargs.get("device") is not None):
            return NOT_RUN
        if storages.virtual_bytes and not self._are_resident(args):
            return NOT_RUN
        if self.router.under_pressure and (stream := self._read_stream()) != self._stream:
            self._stream = stream
            self.router.backend.follow_stream()
        try:
            if info.written and not self._prepare_write(info, args, kwargs):
                return NOT_RUN
            returned = info.kernel(*args, **kwargs)
        except RuntimeError as error:
            if info.is_repeatable and (is_refusal(error) or is_pinning_refused(error)):
                return NOT_RUN
            raise
        if not info.in_place:
            for tensor in returned if type(returned) in (tuple, list) else (returned,):
                if type(tensor) is not Tensor:
                    continue
                if tensor.layout is not _STRIDED or tensor.is_nested:
                    storages.escape_parts(tensor)
                elif (nbytes := tensor.nbytes) >= storages.smallest:
                    self._register(tensor, nbytes, info)
        return returned

    def _reads_activation(self, args: Any) -> bool:
        activations = self.storages.activations
        strided = [a for a in args if isinstance(a, Tensor) and a.layout is _STRIDED]
        return any(_key_of(tensor) in activations for tensor in strided)

    def _are_resident(self, args: Any) -> bool:
        records = self.storages.records
        for argument in args:
            if (kind := type(argument)) in CONSTANTS:
                continue
            if kind is list or kind is tuple:
                if argument and type(argument[0]) is not int and not self._are_resident(argument):
                    return False
            elif isinstance(argument, Tensor):
                if argument.layout is not _STRIDED:
                    return False
                if (record := records.get(_key_of(argument))) is not None and record.is_virtual:
                    return False
        return True

    def _prepare_write(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
        if self._guards_values():
            targets = info.targets(args, kwargs)
            if any(record and record.borrows for record in map(self.storages.find, targets)):
                return False
            self.offloader.before_write(targets)
        if info.is_norm and args[5]:  # It must be refused before it writes its statistics.
            self.pool.reserve(args[0].nbytes, TRACKED)
        return True

    def _guards_values(self) -> bool:
        """Return whether a recipe, a copy or a node may depend on the values of any tensor."""
        offloader = self.offloader
        return bool(offloader.swapper.downloads or offloader.log.is_active or self.storages.loans)

    def _register(self, tensor: Tensor, nbytes: int, info: OpInfo) -> None:
        storages, pool = self.storages, self.pool
        if tensor.device == storages.device:
            is_arithmetic = info.is_pointwise or info.is_foreach  # as an optimiser's is
            activation = self._pass < 0 and (self._in_step or not is_arithmetic)
            record = storages.add_result(tensor, nbytes, activation)
            self._credit -= nbytes  # Nothing but results takes room, so this bounds it from below.
            if self._credit < 0:
                self._credit = pool.room + pool.overdraft
            if self._credit < 0:
                self._give_up("it has more in memory than was planned")
                with storages.locked([record]):
                    pool.make_room(0)

    def _begin(self, info: OpInfo, args: Any) -> bool:
        """Begin a step at its first layer, and return whether this is one."""
        if not torch.is_grad_enabled() or args[1].device != self.storages.device:
            return False
        self._in_step, self._thread, self._position = True, get_ident(), 0
        self._scale = 1.0
        self.pace.begin_step()
        self.router.begin_step()
        known, self._idle_ops = self.cache.predict(self._idle_ops), 0
        if known is not None and known.traced.infos[0] is info:
            self._known, self._step, self._infos = known, known.traced, known.traced.infos
            self._entries = [_WATCHED] * (known.traced.gauge + 1)
            self.router.is_following = True
        else:
            self._tracer = Tracer(self.storages, self.costs, self.offloader.log)
            self.offloader.on_death = self._tracer.forget
        return True

    def _retries(self) -> int:
        heap = self.router.backend.heap
        return heap.retries() if heap else 0

    def _stop_tracing(self) -> None:
        self._tracer = self.offloader.on_death = None

    def _follow(
        self,
        entry: PlanEntry,
        info: OpInfo,
        args: Any,
        kwargs: Any,
        is_routine: bool,
        slowly: Slowly,
    ) -> Any:
        step, position, log = self._step, self._position - 1, self.offloader.log
        assert step is not None
        if position == step.gauge:
            if not self._choose_plan(step, OpCall(info, args, kwargs)):
                return slowly(OpCall(info, args, kwargs))
            entry = self._entries[position] or entry
        if entry.actions:
            self._advance_clock(step, position)
            self._act(entry.actions)
        returned, replay, self._credit = NOT_RUN, None, 0
        log.position, self.router.logs_next = position, entry.is_replayed
        try:
            if is_routine and not entry.is_watched and self._has_workspace(entry, position):
                if entry.is_replayed:
                    op = step.trace.ops[position]
                    nbytes = int(self._scale * op.made)
                    call = OpCall(info, args, kwargs)
                    replay = log.begin(call, nbytes, op.is_product, op.seconds)
                returned = self._call(info, args, kwargs)
            if returned is NOT_RUN:
                returned = slowly(OpCall(info, args, kwargs))
            elif replay is not None:
                log.finish(replay, returned)
        finally:
            log.position, self.router.logs_next = None, False
        for storage in entry.results:
            results = returned if type(returned) is tuple else (returned,)
            tensor = results[storage.result] if storage.result < len(results) else None
            if isinstance(tensor, Tensor) and (record := self.storages.find(tensor)):
                self._records[storage] = record
        return returned

    def _has_workspace(self, entry: PlanEntry, position: int) -> bool:
        if self._step is not None and entry.workspace:
            sizes = self._step.trace.ops[position].made, entry.workspace
            try:
                self.pool.reserve(*[int(self._scale * size) for size in sizes])
            except torch.OutOfMemoryError:
                return False
        return True

    def _act(self, actions: list[Action]) -> None:
        """Carry out what still makes sense. Whatever fails is left to the reactive policy."""
        offloader, storages = self.offloader, self.storages
        swapper, remat = offloader.swapper, offloader.remat
        if not self.router.under_pressure or self._read_stream() != self._stream:
            self._stream = self._read_stream()
            self.router.enter_pressure()
        if offloader.dead:
            offloader.collect()
        offloader.only_reading = True  # A write passes `before_write` later.
        try:
            for move, storage, replays in actions:
                record = self._records.get(storage)
                if record is None or storages.records.get(record.key) is not record:
                    continue
                if move is Move.RESTORE:
                    offloader.bring_back(record)
                elif move is Move.UPLOAD:
                    if record.state is State.SWAPPED and record not in swapper.uploads:
                        self.pool.retrying(partial(offloader.start_upload, record))
                elif record.borrows or not storages.can_move(record):
                    continue
                elif move is Move.DOWNLOAD:
                    if record not in swapper.downloads:
                        offloader.start_download(record)
                else:
                    recipe = offloader.log.recipe(record, replays) if replays else None
                    if recipe is not None and remat.segment_bytes(record, recipe) < float("inf"):
                        offloader.drop(record, recipe, "as planned")
                    else:
                        offloader.swap_out(record, "as planned")
        except (InternalOOM, torch.OutOfMemoryError):
            self._give_up("there was no room for what it brings back")
        finally:
            offloader.only_reading = False

    def _advance_clock(self, step: TracedStep, position: int) -> None:
        seconds = sum([op.seconds for op in step.trace.ops[self._clocked : position]])
        self.offloader.clock.run_kernel(self._scale * seconds)
        self._clocked = position

    def _choose_plan(self, step: TracedStep, call: OpCall) -> bool:
        """Take up the plan for this step's size and for the room that there is now."""
        assert self._known is not None
        pool, ops, program = self.pool, step.trace.ops, None
        scale = max(footprint(call).nbytes, 1) / max(ops[step.gauge].made, 1)
        self._scale = scale
        pool.measure()
        if scale * step.least_capacity <= pool.capacity:
            grown = ops[step.gauge].growth - ops[step.gauge].made
            room = (pool.room + pool.headroom) / scale + grown - step.untracked
            program = self._known.program(room, pool.limit / scale, self.costs)
        if program is None:
            self._step, self.router.is_following = None, False
            return False
        self._entries, self._clocked = program.entries, step.gauge
        if program is not self._last_program:
            self._last_program, plan = program, program.plan
            sizes = [format_size(scale * n) for n in (plan.host_bytes, plan.recomputed_bytes)]
            _LOG.info("following a plan for %d ops: swap %s, recompute %s", len(ops), *sizes)
        self._refusals, pool.headroom = self._retries(), 0
        self.router.prepare(int(scale * program.plan.host_bytes), bool(program.plan.actions))
        return True

    def _give_up(self, reason: str) -> None:
        """Leave the rest of the step to the reactive policy."""
        if self._step is not None:
            _LOG.info("left the plan at op %d, because %s", self._position, reason)
            self._known, self._step, self.router.is_following = None, None, False
            self.cache.note_mistake()
            self.router.skip_lessons()
