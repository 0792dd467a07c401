"""Writes down a step while the reactive policy runs it, so that later ones can follow a plan."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...planner.cost_model import CostModel
from ...planner.step_trace import StepOp, StepTrace, TracedStorage
from ..calls.footprint import footprint, workspace_of
from ..calls.op_info import OpCall, OpInfo, tensors_in
from ..offload.op_log import ReplayLog, compares_bits
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from ..storage.table import StorageTable

_OPS_PER_REVIEW, _LONGEST_PASS = 1 << 10, 1 << 16
_BEFORE_THE_GAUGE = 0.02  # of the peak


@dataclass(eq=False)
class TracedStep:
    """A trace, with what it takes to recognise such a step and to tell its size."""

    trace: StepTrace = field(default_factory=StepTrace)
    infos: list[OpInfo] = field(default_factory=list)
    untracked: int = 0  # the most by which small tensors and workspaces grew
    # The position of the first large layer. Its result tells how the sizes of a step compare.
    gauge: int = 0
    made: int = 0  # the bytes of the forward pass's results
    ample_room: int = 0  # in which nothing need move
    workspaces: dict[int, int] = field(default_factory=dict)  # the large ones, by position
    watched: set[int] = field(default_factory=set)  # positions that must take the general way
    minor: set[int] = field(default_factory=set)  # positions of ops without a large storage
    activations: set[int] = field(default_factory=set)  # positions whose results are such


class Tracer:
    """Owns the trace of the running step."""

    def __init__(self, storages: StorageTable, costs: CostModel, log: ReplayLog) -> None:
        self.storages, self.costs, self.log, self.step = storages, costs, log, TracedStep()
        self._pass, self._forward_ops = -1, 0
        self._traced: dict[StorageRecord, TracedStorage] = {}
        self._alive, self._untracked = (
            storages.nbytes + storages.virtual_bytes,
            storages.pool.untracked,
        )

    def add(self, call: OpCall, returned: Any) -> None:
        """Note an op that has just run, whole or not."""
        storages, step, info = self.storages, self.step, call.info
        position, made = len(step.infos), []
        reads = [self._use(record, position) for record in dict.fromkeys(call.records)]
        for target in filter(None, map(storages.find, info.targets(call.args, call.kwargs))):
            self._use(target, position).writes.append(position)
        for place, tensor in enumerate(returned if type(returned) is tuple else (returned,)):
            record = storages.find(tensor) if isinstance(tensor, torch.Tensor) else None
            if record is not None and record not in self._traced:
                made.append(TracedStorage(record.nbytes, position, place))
                made[-1].uses, made[-1].writes = [position], [position]
                self._traced[record] = made[-1]
                step.trace.storages.append(made[-1])
        nbytes, flops = footprint(call) if call.device == storages.device else (0, 0)
        read = sum([tensor.numel() * tensor.itemsize for tensor in call.tensors])
        written = sum([tensor.numel() * tensor.itemsize for tensor in tensors_in((returned,))])
        traffic = (1 + info.rereads) * read + written
        seconds = self.costs.seconds(traffic, flops, call.tensors[0].dtype if flops else None)
        op = StepOp(seconds, storages.nbytes + storages.virtual_bytes - self._alive, reads)
        op.made = nbytes
        op.is_product, slack = flops > 0, storages.pool.overdraft
        if flops and 2 * (workspace := workspace_of(call, storages.pool)) > slack:
            step.workspaces[position], op.workspace = workspace, max(0, workspace - slack)
        step.ample_room = max(step.ample_room, op.growth + op.workspace)
        if (number := torch_private.backward_pass()) < 0:
            step.made, self._forward_ops = step.made + nbytes, position + 1
            op.is_replayable = self.log.can_replay(call, nbytes)
            if info.name == "native_dropout" and len(made) == 2:
                op.is_replayable, op.reads, made[1].can_drop = True, [*reads, made[1]], False
        if not (reads or made or flops):
            step.minor.add(position)
        if made and call.makes_activation():
            step.activations.add(position)
        if number != self._pass:  # The engine has to see where a backward pass begins.
            self._pass = number
            step.watched.add(position)
        if compares_bits(call):
            step.watched.add(position)
            for storage in reads:
                storage.can_drop = False
        step.untracked = max(step.untracked, storages.pool.untracked - self._untracked)
        step.trace.ops.append(op)
        step.infos.append(info)

    def is_endless(self) -> bool:
        """Return whether no backward pass is likely, as nothing is kept for one, or too much."""
        length = len(self.step.infos)
        if length % _OPS_PER_REVIEW or torch_private.backward_pass() >= 0:
            return False
        is_kept = any(0 <= s.born < length * 7 // 8 for s in self._traced.values())
        return length >= _LONGEST_PASS or (bool(self.step.trace.storages) and not is_kept)

    def forget(self, record: StorageRecord) -> None:
        if (storage := self._traced.pop(record, None)) is not None:
            storage.died = len(self.step.infos) - 1
            storage.can_move = not record.is_escaped

    def finish(self) -> TracedStep:
        step = self.step
        for record, storage in self._traced.items():
            storage.can_move = not record.is_escaped
        ops = step.trace.ops
        layers = [place for place, op in enumerate(ops[: self._forward_ops]) if op.is_product]
        largest = max([ops[place].made for place in layers], default=0)
        step.gauge = next((place for place in layers if 16 * ops[place].made >= largest), 0)
        # A plan moves nothing from before its gauge, so that must come before much has piled up.
        little = _BEFORE_THE_GAUGE * step.trace.peak
        late = next((p for p in range(step.gauge) if ops[p].growth > little), None)
        if late is not None:
            step.gauge = max([p for p in layers if p <= late], key=lambda p: ops[p].made, default=0)
        return step

    def _use(self, record: StorageRecord, position: int) -> TracedStorage:
        if (storage := self._traced.get(record)) is None:
            storage = self._traced[record] = TracedStorage(record.nbytes, -1)
        if storage.uses[-1:] != [position]:
            storage.uses.append(position)
        return storage
