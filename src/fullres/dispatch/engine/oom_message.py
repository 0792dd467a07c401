"""Words a `BudgetError`: the op, its line, what fills the budget, and a budget that would do."""

from collections.abc import Iterable

import torch

from ...ir.box import ceil_div, volume
from ...ir.node import Node, SourceLocation
from ...ir.traversal import pending
from ...memory.oom import InternalOOM
from ...memory.pool import MemoryPool
from ...sizes import MIB, format_size
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from ..storage.table import TRACKED, StorageTable
from .live_tensors import live_tensors

_STEP = 32 * MIB  # A recommended budget is a multiple of this.
_WITH_STATE = 4  # A weight comes with a gradient and two moments of its own size.


def describe(
    storages: StorageTable,
    oom: InternalOOM,
    caller: SourceLocation,
    arguments: Iterable[StorageRecord] = (),
) -> str:
    """Return cause and advice for the op at `caller`, or for the deferred op that `oom` names."""
    pool, operands = storages.pool, set(arguments)
    own = {record for record in operands if record.counted}
    if isinstance(oom.origin, SourceLocation):
        origin, need, how = oom.origin, oom.need, "for its smallest tile"
    else:
        origin, how = caller, "at once, and cannot be split"
        need = oom.need + sum(record.nbytes for record in own)
    causes = _unspillable(storages, own)
    fixed = sum(causes.values())
    read = sum(record.nbytes for record in operands)
    deferred = pending(record.node for record in storages.virtual_records() if record.node)
    hardest = max([need, *map(_smallest_tile, deferred)])
    advice = _advice(pool, hardest, min(read, need), fixed)
    place = origin.place + (f" (called from {origin.called_from})" if origin.called_from else "")
    parts = [
        f"{format_size(nbytes)} {cause}"
        for cause, nbytes in sorted(causes.items(), key=lambda item: -item[1])
        if nbytes >= pool.limit // 10
    ]
    wants = f"`{origin.op}` at {place} needs {format_size(need)} {how}"
    budget, full = format_size(pool.limit), "; ".join(parts)
    if parts and fixed > need:
        cause = f"most of the budget of {budget} cannot be spilled: {full}. Beside that, {wants}"
    elif parts:
        cause = f"{wants}. The budget is {budget}, and part of it cannot be spilled: {full}"
    else:
        cause = f"{wants}. The budget is {budget}"
    return f"{cause}. {advice}"


def _advice(pool: MemoryPool, need: int, read: int, fixed: int) -> str:
    """Name a budget for all that is known of the step. Its hardest op takes `need` bytes.

    Of those, `read` are operands. Only the ops that a forward pass has yet to call are unknown.
    """
    with torch_private.below_the_mode():
        alive = live_tensors(pool.device)
    in_backward = torch_private.backward_pass() >= 0
    trains = in_backward or torch.is_grad_enabled() or any(t.grad_fn is not None for t in alive)
    if trains:
        weights = [t.numel() * t.itemsize for t in alive if t.requires_grad and t.is_leaf]
        need = max(
            # A backward op holds its forward op's tensors, a gradient for each, and a workspace.
            need if in_backward else 2 * need + read,
            3 * (pool.limit - fixed),  # This is the same for the earlier ops, which all fitted.
            _WITH_STATE * max(weights, default=0),  # A fused optimiser updates each weight whole.
        )
        fixed += _WITH_STATE * sum(nbytes for nbytes in weights if nbytes < TRACKED)
    enough = ceil_div(max(need + fixed, pool.limit) * 5 // 4 + _STEP, _STEP) * _STEP
    advice = f"A budget of {enough // MIB}MiB would do for "
    if in_backward:
        return (
            f"{advice}the whole step, unless that has another forward pass. `fullres estimate` "
            "finds the smallest budget."
        )
    rest = ", with its backward pass and the optimiser's update" if trains else ""
    return (
        f"{advice}the step up to this op{rest}. What the program calls after this op cannot be "
        "known yet: `fullres estimate` follows the whole step, and finds its smallest budget."
    )


def _smallest_tile(node: Node) -> int:
    """Return the memory that a deferred op takes when every axis that can be split has been."""
    if (op := node.tile_op) is None or op.order is None or op.is_view:
        return 0
    box = tuple((0, 1 if axis in op.order else n) for axis, n in enumerate(node.shape + op.inner))
    boxes = [(node, box[: node.rank]), *zip(node.inputs, op.needs(box))]
    nbytes = sum(volume(part) * array.dtype.itemsize for array, part in boxes if part is not None)
    return nbytes + op.scratch(box, nbytes)


def _unspillable(storages: StorageTable, own: set[StorageRecord]) -> dict[str, int]:
    """Return the bytes that cannot leave the device, by their cause."""
    fixed = [
        record
        for record in list(storages.records.values())
        if record.counted and record not in own and not storages.can_move(record)
    ]
    older = sum(record.nbytes for record in fixed if record.stays)
    escaped = sum(record.nbytes for record in fixed if storages.has_escaped(record)) - older
    in_use = sum(record.nbytes for record in fixed) - escaped - older
    return {
        "is in tensors from before the budget, which could spill if they were made in it": older,
        "is in tensors whose address NumPy, DDP or other code outside PyTorch's ops holds": escaped,
        "is in tensors that are in use, or whose storage the program holds": in_use,
        "is not in large dense tensors, but in the program's own arrays, in small, sparse or "
        "oneDNN tensors, or in the caches of libraries": storages.pool.other,
    }
