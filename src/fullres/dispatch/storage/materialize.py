"""Makes virtual storages resident again, or on a CPU maps them from a file."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from ...errors import FullresError
from ...ir.box import Box, Grid, ceil_div, channels_last, volume
from ...ir.node import Node
from ...ir.tiles import crop, empty_in_layout, storage_of
from ...memory.block_array import BlockArray
from ...memory.oom import InternalOOM
from ...memory.tiers.mmap import mapped_bytes
from ...memory.tiers.spill_dir import SpillDir
from ...ops.primitives.map import Filled
from ...ops.registry import Unsupported
from ...runtime.executor import Executor
from ..pytorch import torch_private
from .record import State, StorageRecord
from .table import StorageTable

_READ_AHEAD = 4  # blocks
_ALIGNMENT = 64  # bytes


class Materializer:
    def __init__(self, storages: StorageTable, executor: Executor, folder: SpillDir) -> None:
        self.storages, self.executor, self.folder = storages, executor, folder
        self.pool = executor.pool
        self.on_host = executor.costs.backend.is_host
        self.can_map = torch_private.CAN_SWAP and self.on_host
        # Small results of a backward pass, by key. They wait, so that one pipeline can serve many.
        self.waiting: dict[int, StorageRecord] = {}

    def compute(self, nodes: Collection[Node], also: Collection[Node] = ()) -> None:
        """Compute these nodes, and with them the waiting results, which hold large inputs alive."""
        self.storages.epoch += 1
        if also or any(node.data is None for node in nodes):
            waiting = [record.node for record in self.waiting.values() if record.node is not None]
            self.executor.compute([*nodes, *waiting], also)

    def evaluate(self, records: Sequence[StorageRecord]) -> None:
        """Compute what these storages hold, so that it can be copied out."""
        self.compute([s.node for s in records if s.node and not isinstance(s.node.tile_op, Filled)])

    def materialize(
        self, records: Sequence[StorageRecord], *, anywhere: bool = False, blank: bool = False
    ) -> None:
        """Give these storages memory and their values, or raise `InternalOOM`.

        With `anywhere`, one that does not fit a CPU's budget goes to a file, or else over the
        limit. With `blank`, its values are about to be overwritten.
        """
        if not blank:
            self.evaluate(records)
        for record in records:
            storage, node = record.storage(), record.node
            if node is None and record.is_virtual and self.storages.offloading:
                self.storages.offloading.bring_back(record)
            if storage is None or node is None:
                continue
            in_file = False
            if not self._make_room(record.nbytes, anywhere):
                if not anywhere or not self.on_host:
                    raise InternalOOM(record.nbytes)
                in_file = self.can_map
            if in_file:
                torch_private.materialize(storage, record.nbytes, storage_of(self._to_file(record)))
                storage.fullres_mapped = True  # type: ignore[attr-defined]
            else:
                with self.storages.locked([record]):
                    self.pool.retrying(partial(torch_private.materialize, storage, record.nbytes))
            self.storages.make_resident(record, in_file)
            try:
                if not blank and not in_file:
                    # Under a cap, a refused tile must be able to evict the other storages.
                    capped = self.pool.probe.is_capped
                    with self.storages.locked([record]) if capped else self.storages.frozen():
                        self.copy(node, record.tensor())
            except BaseException:
                self.storages.release(record, State.LAZY, node)
                raise
            self.waiting.pop(record.key, None)

    def excerpt(self, tensor: Tensor) -> Tensor:
        """Return a resident copy of a small view of a lazy storage, or else the tensor itself."""
        record = self.storages.find(tensor)
        if record is None or record.node is None or not 0 < 4 * tensor.nbytes < record.nbytes:
            return tensor
        try:
            node = self.storages.node_of(tensor)
        except Unsupported:
            return tensor
        self.compute([node])
        if not self._make_room(node.nbytes, gently=False):
            raise InternalOOM(node.nbytes)
        part = self.pool.retrying(partial(empty_in_layout, tensor, tensor.shape))
        self.copy(node, part)
        return part

    @contextmanager
    def exposed(self, tensors: Sequence[Tensor]) -> Iterator[list[StorageRecord]]:
        """Materialize tensors for code that needs their addresses, and keep them so meanwhile."""
        for tensor in tensors:
            self.storages.register(tensor, activation=False)
        if self.storages.offloading:
            self.storages.offloading.before_write(tensors)
        records = [record for record in map(self.storages.find, tensors) if record is not None]
        with self.storages.locked(records):
            for record in [record for record in records if record.is_virtual]:
                self.materialize(
                    [record], anywhere=self.can_map and record.nbytes > self.pool.limit // 4
                )
            yield records

    def resize(self, storage: UntypedStorage, nbytes: int, resize: Callable[..., object]) -> None:
        """Give a storage another size by calling `resize`, once nothing depends on its values."""
        storages = self.storages
        if (record := storages.records.get(torch_private.key_of(storage))) is not None:
            if nbytes == record.nbytes:
                return
            if storages.offloading:
                handle = torch_private.tensor_on(storage, torch.uint8, 0, (0,), (1,))
                storages.offloading.before_write([handle])
            if record.is_virtual and not nbytes and torch_private.CAN_SWAP:
                torch_private.materialize(storage, 0)
            else:
                self.materialize([record])
                storages.copy_on_write(record)
        with storages.locked([record] if record else []):
            if nbytes >= storages.smallest:
                self.pool.make_room(nbytes)
            self.pool.retrying(partial(resize, storage, nbytes))
        if record is not None:
            self.waiting.pop(record.key, None)
            storages.abandon(record)
        if nbytes >= storages.smallest:
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            storages.track(memory)

    def host_copy(self, record: StorageRecord) -> Tensor:
        """Return the bytes of a storage that stays virtual, in host memory or in a mapped file."""
        if record.node is None and self.storages.offloading:
            return self.storages.offloading.host_copy(record)
        self.evaluate([record])
        roomy = record.nbytes <= self.pool.limit // 4
        if not roomy or (self.on_host and not self.pool.make_room(record.nbytes)):
            return self._to_file(record)
        memory = torch.empty(record.nbytes, dtype=torch.uint8, device="cpu")
        for box in self.boxes(record):
            self.write_box(record, box, memory)
        return memory

    def to_one_file(self, records: Sequence[StorageRecord]) -> list[UntypedStorage]:
        """Return mapped copies of lazy storages, in one file since each takes a descriptor."""
        starts, end = [], 0
        for record in records:
            starts.append(end)
            end += ceil_div(record.nbytes, _ALIGNMENT) * _ALIGNMENT
        if not end:
            return []

        def write(record: StorageRecord, start: int, box: Box, memory: Tensor) -> None:
            self.write_box(record, box, memory[start : start + record.nbytes])

        self.evaluate(records)
        with self.storages.frozen():
            writers = [
                partial(write, record, start, box)
                for record, start in zip(records, starts)
                for box in self.boxes(record)
            ]
            file = storage_of(mapped_bytes(self.folder, end, writers))
        return [file[start : start + record.nbytes] for record, start in zip(records, starts)]

    def materialize_all(self, records: Sequence[StorageRecord]) -> None:
        """Materialize these storages in turn, and go on after a failure, which is raised last."""
        failure = None
        with self.storages.frozen():
            for record in records:
                try:
                    self.materialize([record], anywhere=True)
                except (InternalOOM, FullresError, torch.OutOfMemoryError) as error:
                    failure = failure or error
        if failure is not None:
            raise failure

    def copy(self, node: Node, destination: Tensor) -> None:
        """Write a node that has data, or is a constant, into a resident tensor on any device."""
        if isinstance(node.tile_op, Filled):
            if node.tile_op.defined:
                destination.copy_(node.tile_op.element)
            return
        boxes, data = self._boxes(node), node.data
        for place, box in enumerate(boxes):
            if isinstance(data, BlockArray) and self.pool.away and not self.on_host:
                with self.pool.pipelining(self.executor.costs.ahead):
                    later = boxes[place : place + _READ_AHEAD]
                    self.pool.prefetch(data.blocks[i] for b in later for i in data.grid.touching(b))
            self._copy_box(node, box, destination)

    def boxes(self, record: StorageRecord) -> list[Box]:
        assert record.node is not None
        return self._boxes(record.node)

    def write_box(self, record: StorageRecord, box: Box, memory: Tensor) -> None:
        """Write one of an evaluated storage's `boxes` into bytes with the storage's layout."""
        assert record.node is not None
        tensor = memory.view(record.dtype).as_strided(record.view.shape, record.view.strides)
        self._copy_box(record.node, box, tensor)

    def _make_room(self, nbytes: int, gently: bool) -> bool:
        if not gently:
            return self.pool.make_room(nbytes) or nbytes < self.storages.smallest
        # Tensors that are coming back for good must not push each other out again.
        if nbytes >= self.storages.smallest and nbytes > self.pool.room + self.pool.resident:
            self.pool.measure()
            if nbytes > self.pool.room + self.pool.resident:
                return False
        with self.storages.frozen():
            self.pool.make_room(nbytes)
        return True

    def _boxes(self, node: Node) -> list[Box]:
        if node.data is not None and len(boxes := node.data.boxes()) > 1:
            return boxes
        elements = max(1, self.executor.costs.largest_tile // node.dtype.itemsize)
        grid = Grid.of_size(node.shape, elements, channels_last(node.rank))
        return [grid.box(index) for index in grid.indices()]

    def _copy_box(self, node: Node, box: Box, destination: Tensor) -> None:
        if isinstance(node.tile_op, Filled):
            crop(destination, box).copy_(node.tile_op.element)
            return
        self.pool.make_room(2 * volume(box) * node.dtype.itemsize)
        self.pool.retrying(partial(_read_into, node, box, destination))

    def _to_file(self, record: StorageRecord) -> Tensor:
        with self.storages.frozen():
            writers = [partial(self.write_box, record, box) for box in self.boxes(record)]
            return mapped_bytes(self.folder, record.nbytes, writers)


def _read_into(node: Node, box: Box, destination: Tensor) -> None:
    assert node.data is not None
    crop(destination, box).copy_(node.data.read(box))
