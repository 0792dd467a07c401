"""Plans a traced step as a whole: what to swap and when, and what to recompute. Needs no torch.

A storage is idle between two of its uses. Evicting it for that gap lowers the memory in use:

    bytes       ____/\\____            forward: D2H copies run beside the kernels, on the storages
              /           \\           that would cost most to recompute
    room  ---/-------------\\---
            /               \\         backward: H2D copies start just early enough

Where the copies cannot keep up, the storages that are cheapest to recompute are dropped. The plan
decides cost and never values, and one for less room is valid for more.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..devices.tuning import TUNING
from ..devices.typical import TYPICAL_DISK, Rates
from .step_trace import StepTrace, TracedStorage

_LONGEST_SEGMENT = 40  # storages that come back together, which bounds a recursion
# The choices are greedy, so a few settings are tried: the share of the room that such a segment may
# take, and how many times its copy's time a swap costs for which the kernels must wait.
_SETTINGS = (0.4, 1.5), (0.4, 6.0), (0.2, 1.5), (0.7, 6.0), (0.0, 1.5)
_TOLERANCE = 0.03  # of the room. The budget keeps more than this free for the allocator's gaps.
_PER_SWAP, _PER_REPLAY = 8, 3  # launches, of the host's time, with all that goes with them


class Move(Enum):
    """What happens to a storage before an op. They come in this order."""

    DROP = auto()
    SWAP_OUT = auto()
    DOWNLOAD = auto()  # starts the D2H copy
    UPLOAD = auto()  # starts the H2D copy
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
    seconds: float = 0.0  # of the kernels and their waits, or of the host if that is slower


class _Recomputation(NamedTuple):
    replays: frozenset[int]
    sources: list[TracedStorage]
    seconds: float


@dataclass(slots=True, eq=False)
class _Gap:
    """The storage is used at `last`, and then not before `next`."""

    storage: TracedStorage
    last: int
    next: int
    ready: int  # from here on it has its values
    recipe: _Recomputation | None = None
    price: float = inf  # of dropping it, in seconds per byte gained
    downloaded: float | None = None  # the time at which its copy ends
    leaves: int | None = None  # it is out of memory from this position to the one before `returns`
    returns: int = 0
    is_dropped: bool = False


def plan_step(
    trace: StepTrace, room: int, rates: Rates, host_room: int, start: int = 0, spacing: float = 0
) -> StepPlan | None:
    """Return how the step can grow by no more than `room`, or None if whole tensors cannot.

    No storage from before the position `start` is moved. With `spacing`, each op gets that many
    times its results' size on top, so that a fragmented allocator finds one range for them.
    """
    needs = [op.growth + op.workspace + int(spacing * op.made) - room for op in trace.ops]
    best = None
    for share, stall in _SETTINGS:
        plan = _StepPlanner(trace, needs, room, rates, host_room, share, stall).run(start)
        if plan is not None and (best is None or plan.seconds < best.seconds):
            best = plan
        if best is not None and (not best.actions or best.seconds < 1.02 * trace.kernel_seconds):
            break
    return best


class _StepPlanner:
    """Owns the excess of memory at each position, and lowers it one eviction at a time."""

    def __init__(
        self, trace: StepTrace, needs: list[int], room: int, rates: Rates, host_room: int,
        share: float, stall: float,
    ) -> None:  # fmt: skip
        self.trace, self.room, self.rates, self.host_room = trace, room, rates, host_room
        self.excess, self.stall = np.array(needs, np.int64), stall
        # Where the host sets the pace, the copies have that much more time.
        share_of_host = len(trace.ops) * rates.launch / max(trace.kernel_seconds, 1e-12)
        stretch = max(1.0, share_of_host)
        # The host's time costs the step nothing while it is well ahead of the kernels.
        self.host_price = rates.launch * min(1.0, 3 * share_of_host)
        self.times = [0.0, *accumulate(stretch * op.seconds for op in trace.ops)]
        self.gaps: dict[TracedStorage, list[_Gap]] = {}
        self.held_until: dict[TracedStorage, int] = {}  # by recipes, beyond its death
        self.largest_segment, self.host_bytes = share * room, 0

    def run(self, start: int) -> StepPlan | None:
        if not len(self.excess) or self.excess.max() <= 0:
            return StepPlan(seconds=self._simulate(StepPlan()))
        peak = int(self.excess.argmax())
        gaps = self._find_gaps(start)
        if not self._evict_enough(gaps, self._fill_the_bus(gaps, peak), peak):
            return None
        return self._schedule([gap for gap in gaps if gap.leaves is not None])

    def _find_gaps(self, start: int) -> list[_Gap]:
        """Return the gaps in which memory is short, in the order in which they begin."""
        short = np.concatenate([[0], np.cumsum(self.excess > 0)]).tolist()
        end, found = len(self.excess), []
        for storage in self.trace.storages:
            if storage.born < start or not storage.can_move:
                continue
            death = [storage.died + 1] * (storage.died < end)
            for last, following in pairwise(storage.uses + death):
                if following - last > 2 and short[min(following, end)] > short[last + 1]:
                    ready = storage.writes[bisect_right(storage.writes, last) - 1] + 1
                    gap = _Gap(storage, last, following, ready)
                    gap.recipe = self._recipe(gap) if storage.can_drop else None
                    self.gaps.setdefault(storage, []).append(gap)
                    found.append(gap)
        # A source that would have died is held instead. The recipes that share it share its cost.
        held = [(g, s) for g in found if g.recipe for s in g.recipe.sources if s.died < g.next]
        sharing, loss = Counter([source for _, source in held]), Counter[_Gap]()
        for gap, source in held:
            loss[gap] += source.nbytes // sharing[source]
        for gap in found:
            if gap.recipe and 8 * (gain := gap.storage.nbytes - loss[gap]) > gap.storage.nbytes:
                queueing = _PER_REPLAY * len(gap.recipe.replays) * self.host_price
                gap.price = (gap.recipe.seconds + queueing) / gain
        return sorted(found, key=lambda gap: gap.last)

    def _recipe(self, gap: _Gap) -> _Recomputation | None:
        """Return the ops that compute the storage again, from what exists at its next use."""
        ops, replays, sources = self.trace.ops, [gap.ready - 1], dict[TracedStorage, None]()
        for position in replays:
            if not ops[position].is_replayable or len(replays) > TUNING.longest_recipe:
                return None
            for operand in ops[position].reads:
                writes = operand.writes
                # A dropout is replayed from its own mask.
                place = bisect_left(writes, position + (operand.born == position))
                maker = writes[place - 1] if place else -1
                can_hold = operand.died > gap.last and (
                    place == len(writes) or writes[place] >= gap.next
                )
                can_replay = maker >= 0 and operand.can_drop and ops[maker].is_replayable
                is_cheap = can_replay and not ops[maker].is_product
                if can_hold and (operand.died >= gap.next or not is_cheap):
                    sources[operand] = None
                elif can_replay:
                    replays += [maker] * (maker not in replays)
                else:
                    return None
        return _Recomputation(
            frozenset(replays), [*sources], sum([ops[p].seconds for p in replays])
        )

    def _fill_the_bus(self, gaps: list[_Gap], peak: int) -> list[_Gap]:
        """Choose the copies that end before the peak, and return them in their order."""
        times, bus, missing = self.times, self.rates.bus, self.excess[peak]
        coming = [gap for gap in gaps if gap.last < peak and self._worth(gap) > 0]
        coming = [gap for gap in coming if self._upload_start(gap) > peak]
        coming.sort(key=lambda gap: -gap.ready)
        ready: list[tuple[float, int, int, _Gap]] = []
        chosen, now = [], 0.0
        while missing > 0 and (ready or coming):
            now = now if ready else max(now, times[coming[-1].ready])
            while coming and times[coming[-1].ready] <= now:
                gap = coming.pop()
                heappush(ready, (-self._worth(gap), -gap.next, len(coming), gap))
            gap = heappop(ready)[-1]
            nbytes = gap.storage.nbytes
            if now + nbytes / bus <= times[peak] and self.host_bytes + nbytes <= self.host_room:
                gap.downloaded = now = now + nbytes / bus
                self.host_bytes, missing = self.host_bytes + nbytes, missing - nbytes
                chosen.append(gap)
        return chosen

    def _worth(self, gap: _Gap) -> float:
        """Return the seconds per byte that a hidden copy saves."""
        return min(gap.price, 2 / self.rates.bus) - _PER_SWAP * self.host_price / gap.storage.nbytes

    def _evict_enough(self, gaps: list[_Gap], downloads: list[_Gap], peak: int) -> bool:
        """Walk through the step, and free the cheapest bytes wherever it has too many."""
        excess, bus, delay = self.excess, self.rates.bus, 0.0
        drops: list[Any] = []  # Each of these heaps has tuples that end with a gap.
        swaps: list[Any] = []
        copies: list[Any] = []
        begun = 0
        for position in range(len(excess)):
            while excess[position] > 0:
                while begun < len(gaps) and (gap := gaps[begun]).last < position:
                    begun += 1
                    if gap.downloaded is not None:
                        heappush(copies, (gap.downloaded, begun, gap))
                        continue
                    is_small = gap.storage.nbytes < _PER_SWAP * self.host_price * bus
                    heappush(swaps, (is_small, -gap.next, begun, gap))
                    if gap.price < inf:  # One that returns before the peak gains little.
                        heappush(drops, (gap.next <= peak, gap.price, begun, gap))
                for heap in (drops, swaps, copies):
                    while heap and (heap[0][-1].leaves is not None or heap[0][-1].next <= position):
                        heappop(heap)
                now, prices = self.times[position] + delay, [inf, inf, inf]
                if copies:
                    prices[0] = max(0.0, copies[0][0] - now) / copies[0][-1].storage.nbytes
                if drops:
                    prices[1] = drops[0][1]
                if swaps:  # The kernels wait for this copy, and later perhaps for its return.
                    nbytes = swaps[0][-1].storage.nbytes
                    to_disk = self.host_bytes + nbytes > self.host_room
                    queueing = _PER_SWAP * self.host_price / nbytes
                    prices[2] = self.stall / bus + 2 * to_disk / TYPICAL_DISK + queueing
                if min(prices) == inf:
                    if excess[position] > _TOLERANCE * self.room:
                        return False
                    break
                if min(prices) == prices[0]:
                    gap = heappop(copies)[-1]
                    delay += prices[0] * gap.storage.nbytes
                    self._swap(gap, position)
                elif min(prices) == prices[1]:
                    self._drop(heappop(drops)[-1], position)
                else:
                    gap = heappop(swaps)[-1]
                    self.host_bytes += gap.storage.nbytes
                    self._swap(gap, position)
        return True

    def _upload_start(self, gap: _Gap) -> int:
        """Return the last position from which its H2D copy ends in time."""
        latest = self.times[gap.next] - gap.storage.nbytes / self.rates.bus
        return gap.next if gap.next > gap.storage.died else bisect_right(self.times, latest) - 1

    def _swap(self, gap: _Gap, position: int) -> None:
        gap.leaves, gap.returns = position, max(position + 1, self._upload_start(gap))
        self.excess[gap.leaves : gap.returns] -= gap.storage.nbytes

    def _drop(self, gap: _Gap, position: int) -> None:
        """Drop a storage, unless too much would have to come back with it."""
        early = self._needed_early(gap, gap.next)
        nbytes = sum([other.storage.nbytes for other in early if other.leaves is not None])
        if sum([other.is_dropped for other in early]) >= _LONGEST_SEGMENT or (
            nbytes and nbytes + gap.storage.nbytes > self.largest_segment
        ):
            return
        gap.is_dropped, gap.leaves, gap.returns = True, gap.last + 1, gap.next
        self.excess[gap.leaves : gap.returns] -= gap.storage.nbytes
        assert gap.recipe is not None
        self.excess[gap.next : gap.next + 1] += max(0, self._extra_to_recompute(gap))
        for source in gap.recipe.sources:
            until = max(source.died, self.held_until.get(source, 0))
            if until < gap.next:
                self.excess[until + 1 : gap.next + 1] += source.nbytes
                self.held_until[source] = gap.next
        for other in early:
            other.next = gap.next
            if other.leaves is not None:
                returns = gap.next if other.is_dropped else self._upload_start(other)
                returns = min(other.returns, max(returns, position + 1, other.leaves + 1))
                self.excess[returns : other.returns] += other.storage.nbytes
                other.returns = returns

    def _extra_to_recompute(self, gap: _Gap) -> int:
        """Return how far a recipe's workspace and temporaries exceed what the next op takes."""
        ops, replays = self.trace.ops, sorted(gap.recipe.replays if gap.recipe else ())
        temporary = max([ops[position].made for position in replays[:-1]], default=0)
        needed = max([ops[position].workspace for position in replays])
        needed += temporary if ops[replays[-1]].made else 0  # Otherwise it becomes the result.
        following = ops[min(gap.next, len(ops) - 1)]
        return needed - following.made - following.workspace

    def _needed_early(self, gap: _Gap, position: int) -> list[_Gap]:
        """Return the gaps that end sooner if this storage is recomputed at that position."""
        if gap.next > gap.storage.died and not gap.is_dropped:
            return []
        found, stack = dict[_Gap, None](), [gap]
        while stack:
            recipe = stack.pop().recipe
            for source in recipe.sources if recipe else ():
                for other in self.gaps.get(source, ()):
                    if other.last < position < other.next and other not in found:
                        found[other] = None
                        stack += [other] * other.is_dropped
        return [*found]

    def _schedule(self, evicted: list[_Gap]) -> StepPlan:
        """Give each copy its place, and follow the kernels' time through the step."""
        plan, times, bus, excess = StepPlan(), self.times, self.rates.bus, self.excess
        swapped, margin = [gap for gap in evicted if not gap.is_dropped], TUNING.copy_margin

        def add(position: int, move: Move, gap: _Gap) -> None:
            replays = gap.recipe.replays if gap.recipe and move is Move.DROP else frozenset[int]()
            plan.actions.setdefault(position, []).append(Action(move, gap.storage, replays))

        for gap in sorted(swapped, key=lambda gap: gap.downloaded or inf):
            nbytes, leaves = gap.storage.nbytes, gap.leaves or 0
            begins = leaves
            if gap.downloaded is not None:
                # The bus takes copies in turn, so each is queued while the one before it runs.
                begins = bisect_right(times, gap.downloaded - nbytes / bus) - 1
                begins = min(leaves, max(gap.ready, begins))
                done = bisect_left(times, gap.downloaded + (margin - 1) * nbytes / bus) + 1
                if gap.last < done < leaves:
                    excess[done:leaves] -= nbytes
                    gap.leaves = leaves = done
            if begins < leaves:
                add(begins, Move.DOWNLOAD, gap)
            add(leaves, Move.SWAP_OUT, gap)
            plan.host_bytes += nbytes
        latest, wanted = inf, []
        for gap in sorted(swapped, key=lambda gap: -gap.next):
            if gap.next <= gap.storage.died or gap.storage in self.held_until:
                latest = min(latest, times[gap.next]) - margin * gap.storage.nbytes / bus
                wanted.append((gap, bisect_right(times, latest) - 2))
        for gap, begins in reversed(wanted):
            begins = min(gap.returns, max(begins, (gap.leaves or 0) + 1))
            blocked = np.flatnonzero(excess[begins : gap.returns] + gap.storage.nbytes > 0)
            begins += int(blocked[-1]) + 1 if len(blocked) else 0
            excess[begins : gap.returns] += gap.storage.nbytes
            if begins < gap.next <= gap.storage.died:
                add(begins, Move.UPLOAD, gap)
        for gap in evicted:
            if gap.is_dropped:
                add(gap.last + 1, Move.DROP, gap)
            if gap.next <= gap.storage.died:
                add(gap.next, Move.RESTORE, gap)
                plan.recomputed_bytes += gap.is_dropped * gap.storage.nbytes
        for actions in plan.actions.values():
            actions.sort(key=lambda action: action.move.value)
        plan.seconds = self._simulate(plan)
        return plan

    def _simulate(self, plan: StepPlan) -> float:
        ops, now, down, up = self.trace.ops, 0.0, 0.0, 0.0
        on_disk = max(0.0, 1 - self.host_room / max(1, plan.host_bytes))
        per_byte = 1 / self.rates.bus + on_disk / TYPICAL_DISK
        ends: dict[TracedStorage, float] = {}  # of the copies under way
        recipes: dict[TracedStorage, frozenset[int]] = {}
        for position, op in enumerate(ops):
            for move, storage, replays in plan.actions.get(position, ()):
                if move is Move.DROP:
                    recipes[storage] = replays
                elif move is Move.RESTORE and storage in recipes:
                    now += sum([ops[p].seconds for p in recipes.pop(storage)])
                else:
                    if storage not in ends and move in (Move.DOWNLOAD, Move.SWAP_OUT):
                        ends[storage] = down = max(down, now) + storage.nbytes * per_byte
                    elif storage not in ends:
                        ends[storage] = up = max(up, now) + storage.nbytes * per_byte
                    if move in (Move.SWAP_OUT, Move.RESTORE):
                        now = max(now, ends.pop(storage))
            now += op.seconds
        actions = [action for listed in plan.actions.values() for action in listed]
        swaps = sum([action.move is Move.SWAP_OUT for action in actions])
        more = _PER_SWAP * swaps + _PER_REPLAY * sum([len(action.replays) for action in actions])
        return max(now, self.rates.launch * (len(ops) + more))
