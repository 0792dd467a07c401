"""Makes views of virtual tensors on PyTorch without `CAN_SWAP`, where their storage has no size.

View ops check their result against the size of its storage, so a meta tensor works out the
geometry instead.
"""

from typing import Any

import torch
from torch import Tensor

from ...ir.tiles import storage_of
from ..calls.op_info import OpCall, map_tensors
from ..pytorch import torch_private
from ..storage.table import StorageTable


def view(storages: StorageTable, call: OpCall) -> Any:
    """Return the op's result, or `NotImplemented` if the storage must be materialized for it."""
    info, (base, *rest) = call.info, call.args
    # `_conj` may be given a number.
    record = storages.find(base) if isinstance(base, Tensor) else None
    if record is None or not record.is_virtual or not info.returns_tensors:
        return info.op(*call.args, **call.kwargs)
    memory = torch.empty(record.nbytes // base.itemsize, dtype=base.dtype, device="meta")
    twin = memory.as_strided(base.shape, base.stride(), base.storage_offset())
    if info.in_place:
        return NotImplemented
    twins = info.op(torch_private.with_bits_of(base, twin), *rest, **call.kwargs)

    def alike(twin: Tensor) -> Tensor:
        origin = base
        if twin.dtype != base.dtype:  # a view without elements asks nothing of the storage
            with torch_private.reads_allowed(storage := storage_of(base)):
                origin = base.new_empty(0, dtype=twin.dtype).set_(storage, 0, (0,), (1,))
        view = torch_private.reinterpret(origin, twin.shape, twin.stride(), twin.storage_offset())
        return torch_private.with_bits_of(twin, view)

    return map_tensors(alike, twins)
