"""The ledger of the device's memory, and the blocks that stay in it or spill."""

import heapq
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from math import prod
from time import perf_counter
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ..errors import SpillError
from ..sizes import GIB, MIB
from .arena import Arena
from .gauge import Gauge
from .shortage import is_refusal
from .tier import Tier, Transfer
from .tiles import bytes_of, is_compact, storage_of, strides_in_layout

# Who leaves first: an idle block that has a copy below, any idle block, the block needed last.
_COPIED, _IDLE, _DUE = range(3)
_READINGS_APART = 64
T = TypeVar("T")


class Block:
    """One box of a value. It has a tensor on the device, a copy in the tier below, or both."""

    __slots__ = "dtype", "due", "nbytes", "origin", "shape", "stamp", "strides", "tensor", "ticket"

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.ticket: Any = None
        self.due: list[int] = []  # the turns at which it will be read, the next one last
        self.stamp = -1  # tells its entry in the queue from outdated ones
        self.nbytes = 0
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.dtype = torch.uint8
        self.origin: object = None  # for reports: the call that made it


class Tenants(Protocol):
    """The user's real tensors, which share the device with the blocks."""

    nbytes: int
    state_bytes: int  # those that are not activations

    def evict(self, unused_since: int | None, state_above: int | None) -> bool:
        """Spill one: an activation not used since that time, else a weight or optimiser state
        if those hold more than that many bytes. None means any activation, and no state."""


class Pool:
    """Keeps the gauge's reading under the limit.

    The ledger (blocks, tenants and `other`) says what is alive and decides what spills. The gauge
    has the last word: when it reads too high the allocator is trimmed, and what then remains
    beyond blocks and tenants becomes `other`.
    """

    def __init__(
        self, limit: int, device: torch.device, gauge: Gauge, below: Tier, tenants: Tenants
    ) -> None:
        self.limit, self.device, self.gauge, self.below = limit, device, gauge, below
        self.tenants = tenants
        self.arena = (
            Arena(min(limit, GIB)) if (device.type, sys.platform) == ("cpu", "linux") else None
        )
        self.clock = count()
        self.turns = 0  # handed out so far, for `Block.due`
        self.resident = self.other = self.spilled = self.fetched = 0
        # For reports: bytes that are below only, bytes written by origin, and seconds held up.
        self.away, self.spilled_by, self.waited = 0, Counter[object](), 0.0
        self.dead: deque[Iterable[Block]] = deque()  # finalisers append, at any time
        # For what no estimate foresees: on a CPU, also the program's own work between two ops.
        self._ceiling = limit - max(limit // 50, min(limit // 20, 48 * MIB))
        # For freed memory that the allocator keeps. The C heap needs more, or it is trimmed often.
        self._slack = min(limit // 5, 256 * MIB + limit // 32) if self.arena else limit // 10
        self._ahead = min(limit // 32, 256 * MIB)  # writes start this far ahead of need
        self._queue: list[tuple[int, int, int, Block]] = []
        self._queue_bound = 1024
        self._leaving: dict[Block, Transfer] = {}
        self._leaving_bytes = 0
        self._arriving: dict[Block, Transfer] = {}
        self._credit = self._unread = 0

    @property
    def held(self) -> int:
        return self.resident + self.tenants.nbytes + self.other

    @property
    def room(self) -> int:
        """What can still be kept without spilling anything."""
        return self._ceiling - self._slack - self._ahead - self.held

    def has_room(self, need: int) -> bool:
        """Whether `need` more bytes fit as things stand. Cheap while the limit is far."""
        self._credit -= need
        self._unread += 1
        if self._credit >= 0 and self._unread < _READINGS_APART:
            return True
        self.collect()
        self._unread = 0
        self._credit = self._ceiling - max(self.gauge.used(), self.held) - need
        return self._credit >= 0

    def make_room(self, need: int) -> bool:
        """Spill until `need` more bytes fit. False if they do not fit beside what cannot spill."""
        self.collect()
        self._spill_for(need)
        if self.has_room(need):
            return True
        arena = self.arena
        if arena and (excess := self.gauge.used() + need - self._ceiling) <= arena.idle:
            arena.shrink(excess + self._ahead // 2)
            if self.has_room(need):
                return True
        for _ in range(2):
            self.measure()
            self._spill_for(need)
            if arena:
                arena.shrink(self.gauge.used() + need - self._ceiling)
            if self.has_room(need):
                return True
        return False

    def retrying(self, allocate: Callable[[], T]) -> T:
        """If the allocator refuses what the ledger allowed, its free memory is too fragmented."""
        try:
            return allocate()
        except RuntimeError as error:  # outside the handler, the attempt's tensors are gone
            if not is_refusal(error):
                raise
        self._slack = min(self._slack + self.limit // 20, self.limit // 3)
        # Blocks first: a real tensor leaves through new tiles, which might be refused too.
        for _, _, stamp, block in list(self._queue):
            if stamp == block.stamp:
                self._evict(block)
        while self._leaving:
            self._land(next(iter(self._leaving)))
        self._spill_for(self.limit)
        return allocate()

    def widen(self, ceiling: int) -> None:
        self._ceiling = max(self._ceiling, ceiling)

    def measure(self) -> None:
        self.gauge.trim()
        self._credit = 0
        self.other = max(0, self._unexplained())

    def refresh(self) -> None:
        """Between steps: notice, without a trim, that memory outside the ledger has been freed."""
        self.collect()
        self.other = max(0, min(self.other, self._unexplained()))
        if self.arena:  # loading the next input takes memory that no op announces
            self.arena.shrink(self.gauge.used() + self.limit // 3 - self._ceiling)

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
        """Like `put`, but the block spills at once."""
        self.put(block, tensor)
        self._evict(block)
        while len(self._leaving) > 1:  # no room was made for these, so only two exist at a time
            self._land(next(iter(self._leaving)))

    def get(self, block: Block) -> Tensor:
        if block.tensor is None:
            self._fetch(block)
        if block in self._arriving:
            self._land(block)
        assert block.tensor is not None
        tensor = block.tensor
        if block.ticket is not None and self.room < -self._slack // 2:
            self._evict(block)  # a reader that sweeps up many blocks must not pile them up
        return tensor

    def update(self, block: Block, change: Callable[[Tensor], object]) -> None:
        """Change a block's contents in place."""
        if block in self._leaving:
            self._land(block)
        if block.tensor is None:
            self.retrying(lambda: self._fetch(block))
        if block in self._arriving:
            self._land(block)
        assert block.tensor is not None
        self._forget_copy(block)
        change(block.tensor)

    def prefetch(self, blocks: Iterable[Block]) -> None:
        """Start to read the spilled ones among `blocks`, as far as the read-ahead room goes."""
        allowance = self._ahead - sum(block.nbytes for block in self._arriving)
        for block in blocks:
            if block.tensor is None and block.ticket is not None:
                allowance -= block.nbytes
                if allowance < 0 or not self.make_room(block.nbytes):
                    return
                if block.tensor is None:
                    try:
                        self._fetch(block)
                    except torch.OutOfMemoryError:
                        return

    def rank(self, block: Block) -> None:
        """Queue a block for eviction anew, after its `due` has changed."""
        if block.tensor is None or block in self._leaving:
            return
        block.stamp = now = next(self.clock)
        if block.due:
            heapq.heappush(self._queue, (_DUE, -block.due[-1], now, block))
        else:
            group = _IDLE if block.ticket is None else _COPIED
            heapq.heappush(self._queue, (group, now, now, block))
        if len(self._queue) > self._queue_bound:
            self._queue = sorted(entry for entry in self._queue if entry[2] == entry[3].stamp)
            self._queue_bound = 2 * len(self._queue) + 1024

    def release(self, block: Block) -> None:
        block.due = []
        self._empty(block)

    def collect(self) -> None:
        while self.dead:
            for block in self.dead.popleft():
                self.release(block)

    def close(self) -> None:
        self.below.close()
        self._queue, self._leaving, self._arriving = [], {}, {}
        self.dead = deque(maxlen=0)
        if self.arena:
            self.arena.shrink(self.arena.idle)

    def _unexplained(self) -> int:
        idle = self.arena.idle if self.arena else 0
        return self.gauge.used() - self.resident - self.tenants.nbytes - idle

    def _allocate(self, block: Block, nbytes: int) -> Tensor:
        if self.arena and nbytes >= self.arena.smallest:
            return self.arena.take(nbytes).view(block.dtype).as_strided(block.shape, block.strides)
        return torch.empty_strided(
            block.shape, block.strides, dtype=block.dtype, device=self.device
        )

    def _spill_for(self, need: int) -> None:
        for block in [block for block, transfer in self._leaving.items() if transfer.done()]:
            self._land(block)
        while self.room + self._leaving_bytes < need and self._evict_one():
            pass
        while self._leaving and self.room + self._ahead < need:
            self._land(next(iter(self._leaving)))

    def _evict_one(self) -> bool:
        queue = self._queue
        while queue and queue[0][2] != queue[0][3].stamp:
            heapq.heappop(queue)
        if not queue:
            return self.tenants.evict(None, 0)
        group, since, _, block = queue[0]
        if group == _IDLE and self.tenants.evict(since, None):
            return True
        if group == _DUE and self.tenants.evict(None, self.limit * 2 // 5):
            return True
        self._evict(block)
        return True

    def _evict(self, block: Block) -> None:
        assert block.tensor is not None
        if block in self._arriving or block in self._leaving:
            self._land(block)
        if block.ticket is None:
            began = perf_counter()
            block.ticket, self._leaving[block] = self.below.write(bytes_of(block.tensor))
            self.waited += perf_counter() - began
            block.stamp = -1
            self._leaving_bytes += block.nbytes
            self.spilled += block.nbytes
            self.spilled_by[block.origin] += block.nbytes
        else:
            self._drop(block)

    def _fetch(self, block: Block) -> None:
        assert block.ticket is not None, "a block was read before it was written, or after its end"
        tensor = self._allocate(block, prod(block.shape) * block.dtype.itemsize)
        began = perf_counter()
        self._arriving[block] = self.below.read(block.ticket, bytes_of(tensor))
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
            self.away += 0 if block.ticket is None else block.nbytes

    def _forget_copy(self, block: Block) -> None:
        ticket, block.ticket = block.ticket, None
        if ticket is not None:
            self.away -= block.nbytes if block.tensor is None else 0
            self.below.free(ticket)

    def _empty(self, block: Block) -> None:
        if block in self._arriving or block in self._leaving:
            with suppress(SpillError):  # of data that nobody will read
                self._land(block)
        self._drop(block)
        self._forget_copy(block)
