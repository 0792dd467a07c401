"""Convolutions. Three tile ops serve both directions of the plain and the transposed one.

Seen as a plain convolution, `x` is the dense side and `y` the strided side. `ConvFprop` gives y
from x, `ConvDgrad` gives x from y, and `ConvWgrad` needs both.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...devices.rates import suits_channels_last
from ...ir.box import Box, Interval, Shape, ceil_div, extent, volume, whole
from ...ir.node import Node, TileOp, wide
from ..primitives.map import cast, elementwise, filled
from ..primitives.movement import narrow, overlay, permute, refit, reshape
from ..primitives.window import Window, per_axis, windows
from ..registry import RuleContext, aten, require, rule
from .reduction import along_rows, finish, summed
from .workspace import gradient_columns

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# A lone float32 sample reaches oneDNN only if its first four extents multiply to more than this
# (`use_mkldnn` in Convolution.cpp). Otherwise it is unfolded, at a tenth of the speed.
_ONEDNN_THRESHOLD = 20480
# From here on oneDNN gets a weight gradient faster from the standard layout, conversion included.
_MANY_WEIGHTS = 1 << 20
# From this many channels on, matrix products beat oneDNN's weight gradient for AVX2.
_MANY_CHANNELS = 64
_LARGEST_KERNEL = 64  # elements; a larger one that also outgrows the result is an image
_MOST_SLICES = 8  # each one reads all of the other side again


def _format_for(tile: Tensor) -> torch.memory_format:
    """Return the layout in which a tile is convolved: channels-last, or else the user's own."""
    is_last = tile.stride(1) == 1 < tile.shape[1]
    last = is_last or suits_channels_last(tile.device, tile.dtype)
    return _FORMATS[tile.dim()] if last else torch.contiguous_format


def _best_layout(tile: Tensor) -> Tensor:
    return tile.contiguous(memory_format=_format_for(tile))


def _prepared(weight: Node) -> Node:
    weight = elementwise(_best_layout, weight)
    assert weight.tile_op is not None
    weight.tile_op.constant = True
    return weight


def _padded_axis(window: Window, outputs: Interval) -> tuple[Interval, Interval, int]:
    """Return the inputs that exist, those that the kernel gets, and the padding that it adds."""
    (lo, hi), (start, end) = window.read(outputs), window.covered(outputs)
    if 0 <= (lo - start) - (end - hi) < window.stride:
        return (lo, hi), (lo, hi), lo - start
    return (lo, hi), (start, end), 0


class Convolution(TileOp):
    is_fusion_root = True

    def __init__(
        self, x: Shape, y: Shape, weight: Node, stride: Sequence[int], padding: Sequence[int],
        dilation: Sequence[int], groups: int, device: torch.device,
    ) -> None:  # fmt: skip
        self.kernel, self.dtype, self.device = weight.shape[2:], weight.dtype, device
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.windows = windows(x[2:], y[2:], self.kernel, stride, padding, dilation)
        self.x_width, self.y_width = x[1] // groups, y[1] // groups  # channels per group
        self.flops = 2.0 * prod(y) * prod(weight.shape[1:])
        self.setup = weight.nbytes
        self.rank = len(x)

    def sum_over(self, channels: int) -> None:
        """Let tiles split the summed channels, unless half precision would round each part."""
        self.inner = (channels,) if self.groups == 1 and wide(self.dtype) == self.dtype else ()
        self.order = (0, *range(2, self.rank), 1, *[self.rank] * len(self.inner))

    def channels(
        self, own: Interval, other: Interval, on_y: bool
    ) -> tuple[Interval, Interval, int]:
        """Return the channels of x and of y that a tile takes, and its groups, which stay whole."""
        if self.groups == 1:
            return (other, own, 1) if on_y else (own, other, 1)
        width = self.y_width if on_y else self.x_width
        lo, hi = own[0] // width, ceil_div(own[1], width)
        x, y = self.x_width, self.y_width
        return (lo * x, hi * x), (lo * y, hi * y), hi - lo

    def weight_box(self, x: Interval, y: Interval) -> Box:
        return (y, x if self.groups == 1 else (0, self.x_width), *whole(self.kernel))

    def padded(self, x: Tensor, outputs: Box) -> tuple[Tensor, list[int]]:
        """Return the tile and the padding that give just `outputs`, with zeros on true borders."""
        held, wanted, padding = zip(*map(_padded_axis, self.windows, outputs))
        leading = whole(x.shape[:2])
        return refit(x, (*leading, *held), (*leading, *wanted)), list(padding)

    def options(self, padding: Sequence[int], groups: int) -> tuple[Any, ...]:
        return self.stride, padding, self.dilation, False, [0] * len(padding), groups

    def needs_onednn(self, x: Sequence[int], groups: int) -> bool:
        """Return whether a tile worth oneDNN's while would miss it for being thin."""
        if self.device.type != "cpu" or self.dtype != torch.float32 or x[0] > 1 or groups > 1:
            return False
        enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        return bool(enabled) and prod(x[:4]) <= _ONEDNN_THRESHOLD < prod(x)

    def backward(
        self, y: Tensor, x: Tensor, w: Tensor, options: tuple[Any, ...], which: int
    ) -> Tensor:
        forced = self.needs_onednn(x.shape, options[-1])
        if forced:
            x, y = x.to_mkldnn(), y.to_mkldnn()
        mask = [which == 0, which == 1, False]
        result = aten.convolution_backward(y, x, w, None, *options, mask)[which]
        return _best_layout(result.to_dense()) if forced else result

    def unfolded(self, outputs: int, x: Interval) -> int:
        """Return the bytes of the input's copies, which kernels without oneDNN or cuDNN make."""
        if self.device.type != "cpu" or self.dtype == torch.float32:
            return 0
        return outputs * min(x[1] - x[0], self.x_width) * prod(self.kernel) * self.dtype.itemsize


class ConvFprop(Convolution):
    """Computes y. Its axes are batch, channels of y and space, and it sums over those of x."""

    def __init__(self, *problem: Any) -> None:
        super().__init__(*problem)
        self.sum_over(self.x_width)

    def _channels(self, box: Box) -> tuple[Interval, Interval, int]:
        return self.channels(box[1], box[-1] if self.inner else (0, self.x_width), on_y=True)

    def needs(self, box: Box) -> list[Box | None]:
        x, y, _ = self._channels(box)
        space = [window.read(span) for window, span in zip(self.windows, box[2:])]
        bias = None if self.inner and x[0] else (y,)
        return [(box[0], x, *space), self.weight_box(x, y), bias]

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        _, channels, groups = self._channels(box)
        x, padding = self.padded(tiles[0], box[2 : self.rank])
        x, weight, bias = (
            _best_layout(x),
            _best_layout(tiles[1]),
            tiles[2] if len(tiles) > 2 else None,
        )
        if self.needs_onednn(x.shape, groups):
            y = torch.mkldnn_convolution(
                x, weight, bias, padding, self.stride, self.dilation, groups
            )
        else:
            y = aten.convolution(x, weight, bias, *self.options(padding, groups))
        return y if channels == box[1] else y.narrow(1, box[1][0] - channels[0], extent(box)[1])

    def scratch(self, box: Box, nbytes: int) -> int:
        outputs = volume((box[0], *box[2 : self.rank]))
        return nbytes + self.unfolded(outputs, self._channels(box)[0])


class ConvDgrad(Convolution):
    """Computes x. Its axes are batch, channels of x and space, and it sums over those of y."""

    def __init__(self, *problem: Any) -> None:
        super().__init__(*problem)
        self.sum_over(self.y_width)
        self._options = problem[3:]
        self._slices: WeakValueDictionary[Interval, Node] = WeakValueDictionary()

    def sliced(self, node: Node, box: Box) -> Node | None:
        """Compute some channels alone, since a skip connection's gradient is needed only late."""
        (lo, hi), shape = box[1], extent(box)
        if self.groups > 1 or shape != (node.shape[0], hi - lo, *node.shape[2:]):
            return None
        if _MOST_SLICES * (hi - lo) < node.shape[1]:
            return None
        if (part := self._slices.get(box[1])) is None:
            y, weight = node.inputs
            weight = _prepared(narrow(weight, 1, lo, hi - lo))
            tile_op = ConvDgrad(shape, y.shape, weight, *self._options)
            part = self._slices[box[1]] = Node(shape, node.dtype, tile_op, [y, weight])
            part.origin = weight.origin = node.origin
            part.flags = weight.flags = node.flags
        return part

    def _channels(self, box: Box) -> tuple[Interval, Interval, int]:
        return self.channels(box[1], box[-1] if self.inner else (0, self.y_width), on_y=False)

    def _outputs(self, box: Box) -> list[Interval]:
        return [window.touching(span) for window, span in zip(self.windows, box[2:])]

    def needs(self, box: Box) -> list[Box | None]:
        (x, y, _), space = self._channels(box), self._outputs(box)
        if any(lo >= hi for lo, hi in space):
            return [None, None]
        return [(box[0], y, *space), self.weight_box(x, y)]

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        (y, weight), wanted = tiles, box[: self.rank]
        if y is None:
            return torch.zeros(extent(wanted), dtype=self.dtype, device=self.device)
        channels, _, groups = self._channels(box)
        held, padding = [box[0], channels], []
        for window, span, (lo, hi) in zip(self.windows, self._outputs(box), box[2:]):
            # Pose the smallest problem that has these outputs and holds the box. Padding trims
            # both ends alike, and up to stride - 1 more inputs leave the outputs as they are.
            start, end = window.covered(span)
            trim = max(0, min(lo - start, end - hi + window.stride - 1))
            held.append((start + trim, max(end - trim, min(hi, end - trim + window.stride - 1))))
            padding.append(trim)
        like = torch.empty(
            extent(tuple(held)), dtype=y.dtype, device=y.device, memory_format=_format_for(y)
        )
        x = self.backward(
            _best_layout(y), like, _best_layout(weight), self.options(padding, groups), 0
        )
        return refit(x, tuple(held), wanted)

    def scratch(self, box: Box, nbytes: int) -> int:
        outputs = volume((box[0], *self._outputs(box)))
        return nbytes + self.unfolded(max(outputs, 0), self._channels(box)[0])


class ConvWgrad(Convolution):
    """Computes the weight's gradient, and sums over the batch and the space of y."""

    def __init__(self, x: Shape, *problem: Any) -> None:
        super().__init__(x, *problem)
        self.inner = (x[0], *[window.outputs for window in self.windows])
        self.order = (*range(self.rank, 2 * self.rank - 1), 0, *([1] if self.groups == 1 else []))
        avx2 = self.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
        suits = self.device.type == "cpu" and (avx2 or self.dtype == torch.float64)
        fewest = min(self.x_width, self.y_width)
        self.by_products = suits and self.groups == 1 and fewest >= _MANY_CHANNELS

    def needs(self, box: Box) -> list[Box]:
        x, y, _ = self.channels(box[0], box[1], on_y=True)
        batch, *outputs = box[self.rank :]
        space = [window.read(span) for window, span in zip(self.windows, outputs)]
        return [(batch, x, *space), (batch, y, *outputs)]

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        if self.by_products:
            return self._products(box, *tiles)
        channels, y, groups = self.channels(box[0], box[1], on_y=True)
        x, padding = self.padded(tiles[0], box[self.rank + 1 :])
        # Parts of the sum may be far larger than the sum, so half precision must not round them.
        x, grad = x.to(wide(self.dtype)), tiles[1].to(wide(self.dtype))
        held = self.weight_box(channels, y)
        layout = _format_for(x)
        if x.is_cpu and volume(held) > _MANY_WEIGHTS and prod(self.kernel) > 1:
            layout = torch.contiguous_format
        like = torch.empty(extent(held), dtype=x.dtype, device=x.device, memory_format=layout)
        x, grad = (tile.contiguous(memory_format=layout) for tile in (x, grad))
        grad = self.backward(grad, x, like, self.options(padding, groups), 1)
        return refit(grad, held, box[: self.rank])

    def _products(self, box: Box, x: Tensor, y: Tensor) -> Tensor:
        """Compute the gradient with one matrix product per kernel element."""
        axes, leading = list(zip(self.windows, box[self.rank + 1 :])), whole(x.shape[:2])
        held = (*leading, *[window.read(span) for window, span in axes])
        x = refit(x, held, (*leading, *[window.covered(span) for window, span in axes]))
        x, rows = _best_layout(x).movedim(1, -1), y.movedim(1, -1).reshape(-1, y.shape[1])
        grad = x.new_empty((*self.kernel, y.shape[1], x.shape[-1]))
        for tap in product(*map(range, self.kernel)):
            spans = [
                slice(k * gap, k * gap + (n - 1) * step + 1, step)
                for k, gap, n, step in zip(tap, self.dilation, y.shape[2:], self.stride)
            ]
            torch.mm(rows.t(), x[(slice(None), *spans)].reshape(len(rows), -1), out=grad[tap])
        return grad.movedim((-2, -1), (0, 1))

    def scratch(self, box: Box, nbytes: int) -> int:
        if self.by_products:
            return 2 * nbytes
        x, _, groups = self.channels(box[0], box[1], on_y=True)
        copies = 2 if wide(self.dtype) == self.dtype else 5
        if self.device.type != "cpu" or wide(self.dtype) != torch.float32:
            return copies * nbytes + self.unfolded(volume(box[self.rank :]), x)
        padding = [_padded_axis(*axis)[2] for axis in zip(self.windows, box[self.rank + 1 :])]
        batch, *outputs = extent(box[self.rank :])
        columns = gradient_columns(batch, outputs, self.kernel, padding, self.dilation, groups)
        return copies * nbytes + columns * min(x[1] - x[0], self.x_width) * prod(self.kernel) * 4


class Problem:
    """One convolution's shapes and options, from which any of its three tile ops is built."""

    def __init__(
        self, call: RuleContext, x: Shape, y: Shape, weight: Node, stride: Any, padding: Any,
        dilation: Any, groups: int,
    ) -> None:  # fmt: skip
        require(len(x) == len(y) == weight.rank in (3, 4, 5) and weight.dtype.is_floating_point)
        self.shapes, self.call, self.groups = (x, y, weight.shape), call, groups
        options = [per_axis(option, len(x) - 2) for option in (stride, padding, dilation)]
        if len(x) == 3:  # as an image one pixel wide, which has a channels-last layout
            x, y, weight = (*x, 1), (*y, 1), self._lifted(weight)
            options = [[*option, neutral] for option, neutral in zip(options, (1, 0, 1))]
        self.x, self.y, (self.stride, self.padding, self.dilation) = x, y, options
        self.weight = _prepared(weight)

    def _lifted(self, node: Node) -> Node:
        return reshape(node, (*node.shape, 1)) if node.rank == 3 else node

    def _arguments(self, x: Shape, padding: Sequence[int]) -> tuple[Any, ...]:
        device = self.call.device
        return x, self.y, self.weight, self.stride, padding, self.dilation, self.groups, device

    def _readable(self, x: Node) -> tuple[Node, Sequence[int]]:
        """Pad the input itself if some window lies wholly in the padding, with no box to read."""
        x, kernel = self._lifted(x), self.weight.shape[2:]
        axes = windows(x.shape[2:], self.y[2:], kernel, self.stride, self.padding, self.dilation)
        last = [window.covered((window.outputs - 1, window.outputs)) for window in axes]
        if all(w.padding < w.reach and lo < w.inputs for w, (lo, _) in zip(axes, last)):
            return x, self.padding
        extents = [w.padding + max(w.inputs, hi) for w, (_, hi) in zip(axes, last)]
        zeros = filled((*x.shape[:2], *extents), 0, x.dtype, self.call.device)
        return overlay(zeros, x, (0, 0, *self.padding)), [0] * len(axes)

    def correlate(self, x: Node, bias: Node | None = None) -> Node:
        x, padding = self._readable(x)
        tile_op = ConvFprop(*self._arguments(x.shape, padding))
        inputs = [x, self.weight, *([bias] if bias else [])]
        return reshape(Node(self.y, x.dtype, tile_op, inputs), self.shapes[1])

    def spread(self, y: Node) -> Node:
        tile_op = ConvDgrad(*self._arguments(self.x, self.padding))
        return reshape(
            Node(self.x, y.dtype, tile_op, [self._lifted(y), self.weight]), self.shapes[0]
        )

    def weight_gradient(self, x: Node, y: Node) -> Node:
        x, padding = self._readable(x)
        tile_op = ConvWgrad(*self._arguments(x.shape, padding))
        grad = Node(self.weight.shape, wide(x.dtype), tile_op, [x, self._lifted(y)])
        return reshape(cast(grad, x.dtype), self.shapes[2])


@rule("convolution")
def convolution(
    call: RuleContext, x: Node, weight: Node, bias: Node | None, stride: Any, padding: Any,
    dilation: Any, transposed: bool, output_padding: Any, groups: int,
) -> Node:  # fmt: skip
    require(x.dtype == weight.dtype == (bias or x).dtype)
    plain = not transposed and groups == 1 and bias is None and x.shape[1] == weight.shape[1]
    if plain and prod(weight.shape[2:]) > max(_LARGEST_KERNEL, prod(call.result.shape[2:])):
        # Double backward writes a weight's gradient so, with batch and channels exchanged.
        swap = (1, 0, *range(2, x.rank))
        x, y = permute(x, swap), permute(weight, swap)
        kernel = permute(Node(call.result.shape, x.dtype), swap)
        problem = Problem(call, x.shape, y.shape, kernel, dilation, padding, stride, 1)
        return permute(problem.weight_gradient(x, y), swap)
    sides = (call.result.shape, x.shape) if transposed else (x.shape, call.result.shape)
    problem = Problem(call, *sides, weight, stride, padding, dilation, groups)
    require(sides[0][1] == weight.shape[1] * groups and sides[1][1] == weight.shape[0])
    require(bias is None or bias.shape == call.result.shape[1:2])
    if not transposed:
        return problem.correlate(x, bias)
    if bias is None:
        return problem.spread(x)
    bias = reshape(bias, (1, bias.numel, *[1] * (x.rank - 2)))
    return elementwise(lambda tile, b: tile + along_rows(b, tile), problem.spread(x), bias)


@rule("convolution_backward")
def convolution_backward(
    call: RuleContext, grad: Node, x: Node, weight: Node, bias_shape: Any, stride: Any,
    padding: Any, dilation: Any, transposed: bool, output_padding: Any, groups: int,
    wanted: Sequence[bool],
) -> tuple[Node | None, ...]:  # fmt: skip
    dense, strided = (grad, x) if transposed else (x, grad)
    problem = Problem(call, dense.shape, strided.shape, weight, stride, padding, dilation, groups)
    # The parameters' gradients come first: they end their inputs' lives, and nothing waits on them.
    grad_weight = problem.weight_gradient(dense, strided) if wanted[1] else None
    grad_bias = finish(call, summed(grad, (0, *range(2, x.rank))), 2) if wanted[2] else None
    backward = problem.correlate if transposed else problem.spread
    return backward(grad) if wanted[0] else None, grad_weight, grad_bias
