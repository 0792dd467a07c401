"""Medians and other elements of a given rank. A long line is never held whole."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import Box, dense_strides
from ...ir.node import Node
from ..primitives.map import along, elementwise, filled, mapped
from ..primitives.movement import permute, reshape
from ..primitives.radix_select import has_keys, keys_of, selected, unflattened
from ..registry import AfterReading, RuleContext, require, rule
from .reduction import axes_of, collapsed, finish, summed

# `quantile` is expanded above the mode, into a sort of everything. `execute/quantile.py` expands
# it into this op instead: `x.flatten(1).sort(1).values.gather(1, ranks)`.
_LIBRARY = torch.library.Library("fullres", "DEF")
_LIBRARY.define("order_statistics(Tensor x, Tensor ranks) -> Tensor")
_LIBRARY.impl(
    "order_statistics",
    lambda x, ranks: x.flatten(1).sort(1).values.gather(1, ranks),
    "CompositeExplicitAutograd",
)
LONG_LINE, MOST_RANKS = 1 << 16, 1 << 12  # Any other lines are quicker to hold in a tile.


@rule("fullres::order_statistics")
def order_statistics(call: RuleContext, x: Node, ranks: Node) -> AfterReading:
    call.compared.append(x)
    return selected(unflattened(x), ranks, lambda values: values)


@rule("median.default", "nanmedian.default", last_resort=True)
def median(call: RuleContext, x: Node) -> AfterReading:
    require(x.rank and has_keys(x.dtype))
    call.compared.append(x)
    lines = unflattened(reshape(x, (1, *x.shape)))
    return selected(lines, _middles(call, lines), partial(finish, call))


@rule("median.dim", "nanmedian.dim", last_resort=True)
def median_along(call: RuleContext, x: Node, dim: int, keep: bool) -> Any:
    op = call.op
    return _along(call, x, dim, None, lambda tile: op(tile, dim, True))


@rule("kthvalue.default", last_resort=True)
def kthvalue(call: RuleContext, x: Node, k: int, dim: int, keep: bool) -> Any:
    op = call.op
    require(x.rank and 0 < k <= x.shape[dim])
    return _along(call, x, dim, k - 1, lambda tile: op(tile, k, dim, True))


def _along(call: RuleContext, x: Node, dim: int, rank: int | None, kernel: Any) -> Any:
    """Return the values of a rank along an axis, by default the middle one, and their indices."""
    (axis,) = axes_of(dim, x.rank)
    length, count = x.shape[axis], x.numel // x.shape[axis]
    call.compared.append(x)
    if length < LONG_LINE or count > MOST_RANKS or not has_keys(x.dtype):
        require(count > 1)
        shape = collapsed(x.shape, [axis])
        indices = along(
            lambda tile: kernel(tile)[1], [axis], shape, torch.int64, x, is_fusion_root=True,
            temporaries=2,
        )  # fmt: skip
        values = along(lambda tile, at: tile.gather(axis, at), [axis], shape, x.dtype, x, indices)
        return finish(call, values), finish(call, indices, 1)
    last = permute(x, [*[each for each in range(x.rank) if each != axis], axis])
    lines = unflattened(reshape(last, (count, length)))
    ranks = (
        _middles(call, lines)
        if rank is None
        else filled((count, 1), rank, torch.int64, call.device)
    )

    def with_indices(values: Node) -> AfterReading:
        places = _places(lines, values)
        return selected(places, ranks, lambda at: (finish(call, values), finish(call, at, 1)))

    return selected(lines, ranks, with_indices)


def _middles(call: RuleContext, lines: Node) -> Node:
    """Return the rank of each line's median. NaN comes last, and `median` takes the first NaN."""
    count, length, skips_nan = lines.shape[0], prod(lines.shape[1:]), call.name == "nanmedian"
    if not lines.dtype.is_floating_point:
        return filled((count, 1), (length - 1) // 2, torch.int64, call.device)

    def rank(numbers: Tensor) -> Tensor:
        middle = (numbers - 1).clamp(min=0) // 2
        return middle if skips_nan else torch.where(numbers < length, numbers, middle)

    is_number = elementwise(lambda tile: tile == tile, lines, dtype=torch.bool)
    return elementwise(
        rank, reshape(summed(is_number, range(1, lines.rank), torch.int64), (count, 1))
    )


def _places(lines: Node, values: Node) -> Node:
    """Number the equals of each value by their place, so that its rank selects its stable index."""
    length, strides = prod(lines.shape[1:]), dense_strides(lines.shape[1:])
    dtype = torch.int32 if length < 1 << 31 else torch.int64

    def places(box: Box, tile: Tensor, value: Tensor) -> Tensor:
        place = torch.zeros((), dtype=dtype, device=tile.device)
        for (lo, hi), stride in zip(box[1:], strides):
            place = (
                place[..., None] + torch.arange(lo, hi, dtype=dtype, device=tile.device) * stride
            )
        keys, key = keys_of(tile), keys_of(value).reshape(-1, *[1] * len(strides))
        return torch.where(keys < key, 0, torch.where(keys > key, length - 1, place))

    axes: list[Any] = [range(lines.rank), [0, None]]
    return mapped(places, lines.shape, dtype, [lines, values], axes, boxed=True, temporaries=4)
