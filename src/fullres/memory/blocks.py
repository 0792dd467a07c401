"""Moves blocks between the device and its backing store."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from math import prod
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..errors import SpillError
from ..ir.tiles import bytes_of, is_compact, storage_of, strides_in_layout
from .arena import Arena
from .tiers.base import BackingStore, Transfer

# Who leaves first: an idle block that has a copy below, any idle block, the block needed last.
COPIED, IDLE, AWAITED = range(3)


class Block:
    """One box of a node. It has a tensor on the device, a copy in the backing store, or both."""

    __slots__ = "dtype", "handle", "nbytes", "origin", "shape", "stamp", "strides", "tensor", "uses"

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.handle: Any = None
        self.uses: list[int] = []  # the tasks that will read it, the next one last
        self.stamp = -1  # tells its entry in the queue from outdated ones
        self.nbytes = 0
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.dtype = torch.uint8
        self.origin: object = None  # for reports: the call that made it


class Blocks:
    """Knows where each block is, and which should leave next. `MemoryPool` decides when."""

    def __init__(
        self, device: torch.device, backing_store: BackingStore, arena: Arena | None
    ) -> None:
        self.device, self.backing_store, self.arena = device, backing_store, arena
        self.ticks = count()
        self.tasks_planned = 0  # handed out so far, for `Block.uses`
        self.resident = self.spilled = self.fetched = 0
        # For reports: bytes that are below only, bytes written by origin, and seconds held up.
        self.away, self.spilled_by, self.waited = 0, Counter[object](), 0.0
        self.dead: deque[Iterable[Block]] = deque()  # finalisers append, at any time
        self._queue: list[tuple[int, int, int, Block]] = []
        self._queue_bound = 1024
        self._leaving: dict[Block, Transfer] = {}
        self._leaving_bytes = 0
        self._arriving: dict[Block, Transfer] = {}

    def put(self, block: Block, tensor: Tensor, own: bool = False, brief: bool = False) -> None:
        """Make these values the block's contents. An `own` tensor is one that nothing else uses,
        and a `brief` block dies too soon to be worth moving to the arena."""
        rehouse = not brief and self.arena and tensor.nbytes >= self.arena.smallest
        self._empty(block)
        block.shape, block.dtype = tensor.shape, tensor.dtype
        if own and not rehouse and is_compact(tensor):
            block.strides = tensor.stride()
        else:
            block.strides = strides_in_layout(tensor, tensor.shape)
            tensor = self._allocate(block, tensor.nbytes).copy_(tensor)
        self._admit(block, tensor)

    def put_below(self, block: Block, tensor: Tensor) -> None:
        """Do what `put` does, and spill the block at once."""
        self.put(block, tensor)
        self._evict(block)
        while len(self._leaving) > 1:  # no room was made for these, so only two exist at a time
            self._land(next(iter(self._leaving)))

    def rank(self, block: Block, is_hot: bool = False) -> None:
        """Queue a block for eviction anew, after its `uses` have changed.

        One that `is_hot` will probably be read again, so its copy is no reason to evict it first.
        """
        if block.tensor is None or block in self._leaving:
            return
        block.stamp = now = next(self.ticks)
        if block.uses:
            heapq.heappush(self._queue, (AWAITED, -block.uses[-1], now, block))
        else:
            group = IDLE if block.handle is None or is_hot else COPIED
            heapq.heappush(self._queue, (group, now, now, block))
        if len(self._queue) > self._queue_bound:
            self._queue = sorted(entry for entry in self._queue if entry[2] == entry[3].stamp)
            self._queue_bound = 2 * len(self._queue) + 1024

    def release(self, block: Block) -> None:
        block.uses = []
        self._empty(block)

    def resident_blocks(self) -> list[Block]:
        queued = [block for _, _, stamp, block in self._queue if stamp == block.stamp]
        return [*queued, *self._leaving]

    def collect(self) -> None:
        while self.dead:
            for block in self.dead.popleft():
                self.release(block)

    def close(self) -> None:
        self.backing_store.close()
        self._queue, self._leaving, self._arriving = [], {}, {}
        self.dead = deque(maxlen=0)
        if self.arena:
            self.arena.shrink(self.arena.idle)

    def _present(self, block: Block) -> Tensor:
        if block.tensor is None:
            self._fetch(block)
        if block in self._arriving:
            self._land(block)
        assert block.tensor is not None
        return block.tensor

    def _next_to_leave(self) -> tuple[int, int, int, Block] | None:
        """Return the next block's group, its place in the group, its stamp, and the block."""
        queue = self._queue
        while queue and queue[0][2] != queue[0][3].stamp:
            heapq.heappop(queue)
        return queue[0] if queue else None

    def _allocate(self, block: Block, nbytes: int) -> Tensor:
        if self.arena and nbytes >= self.arena.smallest:
            return self.arena.take(nbytes).view(block.dtype).as_strided(block.shape, block.strides)
        return torch.empty_strided(
            block.shape, block.strides, dtype=block.dtype, device=self.device
        )

    def _evict(self, block: Block) -> None:
        assert block.tensor is not None
        if block in self._arriving or block in self._leaving:
            self._land(block)
        if block.handle is None:
            began = perf_counter()
            block.handle, self._leaving[block] = self.backing_store.write(bytes_of(block.tensor))
            self.waited += perf_counter() - began
            block.stamp = -1
            self._leaving_bytes += block.nbytes
            self.spilled += block.nbytes
            self.spilled_by[block.origin] += block.nbytes
        else:
            self._drop(block)

    def _fetch(self, block: Block) -> None:
        assert block.handle is not None, "a block was read before it was written, or after its end"
        tensor = self._allocate(block, prod(block.shape) * block.dtype.itemsize)
        began = perf_counter()
        self._arriving[block] = self.backing_store.read(block.handle, bytes_of(tensor))
        self.waited += perf_counter() - began
        self.away -= block.nbytes
        self._admit(block, tensor)
        self.fetched += block.nbytes

    def _land(self, block: Block) -> None:
        """Finish a block's transfer. If that failed, the block is as it was before it began."""
        leaving = block in self._leaving
        transfers = self._leaving if leaving else self._arriving
        began = perf_counter()
        try:
            transfers[block].wait()
            self.waited += perf_counter() - began
        except Exception:
            del transfers[block]
            if leaving:
                self._leaving_bytes -= block.nbytes
                self._forget_copy(block)
                self.rank(block)
                with suppress(SpillError):  # the other writes under way must not tell it again
                    while self._leaving:
                        self._land(next(iter(self._leaving)))
            else:
                self._drop(block)
            raise
        del transfers[block]
        if leaving:
            self._leaving_bytes -= block.nbytes
            self._drop(block)

    def _admit(self, block: Block, tensor: Tensor) -> None:
        block.tensor, block.nbytes = tensor, storage_of(tensor).nbytes()
        self.resident += block.nbytes
        self.rank(block)

    def _drop(self, block: Block) -> None:
        if block.tensor is not None:
            block.tensor, block.stamp = None, -1
            self.resident -= block.nbytes
            self.away += 0 if block.handle is None else block.nbytes

    def _forget_copy(self, block: Block) -> None:
        handle, block.handle = block.handle, None
        if handle is not None:
            self.away -= block.nbytes if block.tensor is None else 0
            self.backing_store.free(handle)

    def _empty(self, block: Block) -> None:
        if block in self._arriving or block in self._leaving:
            with suppress(SpillError):  # of data that nobody will read
                self._land(block)
        self._drop(block)
        self._forget_copy(block)
