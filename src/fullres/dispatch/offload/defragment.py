"""Moves resident storages, so that a fragmented allocator finds one range for a large tensor."""

from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

import torch
from torch import UntypedStorage

from ...devices.base import Heap
from ...ir.box import Interval
from ...ir.tiles import address_of, memory_key, storage_address
from ...memory.blocks import Block
from ...memory.fragmentation import cheapest_ranges
from ...sizes import MIB
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from .evictor import Evictor
from .swap import bytes_in

_LARGE = MIB  # the allocator keeps smaller tensors in segments of their own
_MOST_PLUGS = 8
_MOST_RAISES = 3  # of the headroom


class Compactor:
    """A copy within the device costs less than any eviction, so a storage moves if it can."""

    def __init__(self, evictor: Evictor, heap: Heap) -> None:
        self.evictor, self.heap, self.swapper = evictor, heap, evictor.swapper
        self.storages, self.pool, self.costs = evictor.storages, evictor.pool, evictor.costs
        self.pool.defragment = self.clear_range
        self._seconds = 0.0  # that the host has spent in this step on reading the heap's layout

    def end_step(self) -> None:
        """Keep more memory free from now on, if OOMs have cost more than evicting it would."""
        pool, more = self.pool, self.pool.limit // 20
        if self._seconds > 2 * more / self.costs.copy_rate:
            pool.headroom = min(pool.headroom + more, _MOST_RAISES * more)
        self._seconds = 0.0

    def gather(self) -> None:
        """Put all resident storages side by side in one new segment, by way of the host."""
        if sum([record.nbytes for record in self._large()]) > self.pool.backing_store.capacity:
            return
        records = self._swap_all_out()
        self.heap.reserve(self.pool.limit)
        for record in records:
            self.evictor.bring_back(record)

    def release_segments(self) -> list[StorageRecord]:
        """Swap out the storages that keep segments reserved, and return them."""
        borrowed = [r for r in self._large() if r.borrows and self.storages.can_move(r)]
        for record in borrowed:
            self.storages.make_lazy(record, spill=True)
        self.pool.spill_blocks()
        records = borrowed + self._swap_all_out()
        self.heap.release()
        return records

    def _swap_all_out(self) -> list[StorageRecord]:
        evictor, storages = self.evictor, self.storages
        evictor.collect()
        for record in list(self.swapper.h2d_copies):
            evictor.cancel_h2d(record)
        records = [r for r in self._large() if not r.borrows and storages.can_move(r)]
        for record in records:
            evictor.swap_out(record)
        return records

    def clear_range(self, message: str, operands: Sequence[object]) -> bool:
        """Clear the cheapest range that serves a refused request, and say whether there was one.

        The storages among `operands` may move, but stay resident.
        """
        began, heap = perf_counter(), self.heap.map(message, self.pool.limit)
        self._seconds += perf_counter() - began
        if heap is None or self.storages.freezes:
            return False
        holes = sorted([b.nbytes for blocks in heap.segments for b in blocks if b.is_free])
        # The largest hole is likely to be part of the range, unless it is larger than the request.
        others = holes if holes and holes[-1] >= heap.request else holes[:-1]
        movable = others[-1] if others and torch_private.CAN_SWAP else 0
        occupants = self._occupants(movable, operands)
        prices = {address: price for address, (price, _) in occupants.items()}
        ranges = cheapest_ranges(heap, prices)
        leaving = [o for address, (_, o) in occupants.items() if _within(address, ranges)]
        plugs: list[UntypedStorage] = []  # they keep the parts that are clear from filling again
        for occupant in sorted(leaving, key=lambda occupant: -occupant.nbytes):
            if isinstance(occupant, Block):
                self.pool.spill(occupant)
            elif occupant in self.swapper.h2d_copies:
                self.evictor.cancel_h2d(occupant)
            elif occupant.counted:
                moves = self._should_move(occupant, movable)
                if not (moves and self._move(occupant, ranges, plugs)) and not occupant.busy:
                    self.evictor.evict_now(occupant)
        return bool(leaving)

    def _large(self) -> list[StorageRecord]:
        records = [*self.storages.state.values(), *self.storages.activations.values()]
        return [record for record in records if record.nbytes > _LARGE]

    def _occupants(
        self, movable: int, operands: Sequence[object]
    ) -> dict[int, tuple[float, StorageRecord | Block]]:
        """Return, by address, all that can leave its place, with the seconds that this costs."""
        evictor, costs, copy_rate = self.evictor, self.costs, self.costs.copy_rate
        occupants: dict[int, tuple[float, StorageRecord | Block]] = {}
        for record in self._large():
            storage, locks = record.storage(), operands.count(record)
            address = storage_address(storage) if storage is not None else 0
            del storage  # or `can_move` would see a name for it
            if self.storages.can_move(record, despite_locks=locks):
                if self._should_move(record, movable):
                    occupants[address] = costs.launch + 2 * record.nbytes / costs.bandwidth, record
                elif not locks:
                    occupants[address] = evictor.eviction_seconds(record), record
        for record, h2d in self.swapper.h2d_copies.items():
            occupants[address_of(h2d.buffer)] = (
                costs.clock.until(h2d.done_at) + record.nbytes / copy_rate,
                record,
            )
        for block in self.pool.resident_blocks():
            assert block.tensor is not None
            trips = (block.handle is None) + bool(block.uses)
            occupants[memory_key(block.tensor)] = trips * block.nbytes / copy_rate, block
        return occupants

    def _should_move(self, record: StorageRecord, movable: int) -> bool:
        """Return whether to move a storage. One that has a copy on the host can simply leave."""
        return record.nbytes <= movable and (
            record.busy > 0 or record not in self.swapper.d2h_copies
        )

    def _move(
        self, record: StorageRecord, ranges: list[Interval], plugs: list[UntypedStorage]
    ) -> bool:
        storage = record.storage()
        if (d2h := self.swapper.d2h_copies.get(record)) is not None:
            d2h.wait()  # it reads the old place
        with suppress(torch.OutOfMemoryError):
            for _ in range(_MOST_PLUGS if storage is not None else 0):
                assert storage is not None
                plugs.append(memory := UntypedStorage(record.nbytes, device=storage.device))
                if not _within(storage_address(memory), ranges):
                    bytes_in(memory).copy_(bytes_in(storage))
                    torch_private.materialize(storage, record.nbytes, memory)  # which trades places
                    return True
        return False


def _within(address: int, ranges: list[Interval]) -> bool:
    return any(lo <= address < hi for lo, hi in ranges)
