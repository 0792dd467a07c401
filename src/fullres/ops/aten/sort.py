"""Sorts and selections. A tile holds whole lines, so that ties fall as on untiled tensors."""

from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node, natural_order
from ..primitives.map import along, elementwise, mapped
from ..primitives.movement import unbind
from ..registry import RuleContext, require, rule
from .reduction import axes_of

# PyTorch 2.7 sorts these types, but cannot gather them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


@rule("sort.default", "sort.stable", last_resort=True)
def sort(call: RuleContext, x: Node, *args: Any, **kwargs: Any) -> Any:
    op, (axis,) = call.op, axes_of(args[0] if args else kwargs["dim"], x.rank)
    require(x.numel > x.shape[axis])
    call.compared.append(x)
    indices = along(
        lambda tile: op(tile, *args, **kwargs)[1], [axis], x.shape, torch.int64, x,
        is_fusion_root=True, temporaries=2,
    )  # fmt: skip

    def gathered(tile: Tensor, at: Tensor) -> Tensor:
        return tile.view(_SIGNED.get(tile.dtype, tile.dtype)).gather(axis, at).view(tile.dtype)

    return along(gathered, [axis], x.shape, x.dtype, x, indices), indices


@rule("topk", last_resort=True)
def topk(call: RuleContext, x: Node, count: int, dim: int, *options: Any) -> Any:
    """Values and places are found in one pass, so that `x` need not be stored or computed twice."""
    op, (axis,), dtype = call.op, axes_of(dim, x.rank), x.dtype
    require(x.numel > x.shape[axis] and not dtype.is_complex)
    call.compared.append(x)
    bits = _INTEGERS[dtype.itemsize]

    def both(tile: Tensor) -> Tensor:
        values, places = op(tile, count, dim, *options)
        return torch.stack([values.view(bits).long(), places])

    follows = [None if a == axis else a + 1 for a in range(x.rank)]
    packed = mapped(
        both, (2, *call.result.shape), torch.int64, [x], [follows], unsplit=[0, axis + 1],
        order=[a + 1 for a in natural_order(x.rank, [x])], is_fusion_root=True,
        temporaries=2 if call.device.type == "cpu" else 1,
    )  # fmt: skip
    values, places = unbind(packed)
    return elementwise(
        lambda tile: tile.to(bits, copy=True).view(dtype), values, dtype=dtype
    ), places
