"""Decides which virtual storages get memory when a budget ends. The others stay as they are."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from ..errors import FullresError
from ..ir.traversal import pending
from ..memory.block_array import BlockArray
from ..memory.oom import InternalOOM
from ..sizes import MIB
from .engine.engine import Engine
from .engine.live_tensors import HeldBy, live_storages
from .files.graph_copy import stored_inputs
from .storage.record import StorageRecord

_LITTLE = 256 * MIB  # So much is computed and copied in about a second.


def bring_back(engine: Engine, failed: bool) -> None:
    """Give memory to what fits, the model first.

    A forward pass that something still holds is not worth the time. Nor, once the program has
    `failed`, is any work that it left undone.
    """
    storages, pool = engine.storages, engine.pool
    engine.materializer.waiting.clear()
    engine.lift_limit()
    holders: dict[StorageRecord | None, HeldBy] = {}
    if storages.virtual_bytes:
        holders = {storages.find(s.tensor): s.holder for s in live_storages(engine.device)}

    def holder_of(record: StorageRecord) -> HeldBy:
        return holders.get(record, HeldBy.AUTOGRAD if record.activation else HeldBy.PROGRAM)

    def materialize(records: Sequence[StorageRecord]) -> None:
        with suppress(InternalOOM, FullresError, torch.OutOfMemoryError):  # Reading says it again.
            ordered = sorted(records, key=lambda record: (holder_of(record), record.nbytes))
            engine.materializer.materialize_all(ordered)

    wanted = storages.virtual_records()
    holds_a_pass = any(holder_of(record) is HeldBy.AUTOGRAD for record in wanted)
    if (failed or holds_a_pass) and _work(wanted) > min(_LITTLE, engine.limit):
        wanted = [r for r in wanted if holder_of(r) is HeldBy.MODEL and _work([r]) <= 2 * r.nbytes]
    model = [record for record, holder in holders.items() if record and holder is HeldBy.MODEL]
    if not engine.backend.is_host and sum([record.nbytes for record in model]) <= pool.capacity:
        with storages.locked(model), suppress(FullresError):
            pool.make_room(sum([record.nbytes for record in model if record.is_virtual]))
    materialize(wanted)
    is_whole = not storages.virtual_bytes
    with suppress(FullresError):
        moved = engine.policy.release_segments(pool.probe.capacity())
        materialize([record for record in moved if is_whole or holder_of(record) is HeldBy.MODEL])


def fit_into(engine: Engine, limit: int, tile: int, forced: bool) -> None:
    """Put what is left into a form that the next budget can read, while there is room for that."""
    storages, offloading = engine.storages, engine.storages.offloading
    engine.materializer.waiting.clear()
    if offloading is not None and forced:  # Forced tiles know no other kind of virtual storage.
        try:
            offloading.make_all_lazy()
        except InternalOOM as oom:
            raise engine.budget_error(oom, "the start of the budget") from None
    if 4 * limit < engine.limit:
        nodes = [record.node for record in storages.virtual_records() if record.node]
        engine.executor.resume(nodes)
        for node in stored_inputs(*nodes):
            if isinstance(node.data, BlockArray) and not engine.executor.unfinished:
                node.data.shrink_blocks(tile, node.dtype.itemsize)


def _work(records: Sequence[StorageRecord]) -> int:
    """Return the bytes that must be computed or copied to give these storages their values."""
    nodes = pending([record.node for record in records if record.node])
    return sum([item.nbytes for item in nodes]) + sum([record.nbytes for record in records])
