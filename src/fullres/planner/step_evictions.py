"""Chooses the gaps in which a traced step's storages are swapped out or dropped.

A dropped storage needs its sources when it is recomputed. That is one more use of each, which
splits its gap in two, and may bring a chain of dropped storages back together: a segment.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from heapq import heappop, heappush
from itertools import accumulate, count, pairwise
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np

from ..devices.typical import TYPICAL_DISK, Rates
from .step_gaps import LONGEST_SEGMENT, MOST_DROPS, PER_REPLAY, PER_SWAP, Gap, recipe_of
from .step_trace import StepTrace, TracedStorage

# Shares of the room, by which it is exceeded rather than evict a storage, and rather than stall or
# have no plan. The budget keeps more than either free for the allocator's gaps.
_NEGLIGIBLE, _TOLERANCE = 0.005, 0.05
_MOST_WALKS = 3
_COMPARED = 8  # of the storages that are needed last, for each swap
_last = attrgetter("last")


class Evictions:
    """Owns the excess of memory at each position, and lowers it one eviction at a time."""

    def __init__(
        self, trace: StepTrace, needs: list[int], times: list[float], room: int, rates: Rates,
        host_room: int, start: int,
    ) -> None:  # fmt: skip
        self.ops, self.room, self.copy_rate = trace.ops, room, rates.copy_rate
        self.excess, self.host_room = np.array(needs, np.int64), host_room
        self.times = times
        # The host's time costs the step nothing while it is well ahead of the kernels.
        share_of_host = len(needs) / 2 * rates.launch / max(trace.kernel_seconds, 1e-12)
        self.host_price = rates.launch * min(1.0, 3 * share_of_host)
        self.gaps: dict[TracedStorage, list[Gap]] = {}  # of each movable storage, in their order
        self.held_until: dict[TracedStorage, int] = {}  # the others, by recipes
        self.position, self._serials = 0, count()
        self._delay = self._d2h_free = 0.0  # by the stalls so far, and when D2H copies end
        self._unopened: list[Any] = []  # Each of these heaps has tuples that end with a gap.
        self._drops: list[Any] = []
        self._swaps: list[Any] = []
        self._h2d_copies: list[Any] = []
        self._sharing = Counter[TracedStorage]()  # how many recipes would keep each one alive
        self._segments: dict[int, list[Gap]] = {}  # by the position at which they come back
        idle = [0] * (len(needs) + 1)
        for storage in trace.storages:
            if storage.born >= start and storage.can_move:
                gaps = [Gap(storage, a, b, False) for a, b in pairwise(storage.uses) if b - a > 1]
                gaps.append(Gap(storage, storage.uses[-1], min(storage.died + 1, len(needs)), True))
                self.gaps[storage] = gaps
                for gap in gaps:
                    idle[gap.last + 1] += storage.nbytes
                    idle[gap.next] -= storage.nbytes
                    self._add(gap)
        # The excess that no eviction can lower.
        self.least = [need - n for need, n in zip(needs, accumulate(idle))]

    def choose(self) -> list[Gap] | None:
        """Walk through the step, and free the cheapest bytes wherever it has too many."""
        if max(self.least) > _TOLERANCE * self.room:
            return None
        excess, copies = self.excess, self._early_copies()
        for _ in range(_MOST_WALKS):  # A source that is held may add to positions already passed.
            for self.position in range(len(excess)):
                while excess[self.position] > _NEGLIGIBLE * self.room and self._evict_one(copies):
                    pass
            gaps = [gap for gaps in self.gaps.values() for gap in gaps]
            if excess.max() <= _TOLERANCE * self.room:
                return [gap for gap in gaps if gap.leaves is not None]
            self._unopened, self._drops, self._swaps, self._h2d_copies, copies = [], [], [], [], []
            for gap in gaps:
                if gap.leaves is None:
                    gap.d2h_end = None
                    self._add(gap)
                else:
                    self._return_at(gap, gap.returns)
        return None

    def _add(self, gap: Gap) -> None:
        if gap.next - gap.last > 1:
            heappush(self._unopened, (gap.last, next(self._serials), gap))

    def _early_copies(self) -> list[Gap]:
        """Choose the D2H copies that end before the peak, and return them, the first last."""
        times, peak = self.times, int(self.excess.argmax())
        missing, spanning = (
            self.excess[peak],
            [g for *_, g in self._unopened if g.last < peak < g.next],
        )
        for gap in spanning:
            gap.recipe = recipe_of(gap, self.ops) if gap.storage.can_drop else None
            self._sharing.update(gap.recipe.sources if gap.recipe else ())
        # A storage from which much else is recomputed is worth more, since it ends a segment.
        dependent = Counter[TracedStorage]()
        for gap in spanning:
            for source in gap.recipe.sources if gap.recipe else ():
                dependent[source] = max(dependent[source], gap.storage.nbytes)
        worth = {}
        for gap in spanning:
            nbytes = gap.storage.nbytes
            price = self._recompute_seconds(gap) / max(1, self._gain(gap))
            price *= max(1, dependent[gap.storage] / nbytes)
            worth[gap] = min(price, 2 / self.copy_rate) - PER_SWAP * self.host_price / nbytes
        coming = [gap for gap in spanning if worth[gap] > 0 and self._h2d_start(gap) > peak]
        coming.sort(key=lambda gap: -gap.ready)
        ready: list[tuple[float, int, int, Gap]] = []
        chosen, now = [], 0.0
        while missing > 0 and (ready or coming):
            now = now if ready else max(now, times[coming[-1].ready])
            while coming and times[coming[-1].ready] <= now:
                gap = coming.pop()
                heappush(ready, (-worth[gap], -gap.next, len(coming), gap))
            gap = heappop(ready)[-1]
            nbytes = gap.storage.nbytes
            if now + nbytes / self.copy_rate <= times[peak] and nbytes <= self.host_room:
                gap.d2h_end = self._d2h_free = now = now + nbytes / self.copy_rate
                self.host_room, missing = self.host_room - nbytes, missing - nbytes
                chosen.append(gap)
        return chosen[::-1]

    def _evict_one(self, copies: list[Gap]) -> bool:
        """Lower the excess at the present position, and return whether there was a way."""
        position, now = self.position, self.times[self.position] + self._delay
        while self._unopened and self._unopened[0][0] < position:
            _, serial, gap = heappop(self._unopened)
            if gap.next > position and gap.d2h_end is None:
                heappush(self._swaps, (-gap.next, serial, gap))
                if gap.recipe is None and gap.storage.can_drop:
                    gap.recipe = recipe_of(gap, self.ops)
                if gap.recipe is not None:
                    heappush(self._drops, (0.0, serial, gap))
        while copies and not self._is_open(copies[-1]) and copies[-1].last < position:
            copies.pop()
        offers: list[tuple[float, Any, Gap]] = []
        if gap := next((gap for gap in reversed(copies) if self._is_open(gap)), None):
            price = max(0.0, (gap.d2h_end or 0) - now) / gap.storage.nbytes
            offers.append((price, self._swap, gap))
        if not offers or offers[0][0]:
            offers += self._cheapest_drop()
            while self._swaps and not self._is_open(self._swaps[0][-1]):
                heappop(self._swaps)
            latest = [gap for *_, gap in self._swaps[:_COMPARED] if self._is_open(gap)]
            offers += [(self._swap_price(gap, now), self._swap, gap) for gap in latest]
            offers += [(self._wait_price(gap), self._postpone, gap) for gap in self._arriving()]
        if not offers:
            return False
        price, evict, gap = min(offers, key=lambda offer: offer[0])
        if price * self.copy_rate > 1 and self.excess[position] <= _TOLERANCE * self.room:
            return False
        evict(gap)
        return True

    def _is_open(self, gap: Gap) -> bool:
        return gap.leaves is None and gap.last < self.position < gap.next

    def _useful(self, gap: Gap, nbytes: int) -> float:
        """Return how many of the bytes are missing, less if they are back before the worst."""
        covered = self.excess[self.position : gap.next].max()
        return float(min(nbytes, covered) * max(0.3, covered / self.excess[self.position :].max()))

    def _swap_price(self, gap: Gap, now: float) -> float:
        nbytes = gap.storage.nbytes
        copying, seconds = nbytes / self.copy_rate, PER_SWAP * self.host_price
        if not self._has_copy(gap):
            done = max(self.times[gap.ready] + self._delay, self._d2h_free) + copying
            seconds += min(copying, max(0.0, done - now))
            seconds += 2 * nbytes / TYPICAL_DISK * (nbytes > self.host_room)
        if not gap.is_final:
            seconds += max(0.0, copying - (self.times[gap.next] - self.times[self.position + 1]))
        return seconds / self._useful(gap, nbytes)

    def _has_copy(self, gap: Gap) -> bool:
        gaps = [g for g in self.gaps[gap.storage] if gap.ready <= g.last + 1 <= gap.last]
        return any(other.leaves is not None and not other.is_dropped for other in gaps)

    def _swap(self, gap: Gap) -> None:
        nbytes, now = gap.storage.nbytes, self.times[self.position] + self._delay
        if gap.d2h_end is not None:
            self._delay += max(0.0, gap.d2h_end - now)
        elif not self._has_copy(gap):
            copying, self.host_room = nbytes / self.copy_rate, self.host_room - nbytes
            self._d2h_free = max(self.times[gap.ready] + self._delay, self._d2h_free) + copying
            self._delay += min(copying, max(0.0, self._d2h_free - now))
        gap.leaves = gap.returns = self.position
        self._return_at(gap, max(self.position + 1, self._h2d_start(gap)))

    def _h2d_start(self, gap: Gap) -> int:
        """Return the last position from which its H2D copy ends in time."""
        latest = self.times[gap.next] - gap.storage.nbytes / self.copy_rate
        return gap.next if gap.is_final else bisect_right(self.times, latest) - 1

    def _return_at(self, gap: Gap, position: int) -> None:
        first, last = sorted((gap.returns, position))
        self.excess[first:last] += gap.storage.nbytes * (1 if position < gap.returns else -1)
        gap.returns = position
        if position < gap.next:
            heappush(self._h2d_copies, (position, next(self._serials), gap))

    def _arriving(self) -> list[Gap]:
        """Return the gaps whose H2D copies are under way."""
        h2d_copies, position, found = self._h2d_copies, self.position, {}
        while h2d_copies and h2d_copies[0][0] <= position:
            entry = heappop(h2d_copies)
            if entry[-1].returns <= position < entry[-1].next:
                found[entry[-1]] = entry
        for entry in found.values():
            heappush(h2d_copies, entry)
        return [*found]

    def _wait_price(self, gap: Gap) -> float:
        lost = self.times[self.position + 1] - self.times[gap.returns]
        missing = min(gap.storage.nbytes, self.excess[self.position])
        return float(min(lost, gap.storage.nbytes / self.copy_rate) / missing)

    def _postpone(self, gap: Gap) -> None:
        self._return_at(gap, self.position + 1)

    def _end(self, storage: TracedStorage) -> int:
        """Return the last position at which it is alive, if only for the sake of a recipe."""
        return max(storage.died, self.held_until.get(storage, 0))

    def _gain(self, gap: Gap) -> int:
        """Return the bytes that a drop frees, less its share of the sources that it keeps alive."""
        sources = gap.recipe.sources if gap.recipe else ()
        held = [source for source in sources if self._end(source) < gap.next]
        if sum([source.nbytes for source in held if source not in self.held_until]) > (
            nbytes := gap.storage.nbytes
        ):
            return 0
        return nbytes - sum([source.nbytes // max(1, self._sharing[source]) for source in held])

    def _recompute_seconds(self, gap: Gap) -> float:
        if (recipe := gap.recipe) is None:
            return inf
        return recipe.seconds + PER_REPLAY * len(recipe.replays) * self.host_price

    def _cheapest_drop(self) -> list[tuple[float, Any, Gap]]:
        """Prices mostly rise, so only the heap's top is priced again."""
        drops = self._drops
        while drops:
            earlier, serial, gap = heappop(drops)
            if self._is_open(gap) and (price := self._drop_price(gap)) < inf:
                heappush(drops, (price, serial, gap))
                if price <= earlier or drops[0][-1] is gap:
                    return [(price, self._drop, gap)]
        return []

    def _drop_price(self, gap: Gap) -> float:
        assert gap.recipe is not None
        gain, drops = self._gain(gap), sum([other.is_dropped for other in self.gaps[gap.storage]])
        if 8 * gain <= gap.storage.nbytes or drops >= MOST_DROPS or gap.next == len(self.ops):
            return inf
        if gap.is_final:  # It is never recomputed, but its sources are held as if it were.
            is_free = all(self._end(source) + 1 >= gap.next for source in gap.recipe.sources)
            return PER_REPLAY * self.host_price / self._useful(gap, gain) if is_free else inf
        early = self._needed_with(gap)
        dropped = [other for other in early.values() if other is not None and other.is_dropped]
        segment = [gap, *dropped, *self._segments.get(gap.next, ())]
        transient = max([member.transient for member in segment])
        pinned = self.least[gap.next] + sum([source.nbytes for source in early]) + transient
        if pinned > _TOLERANCE * self.room or len(segment) > LONGEST_SEGMENT:
            return inf
        return self._recompute_seconds(gap) / self._useful(gap, gain)

    def _gap_at(self, storage: TracedStorage, position: int) -> Gap | None:
        """Return the gap that a use at that position would split, unless it is in use there."""
        gaps = self.gaps[storage]
        place = bisect_left(gaps, position, key=_last) - 1
        is_idle = place >= 0 and (gaps[place].is_final or position < gaps[place].next)
        return gaps[place] if is_idle else None

    def _needed_with(self, gap: Gap) -> dict[TracedStorage, Gap | None]:
        """Return the storages that recomputing this one adds to those in use, with their gaps."""
        found: dict[TracedStorage, Gap | None] = {}
        stack = [gap]
        while stack:
            recipe = stack.pop().recipe
            for source in recipe.sources if recipe else ():
                if source not in self.gaps:
                    if self._end(source) < gap.next:
                        found[source] = None
                elif source not in found and (other := self._gap_at(source, gap.next)):
                    found[source] = other
                    stack += [other] * other.is_dropped
        return found

    def _drop(self, gap: Gap) -> None:
        gap.is_dropped, gap.leaves, gap.returns = True, gap.last + 1, gap.last + 1
        self._return_at(gap, gap.next)
        if gap.is_final:
            return
        position, early = gap.next, self._needed_with(gap)
        segment = self._segments.setdefault(position, [])
        before = max([member.transient for member in segment], default=0)
        segment.append(gap)
        for source, other in early.items():
            self.least[position] += source.nbytes
            if (end := self._end(source)) < position:
                self.excess[end + 1 : position + 1] += source.nbytes
                self.held_until[source] = position
            if other is not None:
                if other.is_dropped and not other.is_final:
                    self._segments[other.next].remove(other)
                segment += [other] * other.is_dropped
                self._split(other, position)
        self.excess[position] += max([member.transient for member in segment]) - before

    def _split(self, gap: Gap, position: int) -> None:
        rest = Gap(gap.storage, position, max(gap.next, position + 1), gap.is_final)
        insort(self.gaps[gap.storage], rest, key=_last)
        self._add(rest)
        is_longer, gap.next, gap.is_final = position > gap.next, position, False
        if gap.leaves is not None:
            returns = position if gap.is_dropped else self._h2d_start(gap)
            self._return_at(gap, min(position, max(returns, self.position + 1, gap.leaves + 1)))
        elif is_longer:
            self._add(gap)
