"""Runs an op with PyTorch's own kernel on untiled tensors."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.box import is_dense
from ...memory.oom import InternalOOM
from ...memory.pool import MemoryPool, locked
from ..calls.footprint import scratch_of
from ..calls.meta import Prediction
from ..calls.op_info import OpCall, map_tensors, tensors_in
from ..pytorch import torch_private
from ..storage.materialize import Materializer
from ..storage.table import TRACKED, StorageTable
from .collectives import run_collective


def run_eagerly(storages: StorageTable, call: OpCall) -> Any:
    """Run a call whose storages are resident, and for which there is room."""
    info = call.info
    if info.is_collective:
        return run_collective(storages, call)
    if call.records:
        storages.touch(call.records)
        if info.written and any(r.borrows for r in call.records):
            _before_write(storages, call)
    if info.takes_storage and _is_virtual(storages, call.args[1]):
        with torch_private.reads_allowed(call.args[1]):
            return info.op(*call.args, **call.kwargs)
    args = call.args
    if info.merges_statistics:  # which wants only the type of its input, and that may be virtual
        args = args[0].new_empty(()).expand(args[0].shape), *args[1:]
    returned = call.run(args)
    if info.returns_tensors and not (info.in_place and info.is_pointwise):
        for tensor in (returned,) if isinstance(returned, Tensor) else tensors_in((returned,)):
            if tensor.layout is not torch.strided:
                storages.escape_parts(tensor)
            elif info.written or tensor.is_nested or tensor.nbytes >= storages.smallest:
                storages.register(tensor, call.makes_activation())
    return returned


def run_untiled(materializer: Materializer, call: OpCall, prediction: Prediction) -> Any:
    """Materialize what the call reads, make room for it, and run it."""
    storages, pool, info = materializer.storages, materializer.pool, call.info
    call = _with_excerpts(materializer, call)
    records = list(dict.fromkeys(call.records))
    need = prediction.need if call.device == pool.device else 0
    # Other workspaces are rough upper guesses, and no reason to refuse.
    least = need if info.name.startswith("convolution") else min(need, prediction.nbytes)

    def oom() -> Exception:
        absent = sum(record.nbytes for record in records if record.is_virtual)
        return prediction.error or InternalOOM(absent + need)

    if (
        least + sum(record.nbytes for record in records if record.counted or record.is_virtual)
        > pool.limit
    ):
        raise oom()
    with storages.locked(records):
        try:
            # A call that is going to raise must leave the old values.
            if info.overwrites and len(call.tensors) == 1 and prediction.error is None:
                target = call.tensors[0]
                if is_dense(target.shape, target.stride()):
                    materializer.materialize(
                        [s for s in records if s.nbytes == target.nbytes], blank=True
                    )
            materializer.materialize(records)
        except InternalOOM as inner:
            raise (inner if inner.origin else oom()) from None
        if not pool.make_room(need) and least >= TRACKED and not pool.has_room(least):
            raise oom()
        plainly = partial(run_eagerly, storages, call)
        if info.is_retryable:
            return pool.retrying(plainly)
        if pool.probe.is_capped and call.device == pool.device:
            reserve_for(pool, call, least)
        return plainly()


def reserve_for(pool: MemoryPool, call: OpCall, nbytes: int) -> None:
    """Allocate and free what a kernel that writes may ask for, so that it is not refused midway.

    That is its results, its scratch memory, and statistics, which come from another pool.
    """
    scratch = scratch_of(call)
    if scratch >= TRACKED and nbytes + scratch > pool.room:
        with locked(call.records):
            pool.make_room(min(nbytes + scratch, pool.capacity))
    if scratch >= TRACKED:
        with suppress(torch.OutOfMemoryError):  # It is a generous guess, so the kernel may yet fit.
            return pool.retrying(partial(pool.reserve, nbytes, scratch, TRACKED), call.records)
    if nbytes:
        pool.retrying(partial(pool.reserve, nbytes, TRACKED), call.records)


def _with_excerpts(materializer: Materializer, call: OpCall) -> OpCall:
    """Copy out small views that the op only reads, so that their large storages stay lazy."""
    storages, info = materializer.storages, call.info
    if not call.virtual or info.needs_storage:
        return call
    written = [storages.find(target) for target in info.targets(call.args, call.kwargs)]

    def excerpt(tensor: Tensor) -> Tensor:
        record = storages.find(tensor)
        return (
            materializer.excerpt(tensor)
            if record in call.virtual and record not in written
            else tensor
        )

    args, kwargs = map_tensors(excerpt, (call.args, call.kwargs))
    return OpCall(info, args, kwargs).locate(storages)


def _is_virtual(storages: StorageTable, storage: torch.UntypedStorage) -> bool:
    record = storages.records.get(torch_private.key_of(storage))
    return record is not None and record.is_virtual


def _before_write(storages: StorageTable, call: OpCall) -> None:
    for record in map(storages.find, call.info.targets(call.args, call.kwargs)):
        if record is not None and record.borrows:
            with storages.locked(call.records):
                storages.copy_on_write(record)
