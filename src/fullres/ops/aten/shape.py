"""Ops that rearrange elements: joins, pads, flips and shuffles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...ir.box import Box
from ...ir.node import Node, TileOp
from ..primitives.map import cast, filled, mapped
from ..primitives.movement import expand, join, narrow, overlay, permute, reshape
from ..primitives.partial_write import written
from ..primitives.separable import Filter1d, filtered
from ..registry import RuleContext, require, rule


@rule("cat", empty="as None")
def cat(call: RuleContext, nodes: Sequence[Node | None], dim: int) -> Node:
    parts = [cast(node, call.result.dtype) for node in nodes if node is not None]
    return join(parts, dim % parts[0].rank)


@rule("stack")
def stack(call: RuleContext, nodes: Sequence[Node], dim: int) -> Node:
    shape = list(call.result.shape)
    shape[dim] = 1
    return cat(call, [reshape(node, shape) for node in nodes], dim)


@rule("constant_pad_nd")
def constant_pad(call: RuleContext, x: Node, pad: Sequence[int], number: Any) -> Node:
    starts = [0] * x.rank
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2])):
        axis = x.rank - 1 - i
        length = x.shape[axis] + min(before, 0) + min(after, 0)  # a negative pad crops
        require(length > 0)
        x, starts[axis] = narrow(x, axis, max(-before, 0), length), max(before, 0)
    return overlay(filled(call.result.shape, number, x.dtype, call.device), x, starts)


_EDGE_PADS = [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in "123"]


def _edge_filters(name: str, shape: Sequence[int], pad: Sequence[int]) -> list[Filter1d]:
    require(min(pad) >= 0)
    mode: Any = "reflect" if name.startswith("reflection") else "edge"
    pairs = list(zip(reversed(shape), zip(pad[::2], pad[1::2])))
    return [Filter1d.selecting(n, np.pad(np.arange(n), ends, mode)) for n, ends in reversed(pairs)]


@rule(*_EDGE_PADS)
def edge_pad(call: RuleContext, x: Node, pad: Sequence[int]) -> Node:
    return filtered(x, _edge_filters(call.name, x.shape, pad), call.device)


@rule(*[f"{name}_backward" for name in _EDGE_PADS])
def edge_pad_backward(call: RuleContext, grad: Node, x: Node, pad: Sequence[int]) -> Node:
    require(grad.dtype.is_floating_point)
    return filtered(
        grad, [t.transposed() for t in _edge_filters(call.name, x.shape, pad)], call.device
    )


def _placed(
    call: RuleContext, base: Node | None, patch: Node, dim: int, start: Any, step: int
) -> Node:
    """Return `base`, or else zeros, with `patch` written from `start` on along `dim`."""
    shape = call.result.shape
    base = base or filled(shape, 0, patch.dtype, call.device)
    starts, steps, extents = [0] * len(shape), [1] * len(shape), list(shape)
    starts[dim], steps[dim] = slice(start, None).indices(shape[dim])[0], step
    extents[dim] = patch.shape[dim] if patch.rank == len(shape) else 1
    return written(base, reshape(cast(patch, base.dtype), extents), starts, steps)


@rule("slice_backward")
def slice_backward(
    call: RuleContext, grad: Node, shape: Any, dim: int, start: int, end: int, step: int
) -> Node:
    return _placed(call, None, grad, dim, start, step)


@rule("select_backward")
def select_backward(call: RuleContext, grad: Node, shape: Any, dim: int, index: int) -> Node:
    return _placed(call, None, grad, dim, index, 1)


@rule("slice_scatter")
def slice_scatter(
    call: RuleContext, x: Node, patch: Node, dim: int, start: Any, end: Any, step: int
) -> Node:
    return _placed(call, x, patch, dim, start, step)


@rule("select_scatter")
def select_scatter(call: RuleContext, x: Node, patch: Node, dim: int, index: int) -> Node:
    return _placed(call, x, patch, dim, index, 1)


class Flipped(TileOp):
    """Reverses the axes in `lengths`, which maps each to its extent."""

    def __init__(self, lengths: dict[int, int]) -> None:
        self.lengths = lengths

    def needs(self, box: Box) -> tuple[Box]:
        spans = list(box)
        for axis, n in self.lengths.items():
            spans[axis] = (n - box[axis][1], n - box[axis][0])
        return (tuple(spans),)

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        return tiles[0].flip(list(self.lengths))


@rule("flip")
def flip(call: RuleContext, x: Node, dims: Sequence[int]) -> Node:
    require(x.rank)
    return Node(x.shape, x.dtype, Flipped({dim % x.rank: x.shape[dim] for dim in dims}), [x])


@rule("rot90")
def rot90(call: RuleContext, x: Node, turns: int, dims: Sequence[int]) -> Node:
    (a, b), order = [dim % x.rank for dim in dims], list(range(x.rank))
    if turns % 2:
        order[a], order[b] = b, a
    return permute(flip(call, x, [[], [b], [a, b], [a]][turns % 4]), order)


@rule("roll")
def roll(call: RuleContext, x: Node, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    require(x.rank)
    if not dims:
        return reshape(roll(call, reshape(x, [x.numel]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims):
        axis, n = dim % x.rank, x.shape[dim]
        if shift := shift % n:
            x = join([narrow(x, axis, n - shift, shift), narrow(x, axis, 0, n - shift)], axis)
    return x


@rule("repeat")
def repeat(call: RuleContext, x: Node, repeats: Sequence[int]) -> Node:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = reshape(x, [m for n in shape for m in (1, n)])
    return reshape(
        expand(spaced, [m for pair in zip(repeats, shape) for m in pair]), call.result.shape
    )


def _shuffled(call: RuleContext, x: Node, split: Sequence[int], order: Sequence[int]) -> Node:
    lead = range(x.rank - 3)
    parts = reshape(x, (*x.shape[:-3], *split))
    return reshape(permute(parts, [*lead, *[len(lead) + a for a in order]]), call.result.shape)


@rule("pixel_shuffle")
def pixel_shuffle(call: RuleContext, x: Node, r: int) -> Node:
    return _shuffled(call, x, (call.result.shape[-3], r, r, *x.shape[-2:]), (0, 3, 1, 4, 2))


@rule("pixel_unshuffle")
def pixel_unshuffle(call: RuleContext, x: Node, r: int) -> Node:
    height, width = call.result.shape[-2:]
    return _shuffled(call, x, (x.shape[-3], height, r, width, r), (0, 2, 4, 1, 3))


@rule("channel_shuffle")
def channel_shuffle(call: RuleContext, x: Node, groups: int) -> Node:
    parts = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return reshape(permute(parts, (0, 2, 1, *range(3, parts.rank))), x.shape)


@rule("tril", "triu")
def triangle(call: RuleContext, x: Node, diagonal: int) -> Node:
    op = call.op

    def kernel(box: Box, tile: Tensor) -> Tensor:
        return op(tile, diagonal + box[-2][0] - box[-1][0])

    return mapped(kernel, x.shape, x.dtype, [x], [range(x.rank)], boxed=True)
