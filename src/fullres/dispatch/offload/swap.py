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
class Download:
    handle: Any
    transfer: Transfer | None  # None if the kernels have already waited for it
    done_at: float  # by the cost model's clock

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()


@dataclass(slots=True)
class Upload:
    buffer: Tensor
    transfer: Transfer
    done_at: float = 0.0


class Swapper:
    """A download starts while its storage is still resident, and an upload before it is needed.

    An upload goes into a buffer of its own. The storage only gets that memory once the kernels
    wait for the copy, so code that bypasses the mode can never read half of it.
    """

    def __init__(self, storages: StorageTable) -> None:
        self.storages, self.pool = storages, storages.pool
        self.downloads: dict[StorageRecord, Download] = {}  # of resident storages
        self.handles: dict[StorageRecord, Any] = {}  # of swapped storages
        self.uploads: dict[StorageRecord, Upload] = {}
        self.returned: list[
            StorageRecord
        ] = []  # lasting storages that came back while a recipe needed them
        self.downloaded_bytes = self.uploading_bytes = 0

    def start_download(self, record: StorageRecord, done_at: float) -> None:
        storage = record.storage()
        assert storage is not None
        handle, transfer = self.pool.below.write(bytes_in(storage))
        self.downloads[record] = Download(handle, transfer, done_at)
        self.downloaded_bytes += record.nbytes
        self.pool.spilled += record.nbytes

    def swap_out(self, record: StorageRecord) -> None:
        """Free the memory of a storage whose download has started."""
        self.downloads[record].wait()
        self.handles[record] = self.downloads.pop(record).handle
        self.downloaded_bytes -= record.nbytes
        self.pool.away += record.nbytes
        self.storages.release(record, State.SWAPPED)

    def start_upload(self, record: StorageRecord) -> Upload:
        """Begin to fetch a swapped storage. The allocator may refuse its buffer."""
        buffer = torch.empty(record.nbytes, dtype=torch.uint8, device=self.storages.device)
        self.uploads[record] = Upload(buffer, self.pool.below.read(self.handles[record], buffer))
        self.uploading_bytes += record.nbytes
        self.pool.fetched += record.nbytes
        return self.uploads[record]

    def finish_upload(self, record: StorageRecord) -> Tensor:
        """Return the buffer of an upload, which later kernels may read or reuse."""
        upload = self.uploads.pop(record)
        self.uploading_bytes -= record.nbytes
        upload.transfer.wait()
        return upload.buffer

    def _read(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a swapped storage, in a buffer on the device."""
        if record not in self.uploads:
            if not self.pool.make_room(record.nbytes):
                raise InternalOOM(record.nbytes)
            self.pool.retrying(lambda: self.start_upload(record))
        return self.finish_upload(record)

    def host_copy(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a swapped storage, in host memory."""
        memory = torch.empty(record.nbytes, dtype=torch.uint8, device="cpu")
        self.pool.below.read_to_host(self.handles[record], memory)
        return memory

    def make_lazy(self, record: StorageRecord) -> None:
        """Cut a swapped storage into spilled blocks, so that it need never come back whole."""
        view, node = record.view, Node(record.view.shape, record.dtype)
        values = self.host_copy(record).view(record.dtype).as_strided(view.shape, view.strides)
        node.data = BlockArray.copy(self.pool, Borrowed(values), self.storages.tile, spill=True)
        record.move_to(State.LAZY, node)
        self.discard(record)

    def swap_in(self, record: StorageRecord, keep_copy: bool) -> None:
        """Make a storage resident. With `keep_copy`, it can leave again without a download."""
        if record.is_lasting and record.held is not None:
            self.returned.append(record)
        install(self.storages, record, storage_of(self._read(record)))
        if keep_copy:
            handle = self.handles.pop(record)
            self.downloads[record] = Download(handle, None, 0.0)
            self.downloaded_bytes += record.nbytes
            self.pool.away -= record.nbytes
        else:
            self.discard(record)

    def discard(self, record: StorageRecord) -> None:
        """Give up every copy of a storage, which has died, has come back, or will change."""
        if (download := self.downloads.pop(record, None)) is not None:
            self.downloaded_bytes -= record.nbytes
            download.wait()
            self.pool.below.free(download.handle)
        if record in self.uploads:
            self.finish_upload(record)
        if (handle := self.handles.pop(record, None)) is not None:
            self.pool.away -= record.nbytes
            self.pool.below.free(handle)

    def close(self) -> None:
        """Let go of every transfer now. A forked child must not be left to free their events."""
        for record in [*self.downloads, *self.uploads]:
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
