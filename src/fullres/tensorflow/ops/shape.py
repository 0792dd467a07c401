"""Ops that rearrange elements: views, joins, pads, and moves between space, batch and depth."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ops.registry import aten
from .layout import AxisOrder, cropped, from_torch, padded, to_torch
from .registry import Attrs, Static, expect, integers, translates


@translates("Reshape", static=[1], any_type=True)
def reshape(attrs: Attrs, x: Tensor, shape: Static) -> Tensor:
    expect(x.numel() or -1 not in shape, "it infers an extent of an empty tensor")
    return x.reshape(integers(shape))


@translates("ExpandDims", static=[1], any_type=True)
def expand_dims(attrs: Attrs, x: Tensor, axis: Static) -> Tensor:
    return x.unsqueeze(axis.item())


@translates("Squeeze", any_type=True)
def squeeze(attrs: Attrs, x: Tensor) -> Tensor:
    axes = attrs["squeeze_dims"]
    expect(all(x.shape[axis] == 1 for axis in axes), "it squeezes an axis that is longer than one")
    return x.squeeze(axes) if axes else x.squeeze()


@translates("Transpose", static=[1], any_type=True)
def transpose(attrs: Attrs, x: Tensor, order: Static) -> Tensor:
    return x.permute(integers(order))


@translates("BroadcastTo", static=[1], any_type=True)
def broadcast_to(attrs: Attrs, x: Tensor, shape: Static) -> Tensor:
    return x.expand(integers(shape))


@translates("Fill", static=[0], any_type=True)
def fill(attrs: Attrs, shape: Static, value: Tensor) -> Tensor:
    return value.reshape(()).expand(integers(shape))


@translates("Tile", static=[1], any_type=True)
def tile(attrs: Attrs, x: Tensor, multiples: Static) -> Tensor:
    """An axis of one element is repeated as a view, which is all that a sum's gradient needs."""
    axes = list(zip(x.shape, integers(multiples), strict=True))
    if (repeats := [1 if n == 1 else times for n, times in axes]) != [1] * x.dim():
        x = x.repeat(repeats)
    return x.expand([n * times for n, times in axes])


@translates("ConcatV2", static=[-1], any_type=True)
def concat(attrs: Attrs, *inputs: Any) -> Tensor:
    *parts, axis = inputs
    order = AxisOrder(*parts)
    return order.back(torch.cat([order.view(part) for part in parts], order.axis(axis.item())))


@translates("Concat", static=[0], any_type=True)
def concat_v1(attrs: Attrs, axis: Static, *parts: Tensor) -> Tensor:
    return concat(attrs, *parts, axis)


@translates("Pack", any_type=True)
def pack(attrs: Attrs, *parts: Tensor) -> Tensor:
    parts = tuple(part.unsqueeze(attrs["axis"]) for part in parts)
    order = AxisOrder(*parts)
    return order.back(torch.cat([order.view(part) for part in parts], order.axis(attrs["axis"])))


@translates("Unpack", any_type=True)
def unpack(attrs: Attrs, x: Tensor) -> tuple[Tensor, ...]:
    expect(x.shape[attrs["axis"]] == attrs["num"], "its axis has another length than it expects")
    return x.unbind(attrs["axis"])


@translates("Split", static=[0], any_type=True)
def split(attrs: Attrs, axis: Static, x: Tensor) -> tuple[Tensor, ...]:
    count = attrs["num_split"]
    return tuple(x.split_with_sizes([x.shape[axis.item()] // count] * count, axis.item()))


@translates("SplitV", static=[1, 2], any_type=True)
def split_unevenly(attrs: Attrs, x: Tensor, sizes: Static, axis: Static) -> tuple[Tensor, ...]:
    rest = x.shape[axis.item()] - sum(n for n in integers(sizes) if n >= 0)
    return tuple(x.split_with_sizes([rest if n < 0 else n for n in integers(sizes)], axis.item()))


@translates("ReverseV2", static=[1])
def reverse(attrs: Attrs, x: Tensor, axes: Static) -> Tensor:
    order = AxisOrder(x)
    return order.back(order.view(x).flip([order.axis(axis) for axis in integers(axes)]))


@translates("Roll", static=[1, 2])
def roll(attrs: Attrs, x: Tensor, shifts: Static, axes: Static) -> Tensor:
    order = AxisOrder(x)
    return order.back(order.view(x).roll(integers(shifts), list(map(order.axis, integers(axes)))))


@translates("MatrixBandPart", static=[1, 2])
def band(attrs: Attrs, x: Tensor, below: Static, above: Static) -> Tensor:
    x = x if below < 0 else x.triu(-below.item())
    return x if above < 0 else x.tril(above.item())


@translates("Pad", static=[1])
@translates("PadV2", static=[1, 2])
def pad(attrs: Attrs, x: Tensor, ends: Static, value: Static | None = None) -> Tensor:
    expect((ends >= 0).all(), "its padding is negative")
    order, number = AxisOrder(x), 0 if value is None else value.item()
    return order.back(padded(order.view(x), order.arranged(ends.tolist()), number, varies=True))


def _mirrored(attrs: Attrs, ends: Static, x: Tensor) -> list[tuple[int, int, int, int]]:
    """Return each padded axis, its two ends, and how far from the edge the mirror image begins."""
    gap = int(attrs["mode"] == "REFLECT")
    pairs = AxisOrder(x).arranged(ends.tolist())
    return [(axis, a, b, gap) for axis, (a, b) in enumerate(pairs) if a or b]


@translates("MirrorPad", static=[1])
def mirror_pad(attrs: Attrs, x: Tensor, ends: Static) -> Tensor:
    order, axes = AxisOrder(x), _mirrored(attrs, ends, x)
    x = order.view(x)
    expect(all(max(a, b) + gap <= x.shape[axis] for axis, a, b, gap in axes), "it pads too far")
    for axis, before, after, gap in axes:
        first, last = (
            x.narrow(axis, gap, before),
            x.narrow(axis, x.shape[axis] - gap - after, after),
        )
        x = torch.cat(
            [part for part in (first.flip(axis), x, last.flip(axis)) if part.numel()], axis
        )
    return order.back(x)


@translates("MirrorPadGrad", static=[1])
def mirror_pad_gradient(attrs: Attrs, grad: Tensor, ends: Static) -> Tensor:
    order, axes = AxisOrder(grad), _mirrored(attrs, ends, grad)
    grad = order.view(grad)
    for axis, before, after, gap in axes:
        length = grad.shape[axis] - before - after
        first, middle, last = grad.split_with_sizes([before, length, after], axis)
        grad = middle.clone()
        for start, part in ((gap, first), (length - gap - after, last)):
            if part.numel():
                grad.narrow(axis, start, part.shape[axis]).add_(part.flip(axis))
    return order.back(grad)


def _rearranged(x: Tensor, split: Sequence[int], order: Sequence[int], shape: Any) -> Tensor:
    return x.reshape(split).permute(*order).reshape(shape)


@translates("SpaceToBatchND", static=[1, 2])
def space_to_batch(attrs: Attrs, x: Tensor, block: Static, ends: Static) -> Tensor:
    steps, rank = integers(block), len(block)
    order, rest = AxisOrder(x), x.shape[rank + 1 :]
    pairs = [[0, 0], *ends.tolist(), *[[0, 0]] * len(rest)]
    x = order.back(padded(order.view(x), order.arranged(pairs)))
    coarse = [n // step for n, step in zip(x.shape[1:], steps)]
    split = [len(x), *[n for pair in zip(coarse, steps) for n in pair], prod(rest)]
    axes = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)]
    return _rearranged(x, split, axes, (len(x) * prod(steps), *coarse, *rest))


@translates("BatchToSpaceND", static=[1, 2])
def batch_to_space(attrs: Attrs, x: Tensor, block: Static, ends: Static) -> Tensor:
    steps, rank = integers(block), len(block)
    batch, coarse, rest = len(x) // prod(steps), x.shape[1 : rank + 1], x.shape[rank + 1 :]
    axes = [rank, *[a for i in range(rank) for a in (rank + 1 + i, i)], 2 * rank + 1]
    fine = [n * step for n, step in zip(coarse, steps)]
    x = _rearranged(x, [*steps, batch, *coarse, prod(rest)], axes, (batch, *fine, *rest))
    return cropped(x, [*ends.tolist(), *[[0, 0]] * len(rest)])


@translates("SpaceToDepth")
def space_to_depth(attrs: Attrs, x: Tensor) -> Tensor:
    step, x = attrs["block_size"], to_torch(attrs, x).movedim(1, -1)
    batch, height, width = len(x), x.shape[1] // step, x.shape[2] // step
    split = batch, height, step, width, step, x.shape[3]
    y = _rearranged(x, split, (0, 1, 3, 2, 4, 5), (batch, height, width, step * step * x.shape[3]))
    return from_torch(attrs, y.movedim(-1, 1))


@translates("DepthToSpace")
def depth_to_space(attrs: Attrs, x: Tensor) -> Tensor:
    step, x = attrs["block_size"], to_torch(attrs, x).movedim(1, -1)
    batch, height, width, depth = *x.shape[:3], x.shape[3] // step**2
    split = batch, height, width, step, step, depth
    y = _rearranged(x, split, (0, 1, 3, 2, 4, 5), (batch, height * step, width * step, depth))
    return from_torch(attrs, y.movedim(-1, 1))


@translates("Slice", static=[1, 2], any_type=True)
def take_box(attrs: Attrs, x: Tensor, begin: Static, size: Static) -> Tensor:
    expect((begin >= 0).all(), "it begins before the tensor")
    for axis, (start, n) in enumerate(zip(integers(begin), integers(size))):
        if n != x.shape[axis] or start:
            x = x.narrow(axis, start, x.shape[axis] - start if n < 0 else n)
    return x


class StridedBox:
    """The elements that a strided slice takes along each axis, and the shape that it gives them."""

    def __init__(self, attrs: Attrs, shape: Sequence[int], *bounds: Static) -> None:
        def flagged(name: str, i: int) -> bool:
            return bool(attrs[f"{name}_mask"] >> i & 1)

        entries = list(enumerate(zip(*map(integers, bounds))))
        named = sum(not flagged("ellipsis", i) and not flagged("new_axis", i) for i, _ in entries)
        expect(named <= len(shape) and bounds[2].all(), "its slices do not suit the tensor")
        self.taken: list[range] = []
        self.shape: list[int] = []
        for i, (begin, end, step) in entries:
            ahead = shape[len(self.taken) :]
            if flagged("ellipsis", i):
                self._take_whole(ahead[: len(shape) - named])
            elif flagged("new_axis", i):
                self.shape.append(1)
            elif flagged("shrink_axis", i):
                expect(-ahead[0] <= begin < ahead[0], "its index is out of bounds")
                self.taken.append(range(ahead[0])[begin:][:1])
            else:
                first, last = flagged("begin", i), flagged("end", i)
                span = range(ahead[0])[None if first else begin : None if last else end : step]
                self.taken.append(span)
                self.shape.append(len(span))
        self._take_whole(shape[len(self.taken) :])
        self.reversed = [a for a, span in enumerate(self.taken) if span.step < 0 and len(span) > 1]
        self.taken = [span if span.step > 0 else span[::-1] for span in self.taken]

    def _take_whole(self, extents: Sequence[int]) -> None:
        self.taken += map(range, extents)
        self.shape += extents


@translates("StridedSlice", static=[1, 2, 3])
def strided_slice(attrs: Attrs, x: Tensor, *bounds: Static) -> Tensor:
    box = StridedBox(attrs, x.shape, *bounds)
    if not all(box.taken):
        return x.new_empty(box.shape)
    x = x[tuple(slice(span[0], span[-1] + 1, span.step) for span in box.taken)]
    order = AxisOrder(x)
    if box.reversed:
        x = order.back(order.view(x).flip(list(map(order.axis, box.reversed))))
    return x.reshape(box.shape)


@translates("StridedSliceGrad", static=[0, 1, 2, 3])
def strided_slice_gradient(attrs: Attrs, sizes: Static, *inputs: Any) -> Tensor:
    *bounds, grad = inputs
    box = StridedBox(attrs, integers(sizes), *bounds)
    if not all(box.taken):
        return torch.zeros(integers(sizes), dtype=grad.dtype, device=grad.device)
    grad = grad.reshape([len(span) for span in box.taken])
    order = AxisOrder(grad)
    grad, ends = order.view(grad), []
    grad = grad.flip(list(map(order.axis, box.reversed))) if box.reversed else grad
    for axis, (span, n) in enumerate(order.arranged(list(zip(box.taken, integers(sizes))))):
        if span.step > 1 and len(span) > 1:
            spaced = [*grad.shape[:axis], span[-1] + 1 - span[0], *grad.shape[axis + 1 :]]
            grad = aten.slice_backward(grad, spaced, axis, 0, spaced[axis], span.step)
        ends.append((span[0], n - 1 - span[-1]))
    return order.back(padded(grad, ends))
