"""Gives each copy of a step's plan its place among the ops, and works out the step's time."""

from bisect import bisect_right
from dataclasses import dataclass, field
from enum import Enum, auto
from heapq import heappop, heappush
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..devices.tuning import TUNING
from ..devices.typical import TYPICAL_DISK, Rates
from .step_gaps import PER_OP, PER_REPLAY, PER_SWAP, Gap
from .step_trace import StepTrace, TracedStorage


class Move(Enum):
    """What happens to a storage before an op. They come in this order."""

    DROP = auto()
    D2H = auto()  # starts the D2H copy
    SWAP_OUT = auto()  # waits for that copy, and frees the memory
    H2D = auto()  # starts the H2D copy
    RESTORE = auto()  # waits for that copy, or recomputes


class Action(NamedTuple):
    move: Move
    storage: TracedStorage
    replays: frozenset[int] = frozenset()  # for a drop: the positions of the ops of its recipe


@dataclass
class StepPlan:
    actions: dict[int, list[Action]] = field(default_factory=dict)  # by the op that they precede
    host_bytes: int = 0
    recomputed_bytes: int = 0
    seconds: float = 0.0  # of the kernels, with their waits for copies and for the host
    stalled: float = 0.0  # the waits for copies

    def add(self, position: int, move: Move, gap: Gap) -> None:
        replays = gap.recipe.replays if gap.recipe and move is Move.DROP else frozenset[int]()
        self.actions.setdefault(position, []).append(Action(move, gap.storage, replays))


def timeline(trace: StepTrace, rates: Rates) -> list[float]:
    """Return when each op starts and the last one ends, if nothing is evicted."""
    times, per_op = [0.0], PER_OP * rates.launch
    for queued, op in enumerate(trace.ops, 1):
        times.append(max(times[-1], queued * per_op) + op.seconds)
    return times


def schedule(evicted: list[Gap], excess: Any, times: list[float], copy_rate: float) -> StepPlan:
    """Return the plan that evicts these gaps. `excess` is what they leave at each position."""
    plan = StepPlan()
    for gap in evicted:
        if gap.is_dropped:
            plan.add(gap.last + 1, Move.DROP, gap)
        if not gap.is_final:
            plan.add(gap.next, Move.RESTORE, gap)
            plan.recomputed_bytes += gap.is_dropped * gap.storage.nbytes
    swapped = [gap for gap in evicted if not gap.is_dropped]
    _place_d2h(plan, evicted, times, excess, copy_rate)
    _place_h2d(plan, swapped, times, excess, copy_rate)
    for actions in plan.actions.values():
        actions.sort(key=lambda action: action.move.value)
    return plan


def _place_d2h(
    plan: StepPlan, evicted: list[Gap], times: list[float], excess: Any, copy_rate: float
) -> None:
    """Keep PCIe busy with the copy that is due first, and free each storage once its copy is over.

    A storage that has not changed since an earlier copy needs no other.
    """
    coming: list[tuple[int, Gap]] = []  # with the position from which each can be copied
    due: dict[int, list[Gap]] = {}
    previous: dict[TracedStorage, Gap] = {}
    for gap in sorted(evicted, key=lambda gap: gap.last):
        earlier, previous[gap.storage] = previous.get(gap.storage), gap
        if gap.is_dropped:
            continue
        if earlier and not earlier.is_dropped and earlier.ready == gap.ready:
            _swap_out(plan, gap, gap.last + 1, excess)
        else:
            coming.append((max(gap.ready, earlier.next + 1 if earlier else 0), gap))
            due.setdefault(gap.leaves or 0, []).append(gap)
            plan.host_bytes += gap.storage.nbytes
    coming.sort(key=lambda entry: -entry[0])
    ready: list[tuple[int, float, int, Gap]] = []
    safe: list[tuple[float, int, Gap]] = []  # when each copy is sure to be over
    ends: dict[Gap, float] = {}
    delay = d2h_free = busy_since = 0.0
    for position in range(max(due, default=-1) + 1):
        now, leaving = times[position] + delay, due.get(position, ())
        while coming and coming[-1][0] <= position:
            gap = coming.pop()[1]
            heappush(ready, (gap.leaves or 0, gap.d2h_end or inf, len(coming), gap))
        waited = max([now, *[ends.get(gap, 0.0) for gap in leaving]])
        while ready:
            running = TUNING.copy_margin * (times[position + 1] - times[position])
            if ready[0][0] > position and d2h_free > waited + running:
                break
            gap = heappop(ready)[-1]
            busy_since = busy_since if d2h_free > now else now
            ends[gap] = d2h_free = max(d2h_free, now) + gap.storage.nbytes / copy_rate
            waited = d2h_free if gap.leaves == position else waited
            plan.add(position, Move.D2H, gap)
            sure = busy_since + TUNING.copy_margin * (d2h_free - busy_since)
            heappush(safe, (sure, len(ends), gap))
        delay += waited - now
        for gap in leaving:
            if gap.leaves == position:
                _swap_out(plan, gap, position, excess)
        while safe and safe[0][0] <= waited:
            gap = heappop(safe)[-1]
            if (leaves := max(position, gap.last + 1)) < (gap.leaves or 0):
                _swap_out(plan, gap, leaves, excess)


def _swap_out(plan: StepPlan, gap: Gap, position: int, excess: Any) -> None:
    excess[position : gap.leaves] -= gap.storage.nbytes
    gap.leaves = position
    plan.add(position, Move.SWAP_OUT, gap)


def _place_h2d(
    plan: StepPlan, swapped: list[Gap], times: list[float], excess: Any, copy_rate: float
) -> None:
    """Start each H2D copy early enough for those that follow it, as far as there is room."""
    latest, wanted = inf, []
    for gap in sorted(swapped, key=lambda gap: -gap.next):
        if not gap.is_final:
            latest = (
                min(latest, times[gap.next]) - TUNING.copy_margin * gap.storage.nbytes / copy_rate
            )
            wanted.append((gap, bisect_right(times, latest) - 3))
    for gap, begins in reversed(wanted):
        begins = min(gap.returns, max(begins, (gap.leaves or 0) + 1))
        blocked = np.flatnonzero(excess[begins : gap.returns] + gap.storage.nbytes > 0)
        begins += int(blocked[-1]) + 1 if len(blocked) else 0
        excess[begins : gap.returns] += gap.storage.nbytes
        if begins < gap.next:
            plan.add(begins, Move.H2D, gap)


def simulate(trace: StepTrace, plan: StepPlan, rates: Rates, host_room: int) -> float:
    """Return the seconds of a step that follows the plan."""
    ops, now, host, down, up = trace.ops, 0.0, 0.0, 0.0, 0.0
    on_disk = max(0.0, 1 - host_room / max(1, plan.host_bytes))
    per_byte = 1 / rates.copy_rate + on_disk / TYPICAL_DISK
    d2h_copies: dict[TracedStorage, float] = {}  # when the copies under way end
    h2d_copies: dict[TracedStorage, float] = {}
    recipes: dict[TracedStorage, frozenset[int]] = {}
    for position, op in enumerate(ops):
        for move, storage, replays in plan.actions.get(position, ()):
            if move is Move.DROP:
                recipes[storage] = replays
            elif move is Move.RESTORE and storage in recipes:
                host += PER_REPLAY * rates.launch * len(recipes[storage])
                now = max(now, host) + sum([ops[p].seconds for p in recipes.pop(storage)])
            elif move is Move.D2H:
                d2h_copies[storage] = down = max(down, now, host) + storage.nbytes * per_byte
            elif move is Move.SWAP_OUT:
                host += PER_SWAP * rates.launch
                now = max(now, d2h_copies.pop(storage, 0.0))
            else:
                if storage not in h2d_copies:
                    h2d_copies[storage] = up = max(up, now, host) + storage.nbytes * per_byte
                if move is Move.RESTORE:
                    now = max(now, h2d_copies.pop(storage))
        host += PER_OP * rates.launch
        now = max(now, host) + op.seconds
    return now
