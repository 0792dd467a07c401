"""The table of the user's large storages: which have memory, and which nodes read them later."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from ...ir.box import is_dense, whole
from ...ir.node import Node
from ...ir.tiles import copy_of, storage_of
from ...memory.block_array import BlockArray, Borrowed
from ...memory.file_backed import is_file_backed, mapping_of
from ...memory.mapped_tensor import MappedTensor
from ...memory.pool import MemoryPool, locked
from ...ops.primitives.movement import expand
from ...ops.primitives.strided_view import View, read_as_type, read_view, write_view
from ...ops.registry import Layout, Unsupported, aten
from ...sizes import KIB
from ..pytorch import torch_private
from .record import State, StorageRecord

TRACKED = 64 * KIB  # smaller storages are left alone
_SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    torch.sparse_csr: ("values", "crow_indices", "col_indices"),
    torch.sparse_bsr: ("values", "crow_indices", "col_indices"),
    torch.sparse_csc: ("values", "ccol_indices", "row_indices"),
    torch.sparse_bsc: ("values", "ccol_indices", "row_indices"),
}


class Offloading(Protocol):
    """What swaps and drops whole storages, on devices where that is quicker than tiles."""

    def bring_back(self, record: StorageRecord) -> None:
        """Make a swapped or dropped storage resident."""

    def make_readable(self, record: StorageRecord) -> None:
        """Make a swapped or dropped storage resident, or lazy if it is too large for that."""

    def host_copy(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a swapped or dropped storage, in host memory."""

    def make_all_lazy(self) -> None:
        """Leave no storage swapped or dropped."""

    def collect(self) -> None:
        """Let go of what was kept for storages that have died."""

    def close(self) -> None:
        """Let go of every transfer and recipe, and leave the table."""

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        """Stop relying on the present values of these tensors."""

    def discard_copy(self, record: StorageRecord) -> None:
        """Give up the D2H copy of a resident storage, whose memory is about to be reused."""

    def forget(self, record: StorageRecord) -> None:
        """Note that a storage has died. This may be called at any time, on any thread."""


class StorageTable:
    """Keeps a record per storage, and counts the bytes that are resident and virtual."""

    pool: MemoryPool

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.smallest = self.tile = TRACKED  # The engine sets these.
        self.records: dict[int, StorageRecord] = {}
        self.offloading: Offloading | None = None
        # All records share this, since each object that one keeps brings a collection nearer.
        self._on_death = lambda reference: self._forget(reference.key)
        self.nbytes = self.state_bytes = 0  # resident, on the device
        self.virtual_bytes = self.freezes = 0
        self.lasting_bytes = self.lasting_resident = 0  # of the state that is being streamed
        self.highest = 0  # the most resident bytes, since someone last set this to zero
        self.is_unwatched = False  # while the budget's own thread passes no dispatch mode
        self.has_earlier_threads = False  # whose ops no dispatch mode sees
        self.position = 0  # the bytes that ops have computed so far, by which storages age
        self.epoch = 0  # grows before the engine reads nodes, when the program may have run
        # The resident storages, the least recently used first. State is all that is no activation:
        # weights, gradients and what the optimiser keeps.
        self.state: OrderedDict[int, StorageRecord] = OrderedDict()
        self.activations: OrderedDict[int, StorageRecord] = OrderedDict()
        # Storages of any size that code which the mode does not see may write to.
        self.exposed: WeakSet[UntypedStorage] = WeakSet()
        self.loans: WeakSet[Node] = WeakSet()  # the nodes that have borrowed any storage
        self._adopted: WeakSet[UntypedStorage] = WeakSet()
        self._loaded: set[int] | None = None  # the keys of those that a `torch.load` still holds

    def find(self, tensor: Tensor) -> StorageRecord | None:
        return self.records.get(torch_private.storage_key(tensor))

    def find_weight(self, tensor: Tensor) -> StorageRecord | None:
        """Do what `find` does, and note whether the tensor is a parameter or a view of one."""
        record = self.find(tensor)
        if record is not None and not record.is_weight:
            weight = torch_private.base_of(tensor) if type(tensor) is Tensor else tensor
            if weight is not None and issubclass(type(weight), Parameter):
                record.is_weight = True
        return record

    def virtual_records(self) -> list[StorageRecord]:
        return [record for record in list(self.records.values()) if record.is_virtual]

    def track(self, tensor: Tensor, activation: bool = False) -> StorageRecord:
        """Return the record of a tensor's storage, after making it or bringing it up to date."""
        record, storage = self.find(tensor), storage_of(tensor)
        record = record or self._new_record(storage, activation)
        # Loading and copying a storage show it as bytes first, and only then with its real type.
        retyped = (
            record.dtype == torch.uint8 != tensor.dtype and not record.nbytes % tensor.itemsize
        )
        if not record.is_virtual and (record.nbytes != storage.nbytes() or retyped):
            self._uncount(record)
            self.lasting_bytes += record.is_lasting * (storage.nbytes() - record.nbytes)
            record.nbytes, record.dtype = storage.nbytes(), tensor.dtype
            record.view = view = View.of(tensor)
            dense = tensor.is_contiguous() or is_dense(view.shape, view.strides)
            if tensor.nbytes != record.nbytes or not dense:
                record.dtype = torch.uint8 if record.nbytes % tensor.itemsize else tensor.dtype
                record.view = View((record.nbytes // record.dtype.itemsize,), (1,))
            if tensor.device == self.device and not is_file_backed(storage):
                self._count(record)
        return record

    def register(self, tensor: Tensor, activation: bool) -> None:
        """Track the tensor's storage if it is large and on the device."""
        if tensor.device != self.device or tensor.is_quantized or tensor.is_nested:
            return
        if torch_private.is_transformed(tensor):
            return
        storage = storage_of(tensor)
        nbytes, is_new = storage.nbytes(), torch_private.key_of(storage) not in self.records
        if is_new and nbytes < self.smallest:
            return
        is_usual = is_new and nbytes == tensor.nbytes and tensor.is_contiguous()
        if is_usual and storage.resizable() and self._loaded is None:
            self.add_result(tensor, nbytes, activation).is_exposed = storage in self.exposed
        else:
            self.track(tensor, activation)

    def add_result(self, tensor: Tensor, nbytes: int, activation: bool) -> StorageRecord:
        """Do quickly what `register` does, for a result that is large and on the device."""
        storage = storage_of(tensor)
        key = torch_private.key_of(storage)
        if key in self.records or storage.nbytes() != nbytes:
            return self.track(tensor, activation)
        reference = torch_private.storage_ref(storage, self._on_death)
        record = self.records[key] = StorageRecord(key, reference, activation)
        record.nbytes, record.dtype = nbytes, tensor.dtype
        record.view = _dense_view(tensor.shape, tensor.stride())
        self._count(record)
        return record

    def touch(self, records: Iterable[StorageRecord]) -> None:
        """Note that these storages are being used now."""
        for record in records:
            if record.counted:
                record.used, record.position = next(self.pool.ticks), self.position
                (self.activations if record.activation else self.state).move_to_end(record.key)

    def new_virtual(self, node: Node, layout: Layout, activation: bool) -> Tensor:
        """Return a tensor without memory, whose values are those of `node`."""
        tensor = torch_private.new_virtual(layout, node.nbytes, self.device)
        self.add_lazy(storage_of(tensor), View.of(tensor), node, activation)
        return tensor

    def add_lazy(self, storage: UntypedStorage, view: View, node: Node, activation: bool) -> None:
        """Keep a record of a storage without memory, of which `view` shows the values of `node`."""
        record = self._new_record(storage, activation)
        record.nbytes, record.view, record.dtype = node.nbytes, view, node.dtype
        record.move_to(State.LAZY, node)
        self.virtual_bytes += record.nbytes

    def new_queued(self, layout: Layout, nbytes: int) -> Tensor:
        """Return a tensor without memory, for the result of a call that will run later."""
        tensor = torch_private.new_virtual(layout, nbytes, self.device)
        record = self._new_record(storage_of(tensor), activation=False)
        record.nbytes, record.view, record.dtype = nbytes, View.of(tensor), layout.dtype
        record.move_to(State.QUEUED)
        self.virtual_bytes += nbytes
        return tensor

    def abandon(self, record: StorageRecord) -> None:
        """Stop tracking a storage, as if it had died."""
        self._forget(record.key)

    def set_lasting(self, record: StorageRecord, is_lasting: bool) -> None:
        """Note whether a storage is streamed. One that is, is no activation from then on."""
        is_counted = record.counted
        self._uncount(record)
        self.lasting_bytes += (is_lasting - record.is_lasting) * record.nbytes
        record.is_lasting, record.activation = is_lasting, record.activation and not is_lasting
        if is_counted:
            self._count(record)

    def hand_over(self, record: StorageRecord, table: "StorageTable", node: Node) -> None:
        """Move a lazy storage to another engine's table, where `node` gives the same values."""
        if (storage := record.storage()) is not None:
            self._forget(record.key)
            table.add_lazy(storage, record.view, node, activation=True)

    def node_of(self, tensor: Tensor) -> Node:
        """Return a node with the tensor's present values, which later writes do not change."""
        if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested:
            raise Unsupported
        if torch_private.is_transformed(tensor):
            raise Unsupported
        record = self.find(tensor)
        if record is not None and record.is_virtual and record.node is None and self.offloading:
            self.offloading.make_readable(record)
        if record is not None and record.node is not None:
            if tensor.dtype != record.dtype:
                base, strides = read_as_type(record.node, record.view.strides, tensor.dtype)
                return read_view(base, strides, View.of(tensor))
            return read_view(record.node, record.view.strides, View.of(tensor))
        extents = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.stride())]
        distinct = tensor.as_strided(extents, tensor.stride())
        if distinct.nbytes < self.smallest:
            return expand(_borrow(copy_of(distinct)), tensor.shape)
        is_unknown = record is None
        record, key = self.track(tensor), (View.of(distinct), tensor.dtype)
        record.is_exposed |= is_unknown
        if record.borrows is None:
            record.borrows = WeakValueDictionary()
        if not record.counted and (mapped := self._in_place(distinct)):
            record.borrows[mapped.serial] = mapped  # The next op may find other values there.
            self.loans.add(mapped)
            return expand(mapped, tensor.shape)
        if (borrow := record.borrows.get(key)) is None:
            borrow = record.borrows[key] = _borrow(distinct)
            self.loans.add(borrow)
        return expand(borrow, tensor.shape)

    def write(self, record: StorageRecord, tensor: Tensor, new: Node) -> None:
        """Write the values of `new` through a tensor whose storage is lazy."""
        assert record.node is not None
        base, strides = read_as_type(record.node, record.view.strides, tensor.dtype)
        node, strides = write_view(base, strides, View.of(tensor), new)
        record.dtype = node.dtype
        record.view = View(node.shape, strides)
        record.move_to(State.LAZY, node)

    def copy_on_write(
        self, record: StorageRecord, spill: bool = False, unseen: bool = False
    ) -> None:
        """Give the nodes that read this resident storage a copy, so that it is free to change.

        If it only might change `unseen`, a mapped file is not copied, since it is checked instead.
        """
        if not record.borrows:
            return
        self.epoch += 1
        with self.locked([record]):
            for key, borrow in list(record.borrows.items()):
                assert isinstance(borrow.data, Borrowed)
                tensor = borrow.data.tensor
                if unseen and isinstance(borrow.data, MappedTensor):
                    continue
                if tensor.device != self.device:
                    borrow.data = Borrowed(copy_of(borrow.data.read(whole(tensor.shape))))
                else:
                    roomy = not spill and tensor.nbytes <= self.pool.limit // 8
                    roomy = roomy and self.pool.make_room(tensor.nbytes)
                    borrow.data = BlockArray.copy(
                        self.pool, borrow.data, self.tile, spill=not roomy
                    )
                record.borrows.pop(key, None)
                self.loans.discard(borrow)

    def has_escaped(self, record: StorageRecord) -> bool:
        """Return whether code that the mode does not see may hold the storage's address."""
        storage = record.storage()
        if storage is None or record.stays or record.is_escaped:
            return True
        if record.is_virtual:
            return False
        # NumPy, DLPack, mapped files and shared memory all give storages of a fixed size.
        if not storage.resizable() and storage not in self._adopted:
            return True
        return storage.device.type == "cpu" and storage.is_shared()

    def may_change_unseen(self, record: StorageRecord) -> bool:
        """Return whether work that runs later needs a copy of the storage's present values."""
        return record.is_exposed or self.is_unwatched or self.has_escaped(record)

    def escape(self, tensors: Iterable[Tensor]) -> None:
        """Note that other code has the addresses of these resident tensors, for good."""
        for tensor in filter(torch_private.storage_key, tensors):
            self.exposed.add(storage_of(tensor))
            if (record := self.find(tensor)) is not None:
                record.escape()

    def escape_parts(self, sparse: Tensor) -> None:
        """Keep the parts of a sparse tensor in place, since its views pass no engine."""
        for part in parts_of(sparse):
            self.register(part, activation=False)
            if record := self.find(part):
                record.escape()

    def can_move(self, record: StorageRecord, despite_locks: int = 0) -> bool:
        """Return whether a resident storage may lose its memory now."""
        if record.busy > despite_locks or not record.counted or self.has_escaped(record):
            return False
        names = torch_private.python_references(record.storage) - (record.held is not None)
        return not names or record.key in (self._loaded or ())

    def adopt(self, tensor: Tensor) -> Tensor:
        """Let memory from a checkpoint spill. Its size is fixed, but nothing else knows of it."""
        if tensor.device != self.device or torch_private.storage_size(tensor) < self.smallest:
            return tensor
        if not torch_private.CAN_SWAP:
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(storage_of(tensor).clone(), *layout)
        self._adopted.add(storage_of(tensor))
        return tensor

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Let new storages be evicted meanwhile, although Python names them."""
        before, self._loaded = self._loaded, self._loaded or set()
        try:
            yield
        finally:
            self._loaded = before

    def make_lazy(self, record: StorageRecord, spill: bool) -> None:
        """Cut a resident storage into blocks, which with `spill` leave the device at once."""
        storage = record.storage()  # its last borrow may be all that keeps it alive
        assert storage is not None
        node = self.node_of(record.tensor())
        self.copy_on_write(record, spill)
        if self.offloading:
            self.offloading.discard_copy(record)
        self.release(record, State.LAZY, node)

    def release(self, record: StorageRecord, state: State, node: Node | None = None) -> None:
        """Free the memory of a resident storage whose values can be had without it."""
        if (storage := record.storage()) is not None:
            torch_private.release_memory(storage)
            self._uncount(record)
            record.move_to(state, node)
            self.virtual_bytes += record.nbytes

    def make_resident(self, record: StorageRecord, in_file: bool = False) -> None:
        """Note that a virtual storage has been given memory and its values."""
        record.move_to(State.MAPPED if in_file else State.RESIDENT)
        record.borrows = None
        self.virtual_bytes -= record.nbytes
        if not in_file:
            self._count(record)

    def evict(self, unused_since: int | None, state_above: int) -> bool:
        """Spill the oldest storage that can move, as `UserTensors.evict` describes."""
        if self.freezes:
            return False
        candidates = list(self.activations.values())
        if self.state_bytes > state_above:
            # What no node has borrowed is optimiser state, which is idle until the step ends.
            state = list(self.state.values())
            candidates += state if unused_since is None else [s for s in state if s.borrows is None]
        for record in candidates:
            is_idle = unused_since is None or record.used <= unused_since
            if is_idle and record.nbytes >= self.smallest and self.can_move(record):
                self.make_lazy(record, spill=True)
                return True
        return False

    locked = staticmethod(locked)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Keep every resident storage from being evicted meanwhile."""
        self.freezes += 1
        try:
            yield
        finally:
            self.freezes -= 1

    def _in_place(self, tensor: Tensor) -> Node | None:
        """Return a node that reads a mapped file, unless a copy would be safer and do no harm."""
        mapping = mapping_of(storage_of(tensor))
        if mapping is None or (mapping.is_writable and tensor.nbytes < self.pool.limit // 8):
            return None
        node = Node(tensor.shape, tensor.dtype)
        node.data = MappedTensor(tensor, mapping, lambda: self.epoch)
        return node

    def _new_record(self, storage: UntypedStorage, activation: bool) -> StorageRecord:
        key = torch_private.key_of(storage)
        reference = torch_private.storage_ref(storage, self._on_death)
        record = self.records[key] = StorageRecord(key, reference, activation)
        record.is_exposed = storage in self.exposed
        if self._loaded is not None:
            self._loaded.add(key)
        return record

    def _forget(self, key: int) -> None:
        record = self.records.pop(key, None)
        if record is not None:
            self._uncount(record)
            if record.is_lasting:
                self.set_lasting(record, False)
            if record.is_virtual:
                self.virtual_bytes -= record.nbytes
                record.move_to(State.RESIDENT)  # which lets go of its node
            if self.offloading:
                self.offloading.forget(record)

    def _count(self, record: StorageRecord) -> None:
        record.counted, record.used, record.position = True, next(self.pool.ticks), self.position
        self.nbytes += record.nbytes
        if self.nbytes > self.highest:
            self.highest = self.nbytes
        self.state_bytes += 0 if record.activation else record.nbytes
        if record.is_lasting:
            self.lasting_resident += record.nbytes
        (self.activations if record.activation else self.state)[record.key] = record

    def _uncount(self, record: StorageRecord) -> None:
        if record.counted:
            record.counted = False
            self.nbytes -= record.nbytes
            self.state_bytes -= 0 if record.activation else record.nbytes
            if record.is_lasting:
                self.lasting_resident -= record.nbytes
            del (self.activations if record.activation else self.state)[record.key]


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Return the values and indices of a sparse tensor, and nothing for any other."""
    return [getattr(aten, name)(tensor) for name in _SPARSE_PARTS.get(tensor.layout, ())]


@lru_cache(1024)
def _dense_view(shape: torch.Size, strides: tuple[int, ...]) -> View:
    return View(tuple(shape), strides)


def _borrow(tensor: Tensor) -> Node:
    node = Node(tensor.shape, tensor.dtype)
    node.data = Borrowed(tensor)
    return node
