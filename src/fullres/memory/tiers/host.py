"""A GPU's backing store: slabs of host memory, filled on side streams, and then the disk.

Four waits keep it right, and each has a method of its own:

    D2H copy   after the kernels that made the block              `_after_kernels`
    H2D copy     after the kernels that last used its buffer,       `_after_kernels`
               and after the D2H copy that it reads               `_after_d2h`
    kernels    after a copy, before they read or reuse its buffer `StreamCopy.wait`
    the host   after a copy, before it reads or reuses a slab     `_until_copied`
"""

import mmap
import sys
import warnings
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ...errors import SpillError
from ...ir.box import Interval
from ...sizes import MIB, format_size
from ..free_list import FreeList
from .base import Transfer
from .disk import Disk, DiskHandle

SLAB = 64 * MIB  # a power of two, to which PyTorch's pinned allocator would round it anyway
SMALLEST_SLAB = 2 * MIB  # a block takes one copy for each slab that it touches
_WIPE_ON_FORK = 18  # `MADV_WIPEONFORK`, which Python does not name
_MOST_RETIRED = 8 * SLAB  # bytes that are freed, but whose last copy may still be queued


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Streams(Protocol):
    """The calls that involve the device."""

    device: torch.device
    up: Any
    down: Any

    def current(self) -> Any: ...

    def record(self, stream: Any) -> Event: ...

    def wait(self, stream: Any, event: Any) -> None: ...

    def copy(self, stream: Any, destination: Tensor, source: Tensor) -> None: ...

    def pin(self, nbytes: int) -> Tensor: ...

    def rates(self) -> tuple[float, float]:
        """Return the bytes per second of PCIe, and of pinning host memory."""


class StreamCopy:
    def __init__(self, streams: Streams, event: Event) -> None:
        self._streams, self._event = streams, event

    def done(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._streams.wait(self._streams.current(), self._event)


@dataclass(eq=False, slots=True)
class HostHandle:
    nbytes: int
    runs: list[Interval]  # empty once it has moved on to the disk
    last_copy: Event
    record: DiskHandle | None = None


class Host:
    """Keeps spilled bytes in slabs, and moves the oldest on to the disk when those are full."""

    def __init__(self, streams: Streams, disk: Disk, limit: int, pinned_limit: int) -> None:
        self.streams, self.disk, self.limit, self.pinned_limit = streams, disk, limit, pinned_limit
        self.slab = min(SLAB, 1 << max(limit // 4, SMALLEST_SLAB).bit_length() - 1)
        self.slabs: list[Tensor] = []
        self.extents = FreeList()  # addresses run through the slabs, one after the other
        self._handles: dict[HostHandle, None] = {}  # those in the slabs, the oldest first
        self._retired: deque[tuple[Event, list[Interval]]] = deque()
        self._sinking: tuple[HostHandle, Transfer] | None = None
        self._pinned = self._in_use = 0

    @property
    def bytes_per_second(self) -> float:
        on_disk = self.disk.extents.size - self.disk.extents.available
        share = on_disk / (on_disk + self._in_use or 1)
        return 1 / (1 / self.streams.rates()[0] + share / self.disk.bytes_per_second)

    @property
    def capacity(self) -> int:
        return self.limit - self.slab - self._in_use

    @property
    def size(self) -> int:
        return self.extents.size

    def delay(self, nbytes: int) -> float:
        """Return how long pinning, a pageable copy or a write to disk would block the host."""
        copy_rate, pinning = self.streams.rates()
        needed = self._in_use + nbytes
        if needed > max(self.limit, self.extents.size):
            return nbytes / self.disk.bytes_per_second
        if needed > max(self.pinned_limit, self._pinned):
            return 2 * nbytes / copy_rate
        return 0.0 if needed <= self._pinned else max(needed - self._pinned, self.slab) / pinning

    def prepare(self, nbytes: int, seconds: float) -> None:
        """Pin slabs for that many bytes, as far as that takes no more than `seconds`."""
        nbytes = min(nbytes, self._pinned + int(seconds * self.streams.rates()[1]))
        while self.extents.size + self.slab <= min(nbytes, self.limit, self.pinned_limit):
            self._grow()

    def write(self, data: Tensor) -> tuple[HostHandle, StreamCopy]:
        streams, runs = self.streams, self._take(data.nbytes)
        self._after_kernels(streams.down)
        for piece, part in self._pairs(runs, data):
            streams.copy(streams.down, piece, part)
        handle = HostHandle(data.nbytes, runs, streams.record(streams.down))
        self._handles[handle] = None
        self._in_use += handle.nbytes
        return handle, StreamCopy(streams, handle.last_copy)

    def read(self, handle: HostHandle, into: Tensor) -> StreamCopy:
        streams, runs = self.streams, handle.runs
        if runs:
            self._after_d2h(handle)
        else:
            assert handle.record is not None
            runs = self._take(handle.nbytes)
            try:
                self.disk.read(handle.record, *self._pieces(runs, handle.nbytes)).wait()
            except BaseException:
                self.extents.give(runs)
                raise
        self._after_kernels(streams.up)
        for piece, part in self._pairs(runs, into):
            streams.copy(streams.up, part, piece)
        handle.last_copy = streams.record(streams.up)
        if not handle.runs:
            self._retired.append((handle.last_copy, runs))
        return StreamCopy(streams, handle.last_copy)

    def read_to_host(self, handle: HostHandle, into: Tensor) -> None:
        if not handle.runs:
            assert handle.record is not None
            return self.disk.read_to_host(handle.record, into)
        self._until_copied(handle.last_copy)
        torch.cat(self._pieces(handle.runs, handle.nbytes), out=into)

    def expect(self, handle: HostHandle) -> None:
        if not handle.runs and handle.record is not None:
            self.disk.expect(handle.record)

    def free(self, handle: HostHandle) -> None:
        try:
            if self._sinking and self._sinking[0] is handle:
                self._finish_sinking()
        finally:
            self._retire(handle)
            if handle.record is not None:
                self.disk.free(handle.record)

    def unpin(self) -> bool:
        """Make half of the pinned slabs pageable, and return whether there were any."""
        count = self._pinned // self.slab
        if count:
            self._until_idle()
            if self._sinking:
                self._finish_sinking()
            for place in range(count // 2, count):
                self.slabs[place] = _pageable(self.slab).copy_(self.slabs[place])
            self.pinned_limit = self._pinned = count // 2 * self.slab
        return count > 0

    def close(self) -> None:
        self._until_idle()
        self.disk.close()
        # A forked child aborts if its garbage collector is left to free an event.
        self.slabs, self._handles, self._retired, self._sinking = [], {}, deque(maxlen=0), None

    def _until_idle(self) -> None:
        for stream in (self.streams.up, self.streams.down):
            self.streams.record(stream).synchronize()

    def _after_kernels(self, stream: Any) -> None:
        self.streams.wait(stream, self.streams.record(self.streams.current()))

    def _after_d2h(self, handle: HostHandle) -> None:
        self.streams.wait(self.streams.up, handle.last_copy)

    def _until_copied(self, event: Event) -> None:
        event.synchronize()

    def _retire(self, handle: HostHandle) -> None:
        if handle.runs:
            self._retired.append((handle.last_copy, handle.runs))
            handle.runs = []
            self._in_use -= handle.nbytes
            self._handles.pop(handle, None)

    def _take(self, nbytes: int) -> list[Interval]:
        extents, wanted = self.extents, FreeList.rounded(nbytes)
        while self._retired and self._retired[0][0].query():
            extents.give(self._retired.popleft()[1])
        while extents.available < wanted:
            # The host runs far ahead of the copies. Past a point, it had better wait than grow.
            retired = extents.size - extents.available - self._in_use
            would_pin = extents.size + self.slab <= self.pinned_limit
            waits = self._retired and (retired > _MOST_RETIRED or not would_pin)
            if extents.size + self.slab <= self.limit and not waits:
                self._grow()
            elif self._retired:
                self._until_copied(self._retired[0][0])
                extents.give(self._retired.popleft()[1])
            elif self._sinking or self._start_sinking():
                self._finish_sinking()
            else:
                self._grow()  # one block must pass through, however low the limit
        full = extents.size + self.slab > self.limit and extents.available < 2 * wanted
        if full and not self._sinking and not self._retired:
            with suppress(SpillError):  # a full disk is no error until the room is needed
                self._start_sinking()  # in the background, for the next block
        return extents.take(nbytes)

    def _start_sinking(self) -> bool:
        """Start to move the oldest bytes to the disk, since the backward pass needs them last."""
        handle = next(iter(self._handles), None)
        if handle is not None:
            self._until_copied(handle.last_copy)
            handle.record, job = self.disk.write(*self._pieces(handle.runs, handle.nbytes))
            self._sinking = handle, job
        return handle is not None

    def _finish_sinking(self) -> None:
        assert self._sinking is not None
        (handle, job), self._sinking = self._sinking, None
        assert handle.record is not None
        try:
            job.wait()
        except Exception:
            self.disk.free(handle.record)
            handle.record = None
            raise
        self._retire(handle)

    def _grow(self) -> None:
        slab = None
        if self.extents.size + self.slab <= self.pinned_limit:
            try:
                slab = self.streams.pin(self.slab)
                self._pinned += self.slab
            except RuntimeError:
                self.pinned_limit = 0
                warnings.warn(
                    f"fullres: the system would not pin more than {format_size(self.extents.size)} "
                    "of host memory. Going on with pageable memory, which is slower to copy.",
                    stacklevel=2,
                )
        if slab is None:
            slab = _pageable(self.slab)
        self.slabs.append(slab)
        self.extents.grow(self.slab)

    def _pairs(self, runs: list[Interval], data: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Pair each piece of a slab with its part of a flat tensor."""
        pieces = self._pieces(runs, data.nbytes)
        return zip(pieces, data.split([p.nbytes for p in pieces]) if len(pieces) > 1 else [data])

    def _pieces(self, runs: list[Interval], nbytes: int) -> list[Tensor]:
        pieces = []
        for lo, hi in runs:
            while lo < hi and nbytes:
                slab, offset = divmod(lo, self.slab)
                count = min(hi - lo, self.slab - offset, nbytes)
                pieces.append(self.slabs[slab][offset : offset + count])
                lo, nbytes = lo + count, nbytes - count
        return pieces


def _pageable(nbytes: int) -> Tensor:
    """Return a slab that a forked loader worker does not inherit.

    Otherwise each page that is written after a fork would exist twice.
    """
    if sys.platform != "linux":
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # before Linux 4.14
        memory.madvise(_WIPE_ON_FORK)
    return torch.frombuffer(memory, dtype=torch.uint8)
