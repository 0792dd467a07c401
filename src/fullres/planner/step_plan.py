"""Plans a traced step as a whole: what to swap and when, and what to recompute. Needs no torch.

A storage is idle between two of its uses. Evicting it for that gap lowers the memory in use:

    bytes       ____/\\____            forward: D2H copies run beside the kernels, on the storages
              /           \\           that would cost most to recompute
    room  ---/-------------\\---
            /               \\         backward: H2D copies start just early enough

Where the copies cannot keep up, the storages that are cheapest to recompute are dropped. The plan
decides cost and never values, and one for less room is valid for more.
"""

from ..devices.typical import Rates
from .step_evictions import Evictions
from .step_schedule import StepPlan, schedule
from .step_trace import StepTrace


def plan_step(
    trace: StepTrace, room: int, rates: Rates, host_room: int, start: int = 0, spacing: float = 0
) -> StepPlan | None:
    """Return how the step can grow by no more than `room`, or None if untiled ops cannot.

    No storage from before the position `start` is moved. With `spacing`, each op gets that many
    times its results' size on top, so that a fragmented allocator finds one range for them.
    """
    needs = [op.growth + op.workspace + int(spacing * op.made) - room for op in trace.ops]
    if max(needs, default=0) <= 0:
        return schedule(trace, [], needs, rates, host_room)
    evictions = Evictions(trace, needs, room, rates, host_room, start)
    gaps = evictions.choose()
    return None if gaps is None else schedule(trace, gaps, evictions.excess, rates, host_room)
