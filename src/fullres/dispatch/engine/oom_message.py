"""Words a `BudgetError`: the op, its line, what fills the budget, and a budget that would do."""

import torch

from ...ir.box import ceil_div
from ...ir.node import SourceLocation
from ...ir.traversal import pending
from ...memory.oom import InternalOOM
from ...sizes import MIB, format_size
from ..calls.op_info import OpCall
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from ..storage.table import TRACKED, StorageTable
from .least_memory import Requirement, of_backward, smallest_tile, untiled
from .live_tensors import live_tensors

# Margins on an op's tensors, and on those with its known workspace. The first is as wide as it can
# be while two thirds of the advice is still too little.
_FOR_UNKNOWN_WORKSPACES, _FOR_THE_ALLOCATOR = 1.45, 1.125
_PER_SAVED_TENSOR = 14  # the most that a backward op takes, as that of `cumprod` nearly does
_WITH_STATE = 4  # A weight comes with a gradient and two moments of its own size.


def describe(
    storages: StorageTable,
    oom: InternalOOM,
    caller: SourceLocation,
    call: OpCall | None = None,
) -> str:
    """Return cause and advice for the op at `caller`, or for the deferred op that `oom` names."""
    pool, operands = storages.pool, set(call.records if call else ())
    own = {record for record in operands if record.counted}
    if isinstance(oom.origin, SourceLocation):
        origin, need, how = oom.origin, oom.need, "for its smallest tile"
    else:
        origin, how = caller, "at once, and cannot be split"
        need = oom.need + sum(record.nbytes for record in own)
    causes = _unspillable(storages, own)
    fixed = sum(causes.values())
    deferred = pending(record.node for record in storages.virtual_records() if record.node)
    call = call if origin is caller else None
    own_need = untiled(call) if call else Requirement(0, need)
    advice = _advice(storages, call, [own_need, *map(smallest_tile, deferred)], fixed)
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


def _advice(
    storages: StorageTable, call: OpCall | None, needs: list[Requirement], fixed: int
) -> str:
    """Name a budget for all that is known of the step, whose ops so far have these `needs`.

    The first is the failed op's. Only the ops that a forward pass has yet to call are unknown.
    """
    pool = storages.pool
    with torch_private.below_the_mode():
        alive = live_tensors(pool.device)
    in_backward, least = torch_private.backward_pass() >= 0, pool.limit * 9 // 8
    weights = [t.nbytes for t in alive if isinstance(t, torch.nn.Parameter) and t.requires_grad]
    has_graph = any(tensor.grad_fn is not None for tensor in alive)
    records = call and torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
    trains = in_backward or has_graph or records
    if trains and not in_backward:
        backward = of_backward(call) if call and records else None
        # Where it is unknown, a backward op holds its forward op's tensors and a gradient for each.
        unknown = needs if backward is None else needs[1:]
        needs = [*needs, *(backward or ()), *[Requirement(2 * n, 2 * more) for n, more in unknown]]
    if trains:
        fixed += _WITH_STATE * sum(nbytes for nbytes in weights if nbytes < TRACKED)
        if pool.device.type == "cpu":  # where a fused optimiser updates each weight whole
            needs = [*needs, Requirement(_WITH_STATE * max(weights, default=0))]
    if has_graph:  # The earlier ops all fitted, and their backward ops take a few times as much.
        others = set(storages.records.values()).difference(call.records if call else ())
        saved = max([record.nbytes for record in others if record.activation], default=0)
        least = max(least, min(3 * pool.limit, _PER_SAVED_TENSOR * saved))
    enough = max(
        least,
        *[int(_FOR_UNKNOWN_WORKSPACES * (need.tensors + fixed)) for need in needs],
        *[int(_FOR_THE_ALLOCATOR * (sum(need) + fixed)) for need in needs],
    )
    advice = f"A budget of {ceil_div(enough, MIB)}MiB would do for "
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
        "oneDNN tensors, or in the caches of libraries": storages.pool.untracked,
    }
