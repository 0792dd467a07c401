"""Softmax: a tile holds whole lines, or else a first pass finds each line's statistics."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node, wide
from ..primitives.map import along, cast, elementwise
from ..primitives.movement import Slice, unbind
from ..registry import RuleContext, aten, rule
from .reduction import axes_of, finish, reduce, summed, total

_LONGEST_ROW = 1 << 17
_LONGEST_COLUMN = 1 << 11  # of a matrix whose rows are as long


def _takes_two_passes(x: Node, axis: int) -> bool:
    """Return whether lines are too long for a tile, or cross the tiles of the ops around them."""
    length, shape = x.shape[axis], x.shape
    if isinstance(x.tile_op, Slice) and (source := x.tile_op.walks[axis][0]) is not None:
        axis, shape = source, x.inputs[0].shape  # The rows of a transpose are columns.
    return length > _LONGEST_ROW or min(length, prod(shape[axis + 1 :])) > _LONGEST_COLUMN


def _on_last_axis(kernel: Callable[..., Tensor], axis: int) -> Callable[..., Tensor]:
    """Move the axis last, since the stock kernels copy any tile that is not contiguous."""

    def moved(*tiles: Tensor) -> Tensor:
        if tiles[-1].stride(axis) != 1:
            return kernel(*tiles, axis)
        return kernel(*[tile.movedim(axis, -1) for tile in tiles], -1).movedim(-1, axis)

    return moved


def _statistics(x: Node, axis: int) -> list[Node]:
    """Return each line's maximum, and the sum of its exponentials once that is subtracted."""
    lowest = torch.finfo(x.dtype).min  # for a part of a line that is masked throughout

    def of_tile(tile: Tensor) -> Tensor:
        top = tile.amax(axis, keepdim=True).clamp_(min=lowest)
        return torch.stack([top, total((tile - top).exp_(), [axis])])

    def merge(a: Tensor, b: Tensor) -> Tensor:
        top = torch.maximum(a[0], b[0])
        return torch.stack(
            [top, (a[0] - top).exp_().mul_(a[1]).addcmul_((b[0] - top).exp_(), b[1])]
        )

    return unbind(reduce(of_tile, [axis], x.dtype, x, merge=merge, stacked=2))


@rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: RuleContext, x: Node, dim: int, widen: Any) -> Node:
    op, dtype, (axis,) = call.op, call.result.dtype, axes_of(dim, x.rank)
    if not _takes_two_passes(x, axis):
        return along(_on_last_axis(lambda t, a: op(t, a, widen), axis), [axis], x.shape, dtype, x)
    x = cast(cast(x, dtype) if call.name == "_safe_softmax" else x, wide(dtype))
    top, sums = _statistics(x, axis)
    if call.name == "_log_softmax":
        logs = elementwise(torch.log, sums)
        return cast(elementwise(lambda t, m, s: (t - m).sub_(s), x, top, logs), dtype)
    if call.name == "_safe_softmax":  # It gives zeros for a line that is masked throughout.
        sums = elementwise(lambda s: s.masked_fill(s == 0, 1), sums)
    return cast(elementwise(lambda t, m, s: (t - m).exp_().div_(s), x, top, sums), dtype)


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: RuleContext, grad: Node, y: Node, dim: int, dtype: torch.dtype) -> Node:
    op, (axis,) = call.op, axes_of(dim, y.rank)
    if not _takes_two_passes(y, axis):
        kernel = _on_last_axis(lambda g, t, a: op(g, t, a, dtype), axis)
        return along(kernel, [axis], y.shape, call.result.dtype, grad, y)
    grad, y = cast(grad, wide(y.dtype)), cast(y, wide(y.dtype))
    if op is aten._softmax_backward_data.default:
        dot = summed(elementwise(torch.mul, grad, y), [axis])
        return finish(call, elementwise(lambda g, t, s: (g - s).mul_(t), grad, y, dot))
    return finish(call, elementwise(lambda g, t, s: g - t.exp() * s, grad, y, summed(grad, [axis])))
