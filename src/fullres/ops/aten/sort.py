"""Sorts and selections. A tile holds whole lines, so that ties fall as on whole tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node
from ..primitives.map import along
from ..registry import RuleContext, require, rule
from .reduction import axes_of

# PyTorch 2.7 sorts these types, but cannot gather them.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _ranked(call: RuleContext, x: Node, dim: int, places: Callable[[Tensor], Tensor]) -> Any:
    (axis,), shape = axes_of(dim, x.rank), call.result.shape
    require(x.numel > x.shape[axis])
    call.compared.append(x)
    indices = along(places, [axis], shape, torch.int64, x, is_fusion_root=True, temporaries=2)

    def gathered(tile: Tensor, at: Tensor) -> Tensor:
        return tile.view(_SIGNED.get(tile.dtype, tile.dtype)).gather(axis, at).view(tile.dtype)

    return along(gathered, [axis], shape, x.dtype, x, indices), indices


@rule("sort.default", "sort.stable", last_resort=True)
def sort(call: RuleContext, x: Node, *args: Any, **kwargs: Any) -> Any:
    op = call.op
    return _ranked(call, x, args[0] if args else kwargs["dim"], lambda t: op(t, *args, **kwargs)[1])


@rule("topk", last_resort=True)
def topk(call: RuleContext, x: Node, count: int, dim: int, *options: Any) -> Any:
    require(call.device.type == "cpu")  # a GPU picks its algorithm by the number of lines
    op = call.op
    return _ranked(call, x, dim, lambda tile: op(tile, count, dim, *options)[1])
