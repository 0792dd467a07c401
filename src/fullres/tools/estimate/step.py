"""Carries a dry run's forward and backward pass to the planner, as JSON. Needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from ...devices.typical import Rates
from ...planner.step_trace import StepOp, StepTrace, TracedStorage


class DryOp(NamedTuple):
    """One op. It names storages by their place in the list of `DryStorage`."""

    flops: float  # as much float32 arithmetic as takes the same time
    nbytes: int
    growth: int
    reads: Sequence[int]
    written: Sequence[int]
    is_replayable: bool


class DryStorage(NamedTuple):
    nbytes: int
    born: int
    died: int


def trace_of(ops: Sequence[DryOp], storages: Sequence[DryStorage], rates: Rates) -> StepTrace:
    """Return the step as a budget would trace it on a device with these rates."""
    trace = StepTrace(storages=[TracedStorage(n, born, 0, died) for n, born, died in storages])
    made = [0] * len(ops)
    for storage in trace.storages:
        if storage.born >= 0:
            storage.uses, storage.writes = [storage.born], [storage.born]
            made[storage.born] += storage.nbytes
    for position, op in enumerate(ops):
        reads = [trace.storages[place] for place in op.reads]
        for storage in reads:
            storage.uses.append(position)
        for place in op.written:
            trace.storages[place].writes.append(position)
        seconds = max(op.flops / rates.flops, op.nbytes / rates.memory)
        trace.ops.append(
            StepOp(seconds, op.growth, reads, made[position], 0, op.is_replayable, op.flops > 0)
        )
    return trace
