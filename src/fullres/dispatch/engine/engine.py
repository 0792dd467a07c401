"""Decides, op by op, between PyTorch's own kernel on untiled tensors and the op's rule."""

import logging
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...devices.base import Backend
from ...devices.registry import is_host
from ...memory.oom import BudgetError, InternalOOM, is_pinning_refused
from ...memory.pool import MemoryPool
from ...ops.registry import Unsupported
from ...planner.cost_model import CostModel
from ...runtime.executor import Executor
from ...sizes import MIB, format_size
from ..calls import foreach
from ..calls.footprint import footprint
from ..calls.meta import Prediction, predict
from ..calls.op_info import OpCall
from ..execute import foreach_tiles, lazy
from ..execute.eager import run_untiled
from ..execute.random_ops import RandomOps
from ..offload.streaming import StateStreamer
from ..policy.base import NOT_RUN, Policy
from ..policy.cpu import CpuPolicy
from ..policy.gpu import GpuPolicy
from ..policy.pace import PaceMeter
from ..policy.step_runner import StepRunner
from ..pytorch import torch_private
from ..storage.materialize import Materializer
from ..storage.record import State
from ..storage.table import TRACKED, StorageTable
from . import preexisting
from .batch_search import BatchSearch
from .live_tensors import LiveStorage, earlier_results
from .observer import Observer
from .oom_message import describe
from .update_queue import UpdateQueue
from .usage import Usage, UsageMeter

SMALLEST_LIMIT = 32 * MIB  # The interpreter's own ups and downs would use up a smaller budget.
_LOG = logging.getLogger("fullres")
_SECONDS_PER_LOOK = 2.0  # at the memory that other programs hold
_LONGEST_DEFERRAL = 4096  # ops
_OF_NO_MEMORY = {"is_pinned": False, "record_stream": None}  # their answers for a virtual tensor


class Engine:
    """Owns one device's storages, blocks and policy for the length of a budget.

    It goes on from an `earlier` engine, if that has left virtual storages behind.
    """

    def __init__(
        self, backend: Backend, limit: int, tile: int | None, alive: Iterable[LiveStorage],
        between_tasks: Callable[[int, int], None], on_backward_end: Callable[[int], None],
        observe: Callable[["Engine"], Observer], earlier: "Engine | None" = None,
    ) -> None:  # fmt: skip
        self.backend, self.device, self.forced = backend, backend.device, tile is not None
        self.limit = limit  # The pool's is lower while other programs hold the memory.
        self.on_backward_end, self._tile = on_backward_end, tile
        if earlier is None:
            self.storages = storages = StorageTable(self.device)
            storages.pool = MemoryPool(
                limit, self.device, backend.probe, backend.backing_store, storages
            )
        else:
            backend.continue_from(earlier.backend)
            self.storages = earlier.storages
            self.storages.pool.restart(limit, backend.probe)
            if self.forced and self.storages.offloading:
                self.storages.offloading.close()
        self.pool: MemoryPool = self.storages.pool
        self.pool.on_oom = self._follow_other_programs
        self.updates: UpdateQueue | None = None
        self._between_tasks = between_tasks
        self.executor: Executor = Executor(CostModel(self.pool, backend, tile), self._after_task)
        self.executor.unfinished += earlier.executor.unfinished if earlier else []
        self.materializer = Materializer(self.storages, self.executor, backend.folder)
        self.random_ops = RandomOps(self.pool, 0)
        self._set_sizes()
        self.storages.smallest = min(TRACKED, self.storages.tile)
        self.policy: Policy = (
            GpuPolicy(backend, self.materializer, self.large, self._defer)
            if backend.is_asynchronous and not self.forced
            else CpuPolicy(backend, self.materializer, self.large, self.forced)
        )
        if backend.is_asynchronous:  # A copy must come after the kernels of every stream.
            self.pool.before_eviction = self.policy.enter_pressure
        self._meter, self._batch_search = UsageMeter(self.executor), BatchSearch(self.storages)
        self.observer = observe(self)
        self.pace, self._lost_seconds = PaceMeter(backend.timestamp), 0.0
        self.steps: StepRunner | None = None
        self.streamer: StateStreamer | None = None
        if isinstance(self.policy, GpuPolicy):
            self.streamer = StateStreamer(self.policy.evictor)
            self.updates = UpdateQueue(self.streamer, self._run)
            self.steps = StepRunner(
                self.policy, self.pace, lambda: self.observer.in_backward is None, self.streamer
            )
        self._backward_passes: set[int] = set()
        self._deferred = self.final_peak = self._helped = 0
        self._next_look = 0.0
        preexisting.register(self.storages, alive, limit)
        self.pool.measure()

    def run(self, call: OpCall) -> Any:
        info = call.info
        try:
            return self._run(call)
        except InternalOOM as oom:
            raise self.budget_error(oom, info.name, call) from None
        except BudgetError:
            raise
        except RuntimeError as error:
            # Where little memory can be pinned, as under WSL2, the slabs may have taken it all.
            if (
                is_host(call.device)
                and is_pinning_refused(error)
                and self.pool.backing_store.unpin()
            ):
                torch_private.empty_pinned_cache()
                return self.run(call)
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            refused = InternalOOM(predict(call).need)
            raise self.budget_error(refused, info.name, call) from error

    def stream_for(self, call: OpCall, is_ours: bool) -> bool:
        """Get ready for a call while state is streamed, and return whether `run` must have it.

        It `is_ours` unless another engine holds an operand.
        """
        assert self.streamer is not None
        assert self.updates is not None
        if is_ours and call.info.is_foreach and self.updates.accepts(call):
            return True
        if self.updates.calls and (not is_ours or self.updates.must_precede(call)):
            self.catch_up()
        if not self.updates.calls:
            self.streamer.before_call(call)
        return False

    def catch_up(self) -> None:
        """Run the optimiser's calls that are queued."""
        if self.updates is not None and self.updates.calls:
            try:
                self.policy.enter_pressure()
                self.updates.run()
            except InternalOOM as oom:
                raise self.budget_error(oom, "the optimiser's step") from None

    def budget_error(self, oom: InternalOOM, op: str, call: OpCall | None = None) -> BudgetError:
        """Return the error to raise because `op`, or deferred work that it needs, did not fit."""
        message = describe(self.storages, oom, self.observer.locate(op), call)
        return self._error(message)

    def evaluate(self, tensors: Iterable[Tensor]) -> None:
        """Compute these tensors in one go, so that they share the passes over their inputs."""
        records = filter(None, map(self.storages.find, tensors))
        self.materializer.evaluate(list(dict.fromkeys(records)))

    def usage(self) -> Usage:
        """Return how many bytes each strategy has served so far, and what set the pace."""
        return self._meter.read(self.policy.replayed_bytes)

    def step_peak(self) -> int:
        """Return the most memory in use since the last call."""
        highest, self.storages.highest = self.storages.highest, self.storages.nbytes
        return highest + self.pool.untracked

    def was_short(self) -> bool:
        """Return whether anything has been evicted or tiled since the last call, or still is."""
        before = self._helped
        self._helped = self.pool.spilled + self._meter.tiled_bytes + self.policy.replayed_bytes
        is_short = self.policy.under_pressure or self.storages.virtual_bytes
        is_short = is_short or (self.streamer is not None and self.streamer.is_awake)
        return bool(is_short) or before != self._helped

    def lift_limit(self) -> None:
        """Let a GPU's tensors come back as far as it has room, now that the budget is ending."""
        probe = self.backend.probe
        if not self.materializer.can_map:  # Otherwise what does not fit goes to a file.
            self.final_peak, self.pool.on_oom = probe.peak(), lambda: None
            probe.stop()
            self.pool.widen(probe.used() + probe.spare())

    def collect(self) -> None:
        """Free what was kept for storages that have died."""
        if self.storages.offloading:
            self.storages.offloading.collect()
        self.pool.collect()

    def end(self) -> None:
        """End the budget. The storages keep their values, for `close` or for the next engine."""
        try:
            self.catch_up()
            self.observer.close()  # its warnings may have been made errors
        finally:
            if self.streamer is not None and self.streamer.is_awake:
                self.streamer.sleep()
            self.pace.close()
            self.policy.close()
            self.backend.probe.stop()

    def close(self) -> None:
        """Let go of all memory, and so of the values of any storage that is still virtual."""
        for record in self.storages.activations.values():
            if (storage := record.storage()) is not None and record.state is State.RESIDENT:
                earlier_results.add(storage)
        if self.storages.offloading:
            self.storages.offloading.close()
        self.storages.records.clear()
        self.pool.close()

    def _after_task(self, done: int, total: int) -> None:
        """Let the program interrupt a pipeline, unless that would cut a queued call in two."""
        if self.updates is None or not self.updates.is_running:
            self._between_tasks(done, total)

    def _set_sizes(self) -> None:
        piece = self._tile or self.backend.tile_size(self.pool.limit)
        self.storages.tile = self.random_ops.tile = piece
        self.executor.costs.resize(piece)
        self.large = piece + 1 if self.forced else piece // 4  # from here on, results stay lazy
        # Up to this size, a gradient is resident when `backward` returns.
        self.threshold = self.pool.limit // 8

    def _follow_other_programs(self) -> None:
        """Work in what other programs have left of the budget."""
        probe, before = self.backend.probe, self.pool.limit
        limit = min(self.limit, max(probe.attainable(), SMALLEST_LIMIT))
        if limit != before and (limit == self.limit or 32 * abs(limit - before) > before):
            _LOG.info("other programs leave %s of the budget", format_size(limit))
            probe.cap(limit)
            self.pool.resize(limit)
            self._set_sizes()
            self.policy.resize(self.large)

    def _error(self, message: str) -> BudgetError:
        return BudgetError(
            f"fullres ran out of memory on {self.device}: {message} "
            f"(In PyTorch's words: {self.backend.oom_words})"
        )

    def _run(self, call: OpCall) -> Any:
        info = call.locate(self.storages).info
        number = torch_private.backward_pass()
        if number >= 0 and number not in self._backward_passes:
            self._watch_backward(number)
        turns = (number >= 0) is not self.observer.in_backward
        if turns or call.records or info.name == "convolution":
            self.observer.before_op(call)
        if self.policy.under_pressure or (call.virtual and self.backend.is_asynchronous):
            self.policy.enter_pressure()
        if call.records and self.storages.virtual_bytes and (excess := self._batch_search.excess()):
            raise self._error(excess)
        if call.virtual and info.name in _OF_NO_MEMORY:
            return _OF_NO_MEMORY[info.name]
        if self.updates is not None and (call.virtual or info.is_foreach) and self._queues(call):
            return self.updates.add(call)
        if (returned := self.policy.try_eagerly(call, number)) is not NOT_RUN:
            return returned
        if info.is_foreach and (returned := self._by_element(call)) is not NOT_RUN:
            return returned
        prediction = predict(call)
        has_rule = (info.rule is not None or info.is_rng) and prediction.results is not None
        if has_rule and self._worth_deferring(call, prediction) and (built := self._build(call)):
            return self._commit(call, built)
        try:
            return self._whole(call, prediction)
        except (InternalOOM, torch.OutOfMemoryError):
            if not has_rule or not info.is_retryable or not (built := self._build(call)):
                raise
        return self._commit(call, built)

    def _queues(self, call: OpCall) -> bool:
        """Start to stream if much state is missing, and return whether to queue the call."""
        streamer, updates = self.streamer, self.updates
        assert streamer is not None
        assert updates is not None
        if not updates.accepts(call):
            if not streamer.is_awake:
                streamer.note_misses(call)
            return False
        if not streamer.is_awake:
            away = sum([record.nbytes for record in call.virtual])
            if away + max(0, footprint(call).nbytes - self.pool.room) <= streamer.window:
                return False
            streamer.wake()
        self.policy.enter_pressure()
        return True

    def _worth_deferring(self, call: OpCall, prediction: Prediction) -> bool:
        if call.device != self.device:
            return call.info.name in ("copy", "_to_copy")
        return self.policy.prefers_tiles(call, prediction)

    def _build(self, call: OpCall) -> lazy.Built | None:
        info, layouts = call.info, predict(call, exact=True).results
        if layouts is None:
            return None
        if info.in_place and torch_private.backward_pass() >= 0:
            self._let_wait(call.args[0])
        rule = info.rule or self.random_ops.rule(info, call.tensors)
        origin = self.observer.locate(info.name)
        try:
            return lazy.build(self.storages, info, rule, call.args, call.kwargs, layouts, origin)
        except Unsupported:
            return None

    def _defer(self, call: OpCall) -> Any:
        """Run a call through its rule, or raise `Unsupported`."""
        if call.locate(self.storages).info.rule is None or not (built := self._build(call)):
            raise Unsupported
        return self._commit(call, built)

    def _let_wait(self, target: Tensor) -> None:
        """Make a gradient that is being accumulated into lazy, so that the sum can wait too."""
        record = self.storages.track(target)
        entire = 0 < target.nbytes == record.nbytes <= self.threshold
        if not record.is_virtual and entire and self.storages.can_move(record):
            self.storages.make_lazy(record, spill=False)
            self.materializer.waiting[record.key] = record

    def _commit(self, call: OpCall, built: lazy.Built) -> Any:
        info, storages = call.info, self.storages
        self.observer.deferred(built)
        _LOG.debug("tiled `%s` at %s, since it is too large", info.name, built.origin.place)
        storages.touch(call.records)
        if call.device != self.device and not info.in_place:
            return lazy.export(self.materializer, built, call.device, call.kwargs.get("pin_memory"))
        waits = torch_private.backward_pass() >= 0
        activation = call.makes_activation()
        results = lazy.commit(storages, self.materializer, built, activation, self.large, waits)
        for record in filter(None, map(storages.find, call.tensors)):
            if record.borrows and storages.may_change_unseen(record):
                storages.copy_on_write(record, unseen=True)
        self._meter.tiled_bytes += sum([node.nbytes for node, _ in built.results if node])
        self.observer.memory_changed()
        self._deferred += 1
        if self._deferred >= _LONGEST_DEFERRAL:  # else a loop that reads nothing would never run
            self._deferred = 0
            self.materializer.compute(
                [], [record.node for record in storages.virtual_records() if record.node]
            )
        if info.in_place:
            return call.args[0]
        return results[0] if built.single else tuple(results)

    def _whole(self, call: OpCall, prediction: Prediction) -> Any:
        returned = run_untiled(self.materializer, call, prediction)
        size = max([prediction.nbytes, *[r.nbytes for r in call.virtual if not r.is_virtual]])
        if size >= self.large and (call.info.rule is None or call.info.last_resort):
            self.observer.ran_untiled(call.info.name, size)
        return returned

    def _by_element(self, call: OpCall) -> Any:
        """Run a call over lists one element at a time, and a large one in tiles.

        Returns `NOT_RUN` if the call has to run as it is.
        """
        length, info = foreach.length_of(call), call.info
        if length > 1:
            parts = [self._run(foreach.select(call, [place])) for place in range(length)]
            return [part[0] for part in parts] if info.returns_tensors else None
        nbytes = footprint(call).nbytes + sum([record.nbytes for record in set(call.records)])
        is_large = self.backend.is_asynchronous or self.forced or 2 * nbytes > self.pool.capacity
        if not length or not is_large or call.device != self.device:
            return NOT_RUN
        try:
            if not foreach.is_elementwise(info) or info.name == "_foreach_copy":
                return foreach_tiles.as_plain_ops(call, self._run) or None
            built = foreach_tiles.build(self.storages, call, self.observer.locate(info.name))
        except Unsupported:
            return NOT_RUN
        result = self._commit(call, built)
        torch.autograd.graph.increment_version([target for target, _ in built.writes])
        return [result] if info.returns_tensors else None

    def _watch_backward(self, number: int) -> None:
        if not self._backward_passes:
            storages = self.storages
            self._meter.kept_bytes += storages.nbytes - storages.state_bytes + self.pool.resident
        self._backward_passes.add(number)
        torch_private.after_backward(lambda: self.on_backward_end(number))

    def finish_backward(self, number: int) -> None:
        """Materialize the gradients before `backward` returns, for code that reads them unseen."""
        self._backward_passes = {n for n in self._backward_passes if n < number}
        virtual = [s for s in self.storages.virtual_records() if s.graph_task_id == number]
        swapped = [s for s in virtual if s.state is State.SWAPPED]
        if swapped and self.streamer and sum([s.nbytes for s in swapped]) > self.pool.room:
            self.streamer.wake()  # They would only push each other out.
            virtual = [s for s in virtual if s.state is not State.SWAPPED]
        due = [
            *self.materializer.waiting.values(),
            *[s for s in virtual if s.nbytes <= self.threshold],
        ]
        self.materializer.waiting.update((record.key, record) for record in due)
        self.materializer.materialize(due)
        self.materializer.waiting.clear()
        self.pool.refresh()
        self._deferred = 0
        if self.steps is None and not self._backward_passes:
            timers, before = self.executor.timers, self._lost_seconds
            self._lost_seconds = timers.planning + timers.recomputing + self.pool.waited
            is_short = self.policy.under_pressure and not self.forced
            self.pace.end_step(self._lost_seconds - before if is_short else None)
        (self.steps or self.policy).end_backward(number)
        if self.streamer is not None and not self._backward_passes:
            self.streamer.end_backward()
        self.observer.backward_ended()
        if (now := perf_counter()) >= self._next_look:  # Windows pages, and refuses nothing.
            self._next_look = now + _SECONDS_PER_LOOK
            self._follow_other_programs()
