"""Max and average pools.

A tile is cut at a multiple of the stride and goes through the stock kernel with the op's own
options. Its outputs are then those of the whole tensor, shifted, except near a cut, where they
see false padding and are dropped.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import Box, Shape, dense_strides, extent
from ...ir.node import Node, TileOp
from ...ir.tiles import empty_in_layout
from ..primitives.indexed import checked
from ..primitives.map import along
from ..primitives.movement import refit
from ..primitives.window import per_axis, windows
from ..registry import Op, RuleContext, aten, require, rule


class PoolWindow:
    """The windows of one pooling call, and the smaller problems that its tiles pose."""

    def __init__(self, call: RuleContext, x: Shape, y: Shape, options: Sequence[Any]) -> None:
        self.rank = 3 if "3d" in call.name else 2
        kernel, stride, padding = options[0], options[1] or options[0], options[2]
        dilation, self.ceil = options[3:5] if call.name.startswith("max") else (1, options[3])
        require(call.name.startswith("max") or options[5] != 0)  # the kernel refuses that divisor
        sizes = [per_axis(n, self.rank) for n in (kernel, stride, padding, dilation)]
        self.windows = windows(x[-self.rank :], y[-self.rank :], *sizes)
        self.options, self.space = options, x[-self.rank :]
        self.forward = self.suited(getattr(aten, call.name.removesuffix("_backward")), len(x))

    def suited(self, op: Op, rank: int) -> Op:
        """Wrap a 3D kernel, which refuses an unbatched volume that looks channels-last."""
        return _in_standard_layout(op) if (self.rank, rank) == (3, 4) else op

    def cut(self, outputs: Box) -> Box:
        """Return the inputs of a smaller problem that has these outputs right."""
        spans = []
        for window, span in zip(self.windows, outputs[-self.rank :]):
            lo, hi = window.read(span)
            lo = max(0, min(lo, hi - window.reach))  # kernels refuse an input below their size
            lo -= lo % window.stride
            spans.append((lo, min(window.inputs, max(hi, lo + window.reach))))
        return (*outputs[: -self.rank], *spans)

    def outputs_of(self, cut: Box) -> Box:
        """Return where all the outputs of that smaller problem lie."""
        ceil, spans = self.ceil, []
        for (_, _, reach, stride, padding), (lo, hi) in zip(self.windows, cut[-self.rank :]):
            count = (hi - lo + 2 * padding - reach + (stride - 1 if ceil else 0)) // stride + 1
            count -= ceil and (count - 1) * stride >= hi - lo + padding
            spans.append((lo // stride, lo // stride + count))
        return (*cut[: -self.rank], *spans)

    def touching(self, inputs: Box) -> Box | None:
        spans = [w.touching(span) for w, span in zip(self.windows, inputs[-self.rank :])]
        return (*inputs[: -self.rank], *spans) if all(lo < hi for lo, hi in spans) else None

    def renumber(self, indices: Tensor, cut: Box, to_whole: bool) -> Tensor:
        """Convert a max pool's indices between positions in the cut and in the whole input."""
        spans = cut[-self.rank :]
        old, new = (extent(spans), self.space) if to_whole else (self.space, extent(spans))
        result = torch.zeros_like(indices)
        for (lo, _), n, was, now in zip(spans, old, dense_strides(old), dense_strides(new)):
            result += (indices // was % n + (lo if to_whole else -lo)) * now
        return result


def _in_standard_layout(op: Op) -> Op:
    def standard(argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument.stride() != dense_strides(argument.shape):
            return argument.clone(memory_format=torch.contiguous_format)
        return argument

    return lambda *args: op(*map(standard, args))


class PoolForward(TileOp):
    is_fusion_root = True

    def __init__(self, pool: PoolWindow) -> None:
        self.pool = pool

    def needs(self, box: Box) -> tuple[Box]:
        return (self.pool.cut(box),)

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        result = self.pool.forward(tiles[0], *self.pool.options)
        pooled = result[0] if isinstance(result, tuple) else result
        return refit(pooled, self.pool.outputs_of(self.pool.cut(box)), box)

    def scratch(self, box: Box, nbytes: int) -> int:
        return 2 * nbytes


class PoolIndices(PoolForward):
    """Computes a max pool's indices. The backward op finds them itself, so this rarely runs."""

    is_fusion_root = False

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        cut, indices = self.pool.cut(box), self.pool.forward(tiles[0], *self.pool.options)[1]
        return self.pool.renumber(refit(indices, self.pool.outputs_of(cut), box), cut, True)


class PoolBackward(TileOp):
    """Computes the input's gradient. A max pool also reads its input or its indices."""

    is_fusion_root = True

    def __init__(self, pool: PoolWindow, call: RuleContext, from_input: bool) -> None:
        self.pool, self.from_input = pool, from_input
        self.backward = pool.suited(call.op, len(call.result.shape))
        self.dtype, self.device = call.result.dtype, call.device
        # CUDA's channels-last kernel picks a pixel's windows as if nothing were padded.
        padded = any(window.padding for window in pool.windows)
        if call.name == "avg_pool2d_backward" and padded and call.device.type != "cpu":
            self.backward = _in_standard_layout(call.op)

    def needs(self, box: Box) -> tuple[Box | None, Box | None]:
        outputs = self.pool.touching(box)
        return outputs, self.pool.cut(outputs) if outputs and self.from_input else outputs

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        pool, outputs = self.pool, self.pool.touching(box)
        if outputs is None:
            return torch.zeros(extent(box), dtype=self.dtype, device=self.device)
        cut = pool.cut(outputs)
        held = pool.outputs_of(cut)
        grad = refit(tiles[0], outputs, held)
        if self.from_input:
            x, indices = tiles[1], [pool.forward(tiles[1], *pool.options)[1]]
        else:
            x = empty_in_layout(grad, extent(cut))
            indices = [refit(pool.renumber(t, cut, False), outputs, held) for t in tiles[1:]]
        return refit(self.backward(grad, x, *pool.options, *indices), cut, box)

    def scratch(self, box: Box, nbytes: int) -> int:
        return 2 * nbytes


@rule("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")
def pool(call: RuleContext, x: Node, *options: Any) -> Any:
    shape = call.result.shape
    geometry = PoolWindow(call, x.shape, shape, options)
    # With dilation a window can step over every input. Its index then points outside the tensor.
    require(call.name.startswith("avg") or all(w.reach <= w.inputs for w in geometry.windows))
    pooled = Node(shape, x.dtype, PoolForward(geometry), [x])
    if call.name.startswith("avg"):
        return pooled
    if shape == x.shape:  # as in `heat == max_pool2d(heat, 3, 1, 1)`, which finds the peaks
        call.compared.append(x)
    return pooled, Node(shape, torch.int64, PoolIndices(geometry), [x])


@rule("avg_pool2d_backward", "avg_pool3d_backward")
def avg_pool_backward(call: RuleContext, grad: Node, x: Node, *options: Any) -> Node:
    tile_op = PoolBackward(PoolWindow(call, x.shape, grad.shape, options), call, from_input=False)
    return Node(x.shape, x.dtype, tile_op, [grad])


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: RuleContext, grad: Node, x: Node, *rest: Any) -> Node:
    *options, indices = rest
    geometry, made_by = PoolWindow(call, x.shape, grad.shape, options), indices.tile_op
    require(all(w.reach <= w.inputs for w in geometry.windows))
    known = isinstance(made_by, PoolIndices) and list(made_by.pool.options) == options
    inputs = [grad, indices.inputs[0] if known else indices]
    return Node(x.shape, x.dtype, PoolBackward(geometry, call, from_input=known), inputs)


@rule("max_unpool2d", "max_unpool3d", last_resort=True)
def max_unpool(
    call: RuleContext, x: Node, indices: Node, size: Sequence[int], *options: Any
) -> Node:
    op, space = call.op, range(x.rank - len(size), x.rank)
    indices = checked(call, indices, prod(size), space[0])
    node = along(
        lambda tile, places: op(tile, places, size, *options), space, call.result.shape, x.dtype,
        x, indices, is_fusion_root=True,
    )  # fmt: skip
    if torch.are_deterministic_algorithms_enabled():  # then the kernel refuses, or warns
        call.eager.append(node)
    return node
