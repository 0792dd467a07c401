"""Views between TensorFlow's order of axes and PyTorch's.

The engine takes axis 1 of an image or a volume for its channels, and sweeps its tiles along the
other axes. So every translation works on channels-first views, even where the order would not
change its result. The views of two ops in a row cancel, and their tiles line up.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .registry import Attrs, expect

T = TypeVar("T")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def has_channels_first(attrs: Attrs) -> bool:
    name = attrs.get("data_format", "NHWC")
    expect(name in ("NHWC", "NDHWC", "NCHW", "NCDHW"), f"its data format is {name}")
    return name.startswith("NC")


def to_torch(attrs: Attrs, x: Tensor) -> Tensor:
    """View the input of an op that has a data format as channels-first."""
    return x if has_channels_first(attrs) else x.movedim(-1, 1)


def from_torch(attrs: Attrs, y: Tensor) -> Tensor:
    """Undo `to_torch`."""
    return y if has_channels_first(attrs) else y.movedim(1, -1)


def marked(attrs: Attrs, x: Tensor) -> Tensor:
    """Like `to_torch`, but store a channels-first input so that `AxisOrder` finds its channels."""
    if has_channels_first(attrs) and x.stride(1) != 1:
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return to_torch(attrs, x)


def spatial(attrs: Attrs, per_axis: Sequence[T]) -> list[T]:
    """Return the entries for the axes of space, from a list in the op's data format."""
    return list(per_axis[2:] if has_channels_first(attrs) else per_axis[1:-1])


def torch_shape(attrs: Attrs, shape: Sequence[int]) -> list[int]:
    """Return the shape that `to_torch` would give."""
    return [shape[0], shape[1 if has_channels_first(attrs) else -1], *spatial(attrs, shape)]


class AxisOrder:
    """The channels-first order for the operands of an op that has no data format.

    Channels are the last axis, unless the largest operand has its neighbours in memory on axis 1.
    """

    def __init__(self, *operands: Tensor) -> None:
        self.rank = rank = max(x.dim() for x in operands)
        largest = max(operands, key=lambda x: (x.dim(), x.numel()))
        self.moves = rank in (4, 5) and not largest.stride(1) == 1 < largest.shape[1]
        self.axes = [0, rank - 1, *range(1, rank - 1)] if self.moves else list(range(rank))

    def view(self, x: Tensor) -> Tensor:
        """View an operand in this order. It broadcasts as it did before."""
        if not self.moves or not x.dim():
            return x
        return (x if x.dim() == self.rank else x[(None,) * (self.rank - x.dim())]).movedim(-1, 1)

    def back(self, y: Tensor) -> Tensor:
        return y.movedim(1, -1) if self.moves else y

    def axis(self, axis: int) -> int:
        return self.axes.index(axis + self.rank if axis < 0 else axis)

    def arranged(self, per_axis: Sequence[T]) -> list[T]:
        return [per_axis[axis] for axis in self.axes]


def elementwise(function: Callable[..., Tensor], *operands: Tensor, **options: Any) -> Tensor:
    """Apply a pointwise function to channels-first views."""
    order = AxisOrder(*operands)
    return order.back(function(*map(order.view, operands), **options))


def padded(
    x: Tensor, ends: Sequence[Sequence[int]], value: float = 0, varies: bool = False
) -> Tensor:
    """Pad the last axes, which have one pair each in `ends`. A negative number crops.

    If the padding `varies` with the input's size, a GPU runs the op also where it adds nothing. A
    step then has the same ops at every size, and one plan serves them all.
    """
    flat = [n for pair in reversed(ends) for n in pair]
    is_needed = any(flat) or (varies and not x.is_cpu)
    return torch.constant_pad_nd(x, flat, value) if is_needed else x


def cropped(x: Tensor, ends: Sequence[Sequence[int]]) -> Tensor:
    """Undo `padded`, as a view."""
    for axis, (before, after) in enumerate(ends, x.dim() - len(ends)):
        if before or after:
            x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
