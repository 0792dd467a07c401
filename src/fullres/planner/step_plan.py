"""Plans a traced step as a whole: what to swap and when, and what to recompute. Needs no torch.

A storage is idle between two of its uses. Evicting it for that gap lowers the memory in use:

    bytes       ____/\\____            forward: D2H copies run beside the kernels, on the storages
              /           \\           that would cost most to recompute
    room  ---/-------------\\---
            /               \\         backward: H2D copies start just early enough

Where the copies cannot keep up, the storages that are cheapest to recompute are dropped. The plan
decides cost and never values, and one for less room is valid for more.
"""

from dataclasses import replace
from math import inf

from ..devices.typical import Rates
from .step_evictions import Evictions
from .step_schedule import Action, StepPlan, schedule, simulate, timeline
from .step_trace import StepOp, StepTrace, TracedStorage


def plan_step(
    trace: StepTrace, room: int, rates: Rates, host_room: int, start: int = 0, spacing: float = 0
) -> StepPlan | None:
    """Return how the step can grow by no more than `room`, or None if untiled ops cannot.

    No storage from before the position `start` is moved. With `spacing`, each op gets that many
    times its results' size on top, so that a fragmented allocator finds one range for them.
    """
    phases, originals = _in_phases(trace)
    needs = [op.growth + op.workspace + int(spacing * op.made) - room for op in phases.ops]
    plan = StepPlan()
    if max(needs, default=0) > 0:
        times = [time for time in timeline(trace, rates) for _ in range(2)][:-1]
        evictions = Evictions(phases, needs, times, room, rates, host_room, 2 * start)
        if (gaps := evictions.choose()) is None:
            return None
        by_phase = schedule(gaps, evictions.excess, times, rates.copy_rate)
        plan = replace(by_phase, actions={})
        for phase, actions in sorted(by_phase.actions.items()):
            plan.actions.setdefault(phase // 2, []).extend(
                Action(move, originals[storage], frozenset([p // 2 for p in replays]))
                for move, storage, replays in actions
            )
    plan.seconds = simulate(trace, plan, rates, host_room)
    plan.stalled = plan.seconds - simulate(
        trace, plan, rates._replace(copy_rate=inf), plan.host_bytes
    )
    return plan


def _in_phases(trace: StepTrace) -> tuple[StepTrace, dict[TracedStorage, TracedStorage]]:
    """Return a trace with two positions for each op, and the original of each of its storages.

    The operands come back in the first phase. What was needed only to recompute them can leave
    again before the second, in which the op runs.
    """
    twins: dict[TracedStorage, TracedStorage] = {}
    for storage in {*trace.storages, *[read for op in trace.ops for read in op.reads]}:
        born, died = 2 * storage.born + 1, 2 * storage.died + 1
        uses = [2 * p + phase for p in storage.uses for phase in (0, 1) if 2 * p + phase >= born]
        writes = [2 * p + 1 for p in storage.writes]
        twins[storage] = replace(storage, born=born, died=died, uses=uses, writes=writes)
    phases = StepTrace(storages=[twins[storage] for storage in trace.storages])
    for op in trace.ops:
        reads = [twins[read] for read in op.reads]
        phases.ops += StepOp(0.0, op.growth - op.made, []), replace(op, reads=reads)
    return phases, {twin: storage for storage, twin in twins.items()}
