"""Moves whole storages between the device and its backing store, beside the kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...ir.node import Node
from ...ir.tiles import storage_of
from ...memory.block_array import BlockArray, Borrowed
from ...memory.oom import InternalOOM
from ...memory.tiers.base import Transfer
from ..pytorch import torch_private
from ..storage.record import State, StorageRecord
from ..storage.table import StorageTable


@dataclass(slots=True)
class D2HCopy:
    handle: Any
    transfer: Transfer | None  # None if the kernels have already waited for it
    done_at: float  # by the cost model's clock

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()


@dataclass(slots=True)
class H2DCopy:
    buffer: Tensor
    transfer: Transfer
    done_at: float = 0.0


class Swapper:
    """A D2H copy starts while its storage is still resident, and an H2D copy before it is needed.

    An H2D copy goes into a buffer of its own. The storage only gets that memory once the kernels
    wait for the copy, so code that bypasses the mode can never read half of it.
    """

    def __init__(self, storages: StorageTable) -> None:
        self.storages, self.pool = storages, storages.pool
        self.d2h_copies: dict[StorageRecord, D2HCopy] = {}  # of resident storages
        self.handles: dict[StorageRecord, Any] = {}  # of swapped storages
        self.h2d_copies: dict[StorageRecord, H2DCopy] = {}
        self.returned: list[
            StorageRecord
        ] = []  # lasting storages that came back while a recipe needed them
        self.d2h_bytes = self.h2d_bytes = 0

    def start_d2h(self, record: StorageRecord, done_at: float) -> None:
        storage = record.storage()
        assert storage is not None
        handle, transfer = self.pool.backing_store.write(bytes_in(storage))
        self.d2h_copies[record] = D2HCopy(handle, transfer, done_at)
        self.d2h_bytes += record.nbytes
        self.pool.spilled += record.nbytes

    def swap_out(self, record: StorageRecord) -> None:
        """Free the memory of a storage whose D2H copy has started."""
        self.d2h_copies[record].wait()
        self.handles[record] = self.d2h_copies.pop(record).handle
        self.d2h_bytes -= record.nbytes
        self.pool.away += record.nbytes
        self.storages.release(record, State.SWAPPED)

    def start_h2d(self, record: StorageRecord) -> H2DCopy:
        """Begin to fetch a swapped storage. The allocator may refuse its buffer."""
        buffer = torch.empty(record.nbytes, dtype=torch.uint8, device=self.storages.device)
        self.h2d_copies[record] = H2DCopy(
            buffer, self.pool.backing_store.read(self.handles[record], buffer)
        )
        self.h2d_bytes += record.nbytes
        self.pool.fetched += record.nbytes
        return self.h2d_copies[record]

    def finish_h2d(self, record: StorageRecord) -> Tensor:
        """Return the buffer of an H2D copy, which later kernels may read or reuse."""
        h2d = self.h2d_copies.pop(record)
        self.h2d_bytes -= record.nbytes
        h2d.transfer.wait()
        return h2d.buffer

    def _read(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a swapped storage, in a buffer on the device."""
        if record not in self.h2d_copies:
            if not self.pool.make_room(record.nbytes):
                raise InternalOOM(record.nbytes)
            self.pool.retrying(lambda: self.start_h2d(record))
        return self.finish_h2d(record)

    def host_copy(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a swapped storage, in host memory."""
        memory = torch.empty(record.nbytes, dtype=torch.uint8, device="cpu")
        self.pool.backing_store.read_to_host(self.handles[record], memory)
        return memory

    def make_lazy(self, record: StorageRecord) -> None:
        """Cut a swapped storage into spilled blocks, so that it need never come back whole."""
        view, node = record.view, Node(record.view.shape, record.dtype)
        values = self.host_copy(record).view(record.dtype).as_strided(view.shape, view.strides)
        node.data = BlockArray.copy(self.pool, Borrowed(values), self.storages.tile, spill=True)
        record.move_to(State.LAZY, node)
        self.discard(record)

    def swap_in(self, record: StorageRecord, keep_copy: bool) -> None:
        """Make a storage resident. With `keep_copy`, it can leave again without a D2H copy."""
        if record.is_lasting and record.held is not None:
            self.returned.append(record)
        install(self.storages, record, storage_of(self._read(record)))
        if keep_copy:
            handle = self.handles.pop(record)
            self.d2h_copies[record] = D2HCopy(handle, None, 0.0)
            self.d2h_bytes += record.nbytes
            self.pool.away -= record.nbytes
        else:
            self.discard(record)

    def discard(self, record: StorageRecord) -> None:
        """Give up every copy of a storage, which has died, has come back, or will change."""
        if (d2h := self.d2h_copies.pop(record, None)) is not None:
            self.d2h_bytes -= record.nbytes
            d2h.wait()
            self.pool.backing_store.free(d2h.handle)
        if record in self.h2d_copies:
            self.finish_h2d(record)
        if (handle := self.handles.pop(record, None)) is not None:
            self.pool.away -= record.nbytes
            self.pool.backing_store.free(handle)

    def close(self) -> None:
        """Let go of every transfer now. A forked child must not be left to free their events."""
        for record in [*self.d2h_copies, *self.h2d_copies]:
            self.discard(record)
        self.handles.clear()


def bytes_in(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def install(storages: StorageTable, record: StorageRecord, memory: UntypedStorage) -> None:
    """Make a virtual storage resident, with the values in `memory`, which nothing else uses."""
    storage = record.storage()
    if storage is None:
        return
    assert memory.nbytes() == record.nbytes
    if torch_private.CAN_SWAP:
        torch_private.materialize(storage, record.nbytes, memory)
    else:
        storages.pool.make_room(2 * record.nbytes)
        storages.pool.retrying(lambda: torch_private.materialize(storage, record.nbytes))
        bytes_in(storage).copy_(bytes_in(memory))
    storages.make_resident(record)
