"""The policy for a GPU: ops run untiled among swapped and dropped tensors, and tiles come last.

Every op of a step passes through `try_eagerly`, and the device waits if that takes long.
"""

from functools import partial
from typing import Any

import torch

from ...devices.base import Backend
from ...devices.registry import backend_for
from ...devices.tuning import TUNING
from ...memory.oom import InternalOOM, is_oom
from ...planner.autotune import Autotuner, Tiling
from ...planner.step_history import StepHistory
from ...planner.step_schedule import StepPlan
from ..calls.footprint import Footprint, footprint, workspace_of
from ..calls.meta import Prediction
from ..calls.op_info import OpCall
from ..execute.eager import reserve_for, run_eagerly
from ..offload.defragment import Compactor
from ..offload.evictor import Evictor
from ..offload.prefetch import Prefetcher
from ..offload.recompute import Deferring
from ..storage.materialize import Materializer
from ..storage.record import StorageRecord
from ..storage.table import StorageTable
from .base import NOT_RUN, Policy

_OPS_PER_READING = 128  # of the allocator, which alone knows about small tensors and workspaces
_LONGEST_PINNING = 5.0  # seconds, after one step
_WORTH_A_TRIAL = 0.2  # the share of a plan's time in stalls, from which tiles are tried
_LEAST_TILES = 4  # in a tensor, for tiles to be priced at all
_TILING_SLOWDOWN = 4  # of an op whose pipeline also computes the lazy ops before it


class GpuPolicy(Policy):
    """Owns the reactive choices. In a step that follows a plan, it acts only where that fails."""

    def __init__(
        self, backend: Backend, materializer: Materializer, large: int, deferring: Deferring
    ) -> None:
        super().__init__(backend, materializer, large)
        self.evictor = evictor = Evictor(materializer, deferring)
        self.prefetcher = Prefetcher(evictor)
        self.compactor = Compactor(evictor, backend.heap) if backend.heap else None
        self.costs, self.clock, self.log = evictor.costs, evictor.clock, evictor.log
        self.history, self.autotuner = StepHistory(), Autotuner(backend.timestamp)
        self.pool.has_idle_tensor = self._has_idle_tensor
        self._capacity, self._ops = 0, 0
        self._step_pass: int | None = None  # the backward pass whose end is that of the step
        self._will_gather = False  # when the next step begins
        self._was_short = False  # of memory, in any step so far
        self.is_following = self.logs_next = False  # The plan says which ops to record for replay.
        self.is_tiling = False  # whether the last step needed tiles
        self._is_partial = False  # whether the history has missed part of this step
        self._plan_is_short, self._planned_bytes = False, 0
        self._spill_goal = self._unplanned_bytes = 0  # by the plan's end, and by how far it missed

    def try_eagerly(self, call: OpCall, backward_pass: int) -> Any:
        if backward_pass < 0:
            self._step_pass = None
        elif self._step_pass is None:
            self._step_pass = backward_pass
        if call.device != self.device:
            self.evictor.before_call(call)
            return NOT_RUN if call.virtual else run_eagerly(self.storages, call)
        if not self._ops % _OPS_PER_READING:
            self._read_capacity()
        self._ops += 1
        cost, in_backward = footprint(call), backward_pass >= 0
        try:
            if not call.records and cost.nbytes < self.storages.smallest:
                if call.info.written or call.info.is_collective:
                    self.evictor.before_call(call)
                self._reserve(call, cost.nbytes)
                return self._launch(call)
            if (returned := self._run(call, cost, in_backward)) is not NOT_RUN:
                return returned
        except InternalOOM:
            pass
        except RuntimeError as error:
            if not call.info.is_retryable or not is_oom(error):
                raise
        self.enter_pressure()
        self.evictor.before_call(call)
        call.locate(self.storages)
        return NOT_RUN

    def prefers_tiles(self, call: OpCall, prediction: Prediction) -> bool:
        return True

    def ends_step(self, backward_pass: int) -> bool:
        return backward_pass == self._step_pass

    @property
    def is_settled(self) -> bool:
        """Whether the allocator has its large segment, or will get none."""
        return self.compactor is None or self.compactor.heap.is_stranded(self.pool.probe.capacity())

    def begin_step(self) -> None:
        if self._will_gather and self.compactor:
            self._will_gather = False
            self.compactor.gather()  # now that the optimiser has its state, and little else lives

    def accepts(self, plan: StepPlan, scale: float, made: int) -> bool:
        """Get ready for a plan, unless tiles are quicker. Its forward pass has `made` bytes."""
        self._planned_bytes = int(scale * made)
        unplanned = 2 * self._unplanned_bytes / self.costs.copy_rate  # in the last step with a plan
        is_slow = scale * plan.stalled + unplanned > _WORTH_A_TRIAL * scale * plan.seconds
        if is_slow and self.autotuner.begin_step() is not Tiling.LEAST:
            self.history.prefers_tiles = True
            return False
        self.pool.headroom = -self.pool.overdraft  # A plan may exceed its room by a little.
        self._read_capacity()
        self.evictor.largest_untiled = self._capacity
        self._plan_is_short = bool(plan.actions)
        self._spill_goal = self.pool.spilled + int(scale * plan.host_bytes)
        self.pool.backing_store.prepare(int(scale * plan.host_bytes), _LONGEST_PINNING)
        return True

    def stop_following(self) -> None:
        """Take over in the middle of a step, which the history has not seen so far."""
        self.is_following, self._is_partial = False, True
        self.pool.headroom = max(0, self.pool.headroom)

    def end_step(self) -> None:
        self._ops, self._step_pass = 0, -1  # until the next op of a forward pass
        self.evictor.end_step()
        self.pool.headroom = max(0, self.pool.headroom)
        made, lap = self.history.made, self.clock.lap()
        if self.is_following or self._is_partial:
            is_short, is_ample = self.under_pressure, self.is_following and not self._plan_is_short
            self.history.forget_step()
            if self.is_following:  # What is streamed passes no plan, so it cannot be told apart.
                self.is_tiling = False
                beyond = max(0, self.pool.spilled - self._spill_goal)
                self._unplanned_bytes = 0 if self.storages.lasting_bytes else beyond
            self.autotuner.end_step(self._planned_bytes * self.is_following, None)
        else:
            missing = self.history.end_step(self._capacity) - self._capacity
            is_short, is_ample = missing > 0, 8 * missing < -self._capacity
            self.is_tiling = is_short and self.history.needs_tiles(self._capacity)
            self.autotuner.end_step(made * self.is_tiling, lap)
        self.is_following = self._is_partial = self.history.prefers_tiles = False
        if is_ample and self.under_pressure:
            self.leave_pressure()
            self.pool.headroom = 0
        elif is_short:
            self._was_short = True
            if self.compactor:
                self.compactor.end_step()
                self._will_gather = self.compactor.heap.would_help(self.pool.limit)

    @property
    def replayed_bytes(self) -> int:
        return self.evictor.remat.recomputed_bytes

    def resize(self, large: int) -> None:
        super().resize(large)
        self._read_capacity()

    def release_segments(self, limit: int) -> list[StorageRecord]:
        if self.compactor is None or not self.compactor.heap.is_stranded(limit):
            return []
        self.enter_pressure()
        return self.compactor.release_segments()

    def close(self) -> None:
        self.autotuner.close()

    def _has_idle_tensor(self, since: int) -> bool:
        storages = self.storages
        for records in (storages.activations, storages.state):
            for record in list(records.values()):
                if record.used > since:
                    break
                if storages.can_move(record):
                    return True
        return False

    def _read_capacity(self) -> None:
        self.pool.measure()
        self._capacity = self.pool.capacity
        if not self.is_following:
            self.evictor.largest_untiled = self.history.largest_untiled(self._capacity)

    def _run(self, call: OpCall, cost: Footprint, in_backward: bool) -> Any:
        storages, evictor, (nbytes, flops) = self.storages, self.evictor, cost
        if evictor.dead:
            evictor.collect()
        recording = not in_backward and torch.is_grad_enabled()
        traffic, largest = nbytes, 0 if call.info.is_foreach else nbytes
        for record in call.records:
            traffic += record.nbytes
            if record.nbytes > largest:
                largest = record.nbytes
        workspace = workspace_of(call, self.pool) if flops else 0
        beyond_slack = max(0, workspace - self.pool.overdraft)
        is_short = bool(call.virtual) or nbytes + beyond_slack > self.pool.room
        untiled = not (is_short or self.under_pressure) or self._suits(call, largest, traffic)
        if untiled and is_short and not in_backward and self._is_quicker_in_tiles(call, nbytes):
            untiled = False
            self.enter_pressure()
        storages.position += traffic // 2
        storages.touch(call.records)
        if untiled and is_short:
            self.enter_pressure()
            evictor.only_reading = True  # a write comes later, with the operands locked
            try:
                self._make_room(call, nbytes, beyond_slack)
            except torch.OutOfMemoryError:  # the op has not run, so it can still go another way
                raise InternalOOM(traffic) from None
            finally:
                evictor.only_reading = False
        seconds = self.costs.seconds(traffic, flops, call.tensors[0].dtype if flops else None)
        alive, logs = storages.nbytes + storages.virtual_bytes, False
        if self.is_following:
            logs = self.logs_next
        elif in_backward:
            rise = self.history.add_backward(alive + nbytes, largest, traffic)
            if evictor.swapper.handles and untiled:
                self.prefetcher.run(nbytes, 2 * largest if rise is None else rise)
        elif recording:
            logs = self._plan(alive, nbytes, seconds if untiled else _TILING_SLOWDOWN * seconds)
        if not untiled:
            return NOT_RUN
        if workspace and self.under_pressure:
            self.pool.leave_workspace(nbytes, workspace, call.records)
        replay = self.log.begin(call, nbytes, flops, seconds + self.costs.launch) if logs else None
        if call.info.written or call.info.is_collective:
            with storages.locked(call.records):
                evictor.before_call(call)
        elif recording:
            self.log.keep_bits(call)
        self._reserve(call, nbytes)
        returned = self._launch(call)
        self.clock.run_kernel(seconds)
        if replay is not None:
            self.log.finish(replay, returned)
        elif logs and call.info.name == "native_dropout":
            self.log.add_dropout(call, returned, seconds + self.costs.launch)
        return returned

    def _suits(self, call: OpCall, largest: int, total: int) -> bool:
        """Return whether the call's tensors leave room enough for swapping the others."""
        most = self.evictor.largest_untiled
        if largest > most and any(t.device != self.device and t.dim() for t in call.tensors):
            most = int(TUNING.beside_tiles_share * self._capacity)  # The host waits for each tile.
        share = 1 if self.is_following else TUNING.untiled_op_share
        if largest > most or total > self._capacity * share:
            return False
        # A pending gradient may wait for others, with which it shares its large inputs.
        may_wait = self._step_pass is not None and (call.info.is_pointwise or total < self.large)
        return not (may_wait and any(r.node and r.node.data is None for r in call.virtual))

    def _is_quicker_in_tiles(self, call: OpCall, nbytes: int) -> bool:
        """Price a call for which there is no room, and whose result no backward pass will read.

        Untiled, it swaps the missing bytes out and back. In tiles it costs the host's time, and its
        result may be used up tile by tile without ever being stored.
        """
        pending = [r.nbytes for r in call.virtual if r.node is not None]
        largest = max([nbytes, *pending])
        if largest < _LEAST_TILES * self.costs.tile or call.info.rule is None:
            return False
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
        if trains or not call.makes_activation():
            return False
        missing = nbytes + sum(record.nbytes for record in call.virtual) - self.pool.room
        untiled = 2 * (max(0, missing) / self.costs.copy_rate + sum(pending) / self.costs.bandwidth)
        return self.costs.tiling_seconds(largest) < untiled

    def _plan(self, alive: int, nbytes: int, seconds: float) -> bool:
        """Keep PCIe busy during an op of the forward pass, for as long as bytes are missing.

        Returns whether the step may run short of memory.
        """
        evictor, capacity = self.evictor, self._capacity
        if self._was_short and not self.history.made:
            self.history.tiles_more = self.autotuner.begin_step() is Tiling.MORE
        peak = self.history.add_forward(nbytes, alive)
        evictor.largest_untiled = self.history.largest_untiled(capacity)
        expected = alive + capacity // 4 if peak is None else peak
        gone = self.storages.virtual_bytes + evictor.swapper.d2h_bytes
        if (missing := expected - capacity - gone) > 0 and evictor.can_copy_early(seconds):
            if not self.under_pressure:
                self.enter_pressure()
            # What is too young would be wanted again before it has left and come back.
            evictor.copy_early(missing, seconds, youngest=capacity // 2 - (expected - alive))
        return peak is None or 8 * peak > 7 * capacity

    def _make_room(self, call: OpCall, nbytes: int, workspace: int) -> None:
        if call.virtual:
            self.evictor.remat.recompute_all(call.records)
        with self.storages.locked(call.records):
            if virtual := [record for record in call.records if record.is_virtual]:
                self.materializer.materialize(virtual)
            if nbytes + workspace > self.pool.room and workspace:
                self.pool.make_room(nbytes + workspace)  # if it can
            short = nbytes > self.pool.room and not self.pool.make_room(nbytes)
            if short and nbytes >= self.storages.smallest:
                raise InternalOOM(nbytes)

    def _reserve(self, call: OpCall, nbytes: int) -> None:
        """Provoke an OOM before the op changes anything, since it cannot run twice after."""
        info = call.info
        if info.written and (nbytes >= self.storages.smallest or not info.is_retryable):
            reserve_for(self.pool, call, nbytes)

    def _launch(self, call: OpCall) -> Any:
        if not call.info.is_retryable:
            return run_eagerly(self.storages, call)
        run = _drawing_once if call.info.is_random else run_eagerly
        return self.pool.retrying(partial(run, self.storages, call), call.records)


def _drawing_once(storages: StorageTable, call: OpCall) -> Any:
    """Run a random op, and put its generator back if it is refused after it has drawn."""
    given = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, torch.Generator)]
    generator = given[0] if given else backend_for(call.device).default_generator(call.device)
    state = generator.get_state()
    try:
        return run_eagerly(storages, call)
    except torch.OutOfMemoryError:
        generator.set_state(state)
        raise
