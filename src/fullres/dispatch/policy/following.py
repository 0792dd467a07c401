"""Carries out a step's plan, op by op.

A plan only says when to call the same swaps and drops that the reactive policy uses, and every op
checks that its operands are resident. So a wrong plan costs time, and changes no value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...memory.oom import InternalOOM
from ...planner.step_schedule import Action, Move
from ...planner.step_trace import TracedStorage
from ..calls.op_info import OpCall, OpInfo
from ..storage.record import State, StorageRecord
from .base import NOT_RUN
from .direct import DirectCalls
from .step_cache import PlanTable
from .tracing import TracedStep

Slowly = Callable[[OpCall], Any]  # runs a call the general way


class Follower:
    """Owns the records that one step's plan acts on. Its sizes are `scale` times the trace's."""

    def __init__(
        self, direct: DirectCalls, step: TracedStep, table: PlanTable, scale: float,
        give_up: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.direct, self.step, self.table, self.scale = direct, step, table, scale
        self.policy, self.evictor, self._give_up = direct.policy, direct.evictor, give_up
        self.storages, self.pool = direct.storages, direct.pool
        self._records: dict[TracedStorage, StorageRecord] = {}

    def run(
        self, position: int, info: OpInfo, args: Any, kwargs: Any, slowly: Slowly, is_routine: bool
    ) -> Any:
        """Run an op with all that the plan has for it. Unless it `is_routine`, that is `slowly`."""
        entry, log, op = (
            self.table.entries[position],
            self.evictor.log,
            self.step.trace.ops[position],
        )
        if entry.actions:
            self._act(entry.actions)
        returned, replay, self.direct.credit = NOT_RUN, None, 0
        log.position, self.policy.logs_next = position, entry.is_replayed
        try:
            nbytes = int(self.scale * op.made)
            if is_routine and not entry.is_watched and self._has_room(nbytes, entry.workspace):
                if entry.is_replayed:
                    call = OpCall(info, args, kwargs)
                    replay = log.begin(call, nbytes, op.is_product, op.seconds)
                returned = self.direct.call(info, args, kwargs, position in self.step.activations)
            if returned is NOT_RUN:
                returned = slowly(OpCall(info, args, kwargs))
            elif replay is not None:
                log.finish(replay, returned)
        finally:
            log.position, self.policy.logs_next = None, False
        for storage in entry.results:
            results = returned if type(returned) is tuple else (returned,)
            tensor = results[storage.result] if storage.result < len(results) else None
            if isinstance(tensor, Tensor) and (record := self.storages.find(tensor)):
                self._records[storage] = record
        return returned

    def skip(self, positions: range) -> None:
        """Do what the plan has for ops that this step leaves out."""
        if actions := [action for p in positions for action in self.table.entries[p].actions]:
            self._act(actions)

    def _has_room(self, results: int, workspace: int) -> bool:
        if workspace:
            try:
                self.pool.reserve(results, int(self.scale * workspace))
            except torch.OutOfMemoryError:
                return False
        return True

    def _act(self, actions: list[Action]) -> None:
        """Carry out what still makes sense. Whatever fails is left to the reactive policy."""
        evictor, storages = self.evictor, self.storages
        swapper, remat = evictor.swapper, evictor.remat
        self.direct.follow_stream()
        if evictor.dead:
            evictor.collect()
        evictor.only_reading = True  # A write passes `before_write` later.
        try:
            for move, storage, replays in actions:
                record = self._records.get(storage)
                if record is None or storages.records.get(record.key) is not record:
                    continue
                if move is Move.RESTORE:
                    evictor.bring_back(record)
                elif move is Move.H2D:
                    if record.state is State.SWAPPED and record not in swapper.h2d_copies:
                        self.pool.retrying(partial(evictor.start_h2d, record))
                elif record.borrows or not storages.can_move(record):
                    continue
                elif move is Move.D2H:
                    if record not in swapper.d2h_copies:
                        evictor.start_d2h(record)
                else:
                    recipe = evictor.log.recipe(record, replays) if replays else None
                    if recipe is not None and remat.segment_bytes(record, recipe) < float("inf"):
                        evictor.drop(record, recipe, "as planned")
                    else:
                        evictor.swap_out(record, "as planned")
        except (InternalOOM, torch.OutOfMemoryError):
            self._give_up("there was no room for what it brings back")
        finally:
            evictor.only_reading = False
