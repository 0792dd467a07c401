"""Engines without a limit, for tensors that are still in a file and that no budget holds.

That is so outside a budget, in a data loader's worker, and on the host under a GPU's budget. Ops
such as a cast, a flip or a mean go through their rules here too, so the image is not read whole.
A budget takes a storage over at its first op, and hands it back when it ends.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ...devices.cpu import CpuBackend
from ...devices.registry import HOST
from ...ir.box import Box, is_dense, whole
from ...ir.node import Node, Streamed
from ...memory.chunk_cache import CACHE
from ...memory.host_memory import host_memory
from ...ops.primitives.map import cast
from ...ops.registry import Layout, Unsupported, aten
from ...planner.regions import files_read
from ...sizes import GIB, KIB, MIB
from ..calls.meta import predict
from ..calls.op_info import OpCall, info_of, map_tensors
from ..engine.engine import Engine
from ..engine.observer import Unobserved
from ..execute import sizeless_views
from ..policy.base import NOT_RUN
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from .graph_copy import portable, reads_a_file
from .noise import noise

TILE = 4 * MIB  # Results up to this size are computed at once.
_TINY = 64 * KIB  # In a loader's worker only these are, since a batch may be many times a sample.
# For these methods a copy of a view will do. The conversions run with no mode in `torch.tensor`.
READERS = (
    "tolist", "__reduce_ex__", "__format__", "__float__", "__int__", "__index__", "__bool__",
    "__complex__",
)  # fmt: skip
_LARGE = 64 * MIB  # NumPy gets a copy of a small view of such an image, not all of it.
_NO_LIMIT = 1 << 60

engines: dict[torch.device, Engine] = {}
_lock = threading.RLock()
_budgets: list[object] = []  # It has an entry while a budget is active.
share = 32 * MIB  # of the latest budget, which a forked worker may fill with one batch
before_a_whole_read: list[Callable[[int], None]] = []  # They are given the bytes of a large image.


@contextmanager
def under_a_budget() -> Iterator[None]:
    _budgets.append(None)
    try:
        yield
    finally:
        _budgets.pop()


def is_watched() -> bool:
    """Return whether a budget sees this thread's ops."""
    return bool(_budgets) and torch_private.is_under_a_mode()


def caching_for(budget: Engine) -> AbstractContextManager[None]:
    """Give the cache of decoded chunks its share of a budget, or under a GPU's of the host."""
    global share
    memory = budget.pool.limit if budget.backend.is_host else host_memory().available // 2
    share = min(memory // 8, _LARGE)
    return CACHE.sized(min(memory // 8, GIB), budget.backend.folder)


def engine_for(device: torch.device) -> Engine:
    if device not in engines:
        backend = _Unbounded(device, CACHE.folder, _NoProbe())
        engine = engines[device] = Engine(
            backend, _NO_LIMIT, TILE, [], lambda done, total: None, lambda number: None, Unobserved
        )
        engine.storages.smallest = engine.executor.costs.largest_tile = TILE
    return engines[device]


@contextmanager
def in_use() -> Iterator[None]:
    """Lock the engines, for work that no mode sees."""
    with _lock, torch_private.below_the_mode():
        yield


def record_of(tensor: Tensor) -> StorageRecord | None:
    """Return the record of a tensor's storage if it is lazy in one of these engines."""
    engine = engines.get(tensor.device)
    record = engine.storages.find(tensor) if engine else None
    return record if record is not None and record.is_virtual else None


def is_involved(call: OpCall) -> bool:
    # With no budget to hold it, what is made like a lazy tensor is lazy too.
    skips_first = call.info.ignores_first and _budgets
    return any(map(record_of, call.tensors[1:] if skips_first else call.tensors))


def run(call: OpCall, budget: Engine | None) -> Any:
    """Run a call that `is_involved`, as far as it is not the work of a budget's engine."""
    with in_use():
        if (returned := _run(call, budget)) is not NOT_RUN:
            return returned
        if budget is None or not adopt(call.tensors, budget):
            call = _with_values(call)
    if budget is None:
        return call.run(call.args)
    view = sizeless_views.view(budget.storages, call) if call.info.is_view else NotImplemented
    return budget.run(call) if view is NotImplemented else view


def adopt(tensors: Sequence[Tensor], budget: Engine) -> bool:
    """Move the storages on a budget's device to its engine. Return whether none is left here."""
    with _lock:
        for tensor in tensors:
            if tensor.device == budget.device and (record := record_of(tensor)) and record.node:
                storages = engines[tensor.device].storages
                storages.hand_over(record, budget.storages, portable(record.node, {}))
        return not any(map(record_of, tensors))


def materialize(tensor: Tensor) -> None:
    """Give a tensor's storage memory and its values, if it is here."""
    with in_use():
        if record := record_of(tensor):
            for tell in before_a_whole_read if record.nbytes > _LARGE else ():
                tell(record.nbytes)
            engines[tensor.device].materializer.materialize([record])


def exposed(tensor: Tensor, method: str) -> Tensor:
    """Return the tensor with its values, or a copy if that will do for a method without an op."""
    with in_use():
        if record := record_of(tensor):
            if method in READERS or is_crop(tensor, record, method):
                tensor = engines[tensor.device].materializer.excerpt(tensor)
            materialize(tensor)
        return tensor


def is_crop(tensor: Tensor, record: StorageRecord, method: str) -> bool:
    """Return whether NumPy asks for a small part of a large image that is still in its file."""
    small = 4 * tensor.nbytes < record.nbytes >= _LARGE and method in ("numpy", "__array__")
    return small and record.node is not None and reads_a_file(record.node)


def _run(call: OpCall, budget: Engine | None) -> Any:
    """Return the result of a call that needs no values yet or only a few, or else `NOT_RUN`."""
    info, first = call.info, next(filter(record_of, call.tensors))
    engine = engines[first.device]
    if info.is_view and torch_private.CAN_SWAP:
        return call.run(call.args)
    if info.is_view:
        view = sizeless_views.view(engine.storages, call)
        return NOT_RUN if view is NotImplemented else view
    if budget is not None and budget.device == engine.device:
        return NOT_RUN
    if info.name == "is_pinned":
        return False
    try:
        if info.name == "_pin_memory":  # It has no memory to pin.
            return _lazy_like(first, engine, engine.storages.node_of(first))
        if budget is not None and call.device == budget.device:
            return _upload(call, first, budget)
    except Unsupported:
        return NOT_RUN
    targets = info.targets(call.args, call.kwargs)
    # A large operand would have to be borrowed, and nothing here would see it change.
    plain = [t for t in call.tensors if not record_of(t) and (t.nbytes >= TILE or t.is_sparse)]
    trains = torch_private.backward_pass() >= 0 or any(t.requires_grad for t in call.tensors)
    if plain or trains or not all(map(record_of, targets)):
        return NOT_RUN
    if info.is_random:
        return _draw(call, engine)
    if get_worker_info():  # What it stores would have to travel, or all the pixels.
        engine.large, engine.executor.costs.keeps_results = _TINY, False
    return engine.run(call) if info.rule is not None else NOT_RUN


def _draw(call: OpCall, engine: Engine) -> Any:
    """Return lazy noise in the shape of the first argument, or `NOT_RUN`."""
    info, first = call.info, call.args[0]
    if call.device != HOST or len(call.tensors) > 1 or not (info.in_place or info.ignores_first):
        return NOT_RUN
    (layout,) = predict(call, exact=True).results or [None]
    if layout is None or not is_dense(layout.shape, layout.strides):
        return NOT_RUN
    if (node := noise(info.name, call.args[1:], layout, call.kwargs.get("generator"))) is None:
        return NOT_RUN
    drawn = engine.storages.new_virtual(node, layout, True)
    return (
        run(OpCall(info_of(aten.copy_.default), (first, drawn), {}), None)
        if info.in_place
        else drawn
    )


def _upload(call: OpCall, source: Tensor, budget: Engine) -> Any:
    """Copy to a budget's GPU, where the values stay in the file."""
    if call.info.name not in ("_to_copy", "copy") or source.device != HOST:
        return NOT_RUN
    on_host = engines[HOST].storages.node_of(source)
    node = Node(on_host.shape, on_host.dtype)
    node.data = Uploaded(on_host, budget.device)
    if call.info.in_place:
        args = call.args[0], _lazy_like(source, budget, node), *call.args[2:]
        return budget.run(OpCall(call.info, args, call.kwargs))
    (layout,) = predict(call, exact=True).results or [None]
    if layout is None or not is_dense(layout.shape, layout.strides):
        return NOT_RUN
    return budget.storages.new_virtual(cast(node, layout.dtype), layout, activation=True)


def _lazy_like(tensor: Tensor, engine: Engine, node: Node) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return engine.storages.new_virtual(node, Layout(node.shape, strides, node.dtype), True)


def _with_values(call: OpCall) -> OpCall:
    """Return the call with resident operands. Of a view that it only reads, a copy will do."""
    targets = call.info.targets(call.args, call.kwargs)
    written = [record_of(target) for target in targets]

    def resident(tensor: Tensor) -> Tensor:
        if call.info.ignores_first and tensor is call.args[0]:
            return tensor
        if (record := record_of(tensor)) and record not in written and not call.info.needs_storage:
            tensor = engines[tensor.device].materializer.excerpt(tensor)
        materialize(tensor)
        return tensor

    return OpCall(call.info, *map_tensors(resident, (call.args, call.kwargs)))


class Uploaded(Streamed):
    """A GPU's view of a lazy node on the host, whose ops stay there so as to give the same bits."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node, self.device = node, device

    def read(self, box: Box) -> Tensor:
        with _lock:
            data, executor = self.node.data, engine_for(HOST).executor
            tile = data.read(box) if data else executor.read(self.node, box)
        return tile.to(self.device, non_blocking=True)  # Pageable memory is staged at once.

    def boxes(self) -> list[Box]:
        return [whole(self.node.shape)]

    def prefetch(self, box: Box) -> bool:
        return all(data.prefetch(part) for data, part in files_read({self.node: box}))

    def cover(self, box: Box) -> int:
        return sum([data.cover(part) for data, part in files_read({self.node: box})])

    def waste(self, box: Box) -> int:
        return sum([data.waste(part) for data, part in files_read({self.node: box})])


class _Unbounded(CpuBackend):
    """Any device, of which an engine without a limit asks nothing but the size of a tile."""

    def tile_size(self, limit: int) -> int:
        return TILE


class _NoProbe:
    is_capped = True  # So the pool goes by its own accounts.

    def used(self) -> int:
        return 0

    capacity = spare = peak = used

    def attainable(self) -> int:
        return _NO_LIMIT

    def trim(self) -> None:
        """Leave the allocator alone."""

    reuse_freed_memory = stop = trim

    def start(self, limit: int) -> None:
        """Leave the allocator alone."""

    cap = start


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
