"""Runs a GPU's steps: traces one under the reactive policy, plans it, and follows that plan.

between steps --first layer--> tracing ---end of backward---> between steps
                          \\--> following --another op--> reacting --/
"""

import logging
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from ...sizes import format_size
from ..calls.footprint import footprint
from ..calls.op_info import OpCall, OpInfo
from ..offload.streaming import StateStreamer
from ..pytorch import torch_private
from .base import NOT_RUN
from .direct import DirectCalls
from .following import Follower, Slowly
from .gpu import GpuPolicy
from .pace import PaceMeter
from .step_cache import KnownStep, PlanTable, StepCache
from .tracing import Tracer

_LOG = logging.getLogger("fullres")


class StepRunner:
    """Owns the position in the running step, and its tracer or its follower."""

    def __init__(
        self, policy: GpuPolicy, pace: PaceMeter, sees_all: Callable[[], bool],
        streamer: StateStreamer,
    ) -> None:  # fmt: skip
        self.streamer = streamer
        self.policy, self.evictor, self._sees_all = policy, policy.evictor, sees_all
        self.storages, self.pool, self.costs = policy.storages, policy.pool, policy.costs
        self.pace, self.followed_steps, self.cache = pace, 0, StepCache()
        self._direct = DirectCalls(policy, self._note_overflow)
        self._thread: int | None = None  # that of the running step
        self._position = self._idle_ops = self._retries_before = 0
        self._pass, self._scale = -1, 1.0
        self._tracer: Tracer | None = None
        self._known: KnownStep | None = None  # what this step is taken for, until an op differs
        self._follower: Follower | None = None
        self._routine: dict[int, tuple[OpInfo, bool]] = {}  # as in the follower's table
        self._last_table: PlanTable | None = None

    def run(self, info: OpInfo, args: Any, kwargs: Any, slowly: Slowly, is_ours: bool) -> Any:
        """Run one op. It `is_ours` unless another engine holds an operand."""
        expected = self._routine.get(self._position)
        if expected and expected[0] is info and is_ours and get_ident() == self._thread:
            self._position += 1
            returned = self._direct.call(info, args, kwargs, expected[1])
            return slowly(OpCall(info, args, kwargs)) if returned is NOT_RUN else returned
        number = torch_private.backward_pass()
        if self._thread not in (None, get_ident()) and number < 0:
            return slowly(OpCall(info, args, kwargs))
        is_routine, self._pass = is_ours and number == self._pass and not self._sees_all(), number
        if self._thread is None and not (info.is_layer and self._begin(info, args)):
            self._idle_ops += 1
            is_routine = is_routine and not info.is_layer and not self.policy.is_tiling
            is_routine = is_routine and not self._reads_activation(args)  # as no optimiser does
            returned = self._direct.call(info, args, kwargs) if is_routine else NOT_RUN
            return slowly(OpCall(info, args, kwargs)) if returned is NOT_RUN else returned
        if self._known is not None and not self._advance(self._known, info, args, kwargs):
            return slowly(OpCall(info, args, kwargs))
        if (follower := self._follower) is not None:
            returned = follower.run(self._position - 1, info, args, kwargs, slowly, is_routine)
            self._routine = (
                follower.table.routine if self._follower and not self._sees_all() else {}
            )
            return returned
        returned = slowly(call := OpCall(info, args, kwargs))
        if self._tracer is not None:
            self._tracer.add(call, returned)
            if self._tracer.is_endless():
                self._stop_tracing()
        return returned

    def end_backward(self, number: int) -> None:
        """End the step, if this pass was its own and not one within it."""
        if not self.policy.ends_step(number):
            return
        if self._tracer is not None:
            self._known = self.cache.remember(self._tracer.finish())
        if self._known is not None and self._follower is not None:
            self.followed_steps += 1
            has_retried = self._retries() > self._retries_before and self.policy.is_settled
            self._known.fragmented_steps += has_retried
        unlimited = None
        if self._known is not None and self.policy.under_pressure:
            trace = self._known.traced.trace
            unlimited = max(self._scale * trace.kernel_seconds, len(trace.ops) * self.costs.launch)
        self.pace.end_step(unlimited)
        if self._thread is not None:
            self.cache.end_step(self._known, was_followed=self._follower is not None)
        self._thread, self._known, self._follower, self._routine = None, None, None, {}
        self._stop_tracing()
        self.policy.end_step()

    def _advance(self, known: KnownStep, info: OpInfo, args: Any, kwargs: Any) -> bool:
        """Move past this op in the known step, and return whether it is there.

        Ops on small tensors may come and go, as they do for a first step's setup or for logging.
        """
        traced, position = known.traced, self._position
        while position in traced.minor and traced.infos[position] is not info:
            position += 1
        if position < len(traced.infos) and traced.infos[position] is info:
            skipped, self._position = range(self._position, position), position + 1
            if skipped and self._follower is not None:
                self._follower.skip(skipped)
            if position == traced.gauge:
                self._choose_plan(known, OpCall(info, args, kwargs))
            return True
        call = OpCall(info, args, kwargs).locate(self.storages)
        if call.records or footprint(call).nbytes >= self.storages.smallest:
            self._give_up(f"`{info.name}` came in place of another op")
        return False

    def _reads_activation(self, args: Any) -> bool:
        activations = self.storages.activations
        return bool(activations) and any(
            torch_private.storage_key(a) in activations for a in args if isinstance(a, torch.Tensor)
        )

    def _begin(self, info: OpInfo, args: Any) -> bool:
        """Begin a step at its first layer, and return whether this is one."""
        if not torch.is_grad_enabled() or args[1].device != self.storages.device:
            return False
        self._thread, self._position, self._scale = get_ident(), 0, 1.0
        self.pace.begin_step()
        self.policy.begin_step()
        known, self._idle_ops = self.cache.predict(self._idle_ops), 0
        if known is not None and known.traced.infos[0] is info:
            self._known, self.policy.is_following = known, True
        else:
            self._tracer = Tracer(self.storages, self.costs, self.evictor.log)
            self.evictor.on_death = self._tracer.forget
        return True

    def _retries(self) -> int:
        heap = self.policy.backend.heap
        return heap.retries() if heap else 0

    def _stop_tracing(self) -> None:
        self._tracer = self.evictor.on_death = None

    def _choose_plan(self, known: KnownStep, call: OpCall) -> None:
        """Take up the plan for this step's size and for the room that there is now."""
        pool, step = self.pool, known.traced
        gauge = step.trace.ops[step.gauge]
        self._scale = scale = max(footprint(call).nbytes, 1) / max(gauge.made, 1)
        pool.measure()
        grown = gauge.growth - gauge.made
        claimed = self.streamer.begin_step(int(scale * (step.ample_room - grown)))
        room = (pool.room + pool.headroom - claimed) / scale + grown - step.untracked
        table = known.table(room, pool.limit / scale, self.costs)
        if table is None or not self.policy.accepts(table.plan, scale, step.made):
            self.policy.is_following = False
            return
        if table is not self._last_table:
            self._last_table, plan = table, table.plan
            sizes = [format_size(scale * n) for n in (plan.host_bytes, plan.recomputed_bytes)]
            _LOG.info("following a plan for %d ops: swap %s, recompute %s", len(step.infos), *sizes)
        self._follower = Follower(self._direct, step, table, scale, self._give_up)
        self._retries_before = self._retries()

    def _note_overflow(self) -> None:
        if self._follower is not None:
            self._give_up("it has more in memory than was planned")

    def _give_up(self, reason: str) -> None:
        """Leave the rest of the step to the reactive policy."""
        if self._known is None:
            return
        if self.policy.is_following:
            _LOG.info("left the plan at op %d, because %s", self._position, reason)
            self.evictor.clock.reset()
            self.policy.stop_following()
        self._known, self._follower, self._routine = None, None, {}
        self.cache.note_mistake()
