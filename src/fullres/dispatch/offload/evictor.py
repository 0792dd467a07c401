"""Chooses which whole storages to swap or drop, and when.

Each strategy is priced in seconds, and the cheapest goes first. A D2H copy that ends before its
memory is wanted is free, so PCIe starts early in the forward pass, on the activations that would
cost most to compute again.

The host runs ahead of the device, so it cannot ask whether a copy is over by the time a kernel
starts. The cost model's clocks answer that.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from operator import itemgetter

import torch
from torch import Tensor

from ...ir.tiles import storage_of
from ...memory.oom import InternalOOM
from ..calls.op_info import OpCall
from ..storage.materialize import Materializer
from ..storage.record import State, StorageRecord
from .op_log import Recipe
from .recompute import Deferring, Rematerializer
from .swap import Swapper, bytes_in

_NEVER = float("inf")
_LOG, _SHORT = logging.getLogger("fullres"), "as memory ran short"


class Evictor:
    """Stands between the pool and the storage table, as the pool's `UserTensors`."""

    def __init__(self, materializer: Materializer, deferring: Deferring) -> None:
        self.materializer, self.storages = materializer, materializer.storages
        self.pool, self.costs = materializer.pool, materializer.executor.costs
        earlier = self.storages.offloading  # of a budget that has left storages behind
        if isinstance(earlier, Evictor):
            earlier.collect()
            self.swapper: Swapper = earlier.swapper
            self.remat: Rematerializer = earlier.remat
            self.remat.serve(materializer)
        else:
            self.swapper, self.remat = Swapper(self.storages), Rematerializer(materializer)
        self.log, self.clock = self.remat.log, self.costs.clock
        self.storages.offloading = self.pool.user_tensors = self
        self._deferring = deferring
        self.dead: deque[StorageRecord] = deque()
        self.on_death: Callable[[StorageRecord], None] | None = None
        self._prices: dict[StorageRecord, float] = {}  # seconds to recompute an idle storage
        self._victims: list[tuple[float, StorageRecord]] = []  # the cheapest last
        self._ranked_at = self._idle_until = 0  # positions, as in `StorageTable.position`
        self._window = 1  # how many bytes of later work make a storage unlikely to be read soon
        self.largest_untiled = 0  # the size of the largest tensor that ops take whole
        self._copy_rate = 1.0  # its rate at the last eviction
        self.evictions = 0
        # Whether what comes back now is sure to pass `before_write` before it changes.
        self.only_reading = False

    @property
    def nbytes(self) -> int:
        return self.storages.nbytes + self.swapper.h2d_bytes

    @property
    def state_bytes(self) -> int:
        return self.storages.state_bytes

    def before_call(self, call: OpCall) -> None:
        """Get ready for the op's writes, whether it runs untiled or in tiles."""
        if call.info.is_collective:
            self.before_write(call.tensors)
        elif call.info.written:
            self.before_write(call.info.targets(call.args, call.kwargs))
        self.log.keep_bits(call)

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        swapper, log = self.swapper, self.log
        if not (log.is_active or swapper.d2h_copies):
            return
        for tensor in tensors:
            for version in log.versions_of(tensor):
                while version.dependants:
                    self.collect()
                    for dependant in list(version.dependants)[:1]:
                        self.make_readable(dependant)
                log.retire(version)
            if (record := self.storages.find(tensor)) is not None:
                self._prices.pop(record, None)
                self.discard_copy(record)

    def discard_copy(self, record: StorageRecord) -> None:
        if record in self.swapper.d2h_copies:
            self.swapper.discard(record)

    def bring_back(self, record: StorageRecord) -> None:
        if record.state is State.DROPPED:
            self.make_readable(record)
            self.materializer.materialize([record])
        elif record.state is State.SWAPPED:
            h2d = self.swapper.h2d_copies.get(record)
            self.clock.wait_until(h2d.done_at if h2d else self.clock.h2d(record.nbytes))
            self.swapper.swap_in(record, keep_copy=self.only_reading)

    def start_d2h(self, record: StorageRecord) -> None:
        self.swapper.start_d2h(record, self.clock.d2h(record.nbytes))

    def start_h2d(self, record: StorageRecord) -> None:
        self.swapper.start_h2d(record).done_at = self.clock.h2d(record.nbytes)

    def make_readable(self, record: StorageRecord) -> None:
        try:
            if record.state is State.DROPPED:
                if self.remat.recipes[record].at_once > self.pool.capacity:
                    raise InternalOOM(self.remat.recipes[record].at_once)
                self.remat.recompute(record)
            elif 2 * record.nbytes > self.pool.capacity:
                raise InternalOOM(record.nbytes)
            else:
                self.bring_back(record)
        except (InternalOOM, torch.OutOfMemoryError):
            if not self._make_lazy(record):
                raise

    def make_all_lazy(self) -> None:
        self.collect()
        while away := [*self.remat.recipes, *self.swapper.handles]:
            if not self._make_lazy(away[0]):
                self.remat.recompute(away[0])

    def _make_lazy(self, record: StorageRecord) -> bool:
        if record.state is State.DROPPED:
            return self.remat.make_lazy(record, self._deferring)
        if record.state is State.SWAPPED:
            self.swapper.make_lazy(record)
        return True

    def host_copy(self, record: StorageRecord) -> Tensor:
        if record.state is State.SWAPPED:
            return self.swapper.host_copy(record)
        self.bring_back(record)
        return bytes_in(storage_of(record.tensor())).to("cpu", copy=True)

    def forget(self, record: StorageRecord) -> None:
        if (d2h := self.swapper.d2h_copies.get(record)) is not None:
            d2h.wait()  # before the allocator can give that memory back
        self.dead.append(record)
        if self.on_death is not None:
            self.on_death(record)

    def end_step(self) -> None:
        self.collect()
        self.log.clear()
        self._prices.clear()
        self._victims = []

    def close(self) -> None:
        self.storages.offloading, self.pool.user_tensors = None, self.storages
        self.swapper.close()
        self.remat.close()

    def evict(self, unused_since: int | None, state_above: int) -> bool:
        """Free some memory by the cheapest strategy, and return whether there was any."""
        storages = self.storages
        if storages.freezes:
            return False
        held = self.nbytes
        self.collect()
        if self.nbytes < held:
            return True
        self.evictions += 1
        while choice := self._cheapest(unused_since):
            if self._evict(*choice):
                return True
        return storages.evict(unused_since, state_above)

    def cancel_h2d(self, record: StorageRecord) -> None:
        self.clock.wait_until(self.swapper.h2d_copies[record].done_at)
        self.swapper.finish_h2d(record)
        self.evictions += 1

    def eviction_seconds(self, record: StorageRecord) -> float:
        """Return what `evict_now` would cost."""
        if (d2h := self.swapper.d2h_copies.get(record)) is not None:
            seconds = self.clock.until(d2h.done_at)
        else:
            seconds = min(self._swap_seconds(record.nbytes), self._recompute_seconds(record))
        return seconds + self.costs.launch + self._haste(record) * record.nbytes

    def evict_now(self, record: StorageRecord) -> None:
        """Free the memory of this very storage, which must be able to move."""
        self.evictions += 1
        if not self.is_swappable(record):
            self.storages.make_lazy(record, spill=True)
        elif record in self.swapper.d2h_copies or not self._drop(record):
            self.swap_out(record)

    def swap_out(self, record: StorageRecord, why: str = _SHORT) -> None:
        _LOG.debug("swapped out %d bytes, %s", record.nbytes, why)
        swapper = self.swapper
        if record.storage() is not None:
            if record.is_exposed and self.storages.has_earlier_threads:
                self.discard_copy(record)  # One may have written since, unseen.
            if record not in swapper.d2h_copies:
                self.start_d2h(record)
            self.clock.wait_until(swapper.d2h_copies[record].done_at)
            swapper.swap_out(record)

    def collect(self) -> None:
        while self.dead:
            record = self.dead.popleft()
            if record in self.swapper.d2h_copies or record in self.swapper.handles:
                self.swapper.discard(record)
            if record in self.remat.recipes:
                self.remat.discard(record)
            self._prices.pop(record, None)
            if (version := self.log.versions.get(record)) is not None:
                self.log.retire(version)

    def _recompute_seconds(self, record: StorageRecord) -> float:
        if (price := self._prices.get(record)) is None:
            recipe = self.log.recipe(record)
            price = self._prices[record] = recipe.seconds if recipe else _NEVER
        return price

    def is_swappable(self, record: StorageRecord) -> bool:
        """Return False for what tiles read or no op could take whole, which leaves as blocks."""
        return not record.borrows and record.nbytes <= self.largest_untiled

    def can_copy_early(self, seconds: float) -> bool:
        """Return whether PCIe would stand still during a kernel of that length."""
        return self.storages.position >= self._idle_until and self.clock.d2h_wait() < seconds

    def copy_early(self, missing: int, seconds: float, youngest: int) -> None:
        """Start D2H copies that cover the next `seconds`, of what is costliest to compute again."""
        storages, swapper, costs, clock = self.storages, self.swapper, self.costs, self.clock
        position, overhead, ranked = storages.position, 2 * costs.launch, []
        copy_rate, idle_until = costs.copy_rate, position + self.pool.capacity // 64
        smallest = 2 * overhead * copy_rate
        if self.pool.backing_store.delay(int(smallest)) > clock.lead() / 2:
            self._idle_until = idle_until
            return
        for record in list(storages.activations.values()):
            age = position - record.position
            if age < youngest:
                break
            if age >= record.nbytes >= smallest and record not in swapper.d2h_copies:
                price = min(self._recompute_seconds(record), record.nbytes / copy_rate * 4)
                ranked.append(((price - overhead) / record.nbytes, age, record))
        ranked.sort(key=itemgetter(0, 1), reverse=True)
        horizon = seconds + 8 * costs.launch
        for _, _, record in ranked:
            if missing <= 0 or clock.d2h_wait() >= horizon:
                return
            if self.is_swappable(record) and storages.can_move(record):
                if (delay := self.pool.backing_store.delay(record.nbytes)) > clock.lead() / 2:
                    break
                clock.hold_up(delay)
                self.start_d2h(record)
                missing -= record.nbytes
        self._idle_until = idle_until

    def _cheapest(self, unused_since: int | None) -> tuple[StorageRecord, float] | None:
        """Return the storage whose memory costs the fewest seconds a byte, and that price."""
        storages, best = self.storages, None
        self._window, self._copy_rate = max(1, self.pool.capacity * 2 // 5), self.costs.copy_rate
        for record, d2h in self.swapper.d2h_copies.items():
            price = self.clock.until(d2h.done_at) / record.nbytes + self._haste(record)
            if (best is None or price < best[1]) and storages.can_move(record):
                best = (record, price) if not record.borrows else best
                if not price:
                    return best
        for record, h2d in list(self.swapper.h2d_copies.items())[-1:]:  # the one needed last
            price = self.clock.until(h2d.done_at) / record.nbytes + 0.25 / self._copy_rate
            best = (record, price) if best is None or price < best[1] else best
        if storages.position - self._ranked_at > self.pool.capacity // 16:
            self._victims = []
        for _ in range(2):
            victims = self._victims
            while victims and not self._can_evict(victims[-1][1], unused_since):
                victims.pop()
            if victims:
                price, record = victims[-1]
                return best if best and best[1] <= price else (record, price)
            self._rank()
        return best

    def _can_evict(self, record: StorageRecord, unused_since: int | None) -> bool:
        if record in self.swapper.d2h_copies or not self.storages.can_move(record):
            return False
        is_idle = unused_since is None or record.used <= unused_since
        return self.is_swappable(record) and (record.activation or is_idle)

    def _haste(self, record: StorageRecord) -> float:
        """Return the expected cost, per byte, of evicting what the next few ops may read again."""
        recency = 1 - (self.storages.position - record.position) / self._window
        return 3 * recency * recency / self._copy_rate if recency > 0 else 0.0

    def _swap_seconds(self, nbytes: int) -> float:
        held_up = max(0.0, self.pool.backing_store.delay(nbytes) - self.clock.lead())
        return (
            self.clock.d2h_wait() + held_up + nbytes / self.costs.copy_rate + 2 * self.costs.launch
        )

    def _rank(self) -> None:
        storages, victims = self.storages, []
        typical = max(1, self.pool.capacity // 32)
        by_swap, overhead = self._swap_seconds(typical) / typical, 2 * self.costs.launch
        for record in list(storages.activations.values()):
            swap = by_swap + overhead / record.nbytes
            price = swap if record.busy else self._recompute_seconds(record) / record.nbytes
            victims.append((min(price, swap) + self._haste(record), record))
        # What costs more to launch than to copy is a last resort, for which no rank is needed.
        smallest = max(storages.smallest, overhead / by_swap if victims else 0)
        for record in list(storages.state.values()):
            if record.nbytes >= smallest:  # no prefetch foresees when a weight is needed
                price = 2 * (by_swap + overhead / record.nbytes)
                victims.append((price + self._haste(record), record))
        victims.sort(key=itemgetter(0))  # which is stable, so the oldest of equals goes first
        self._victims, self._ranked_at = victims[::-1], storages.position

    def _evict(self, record: StorageRecord, price: float) -> bool:
        """Drop or swap a storage, unless that turns out costlier than `price` has promised."""
        if record in self.swapper.h2d_copies:
            self.cancel_h2d(record)
            return True
        if record not in self.swapper.d2h_copies:
            self._victims.pop()
            if self._drop(record):
                return True
            is_costlier = self._swap_seconds(record.nbytes) > 1.5 * price * record.nbytes
            if is_costlier and self._recompute_seconds(record) < _NEVER:
                self._prices[record] = _NEVER
                return False
        self.swap_out(record)
        return True

    def _drop(self, record: StorageRecord) -> bool:
        """Drop a storage if that beats a swap, and if there will be room to compute it again."""
        recipe = None if record in self.remat.wanted else self.log.recipe(record)
        capacity = self.pool.capacity
        if recipe is None or recipe.seconds >= self._swap_seconds(record.nbytes):
            return False
        segment = self.remat.segment_bytes(record, recipe)
        if recipe.at_once > capacity * 3 // 4 or segment > max(record.nbytes, capacity * 3 // 5):
            return False
        self.drop(record, recipe)
        return True

    def drop(self, record: StorageRecord, recipe: Recipe, why: str = _SHORT) -> None:
        maker = recipe.replays[-1].info.name
        _LOG.debug("dropped %d bytes that `%s` will compute again, %s", record.nbytes, maker, why)
        self.discard_copy(record)
        self.remat.drop(record, recipe)
