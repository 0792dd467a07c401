"""The tile op behind most rules: each input axis follows an output axis, or is read whole."""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import Box, Shape, extent
from ...ir.node import Node, TileOp, natural_order, wide
from ...ir.tiles import crop

Axes = Sequence[int | None]  # per input axis: the axis of the box that it follows, or None
Kernel = Callable[..., Tensor]


class Mapped(TileOp):
    """Calls a kernel on tiles. `mapped` describes the arguments."""

    def __init__(
        self,
        kernel: Kernel,
        shape: Shape,
        inputs: Sequence[Node],
        axes: Sequence[Axes],
        *,
        reduced: Shape = (),
        unsplit: Collection[int] = (),
        order: Sequence[int] | None = None,
        is_fusion_root: bool = False,
        flops: float = 0,
        boxed: bool = False,
        merge: Callable[[Tensor, Tensor], Tensor] | None = None,
        temporaries: float = 1,
        setup: int = 0,
        overwrites: bool = False,
        is_pairwise: bool = False,
    ) -> None:
        self.kernel, self.shape, self.unsplit, self.boxed = kernel, shape, unsplit, boxed
        self.inner, self.is_fusion_root, self.flops = (
            reduced,
            is_fusion_root or bool(reduced),
            flops,
        )
        if self.is_fusion_root:
            mode = torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
            self.kernel = with_setting_of_now(kernel, *mode)
        self.setup, self.overwrites, self.is_pairwise = setup, overwrites, is_pairwise
        self._merge, self._temporaries = merge, temporaries
        domain = shape + reduced
        if order is None:
            order = (*natural_order(len(shape), inputs), *range(len(shape), len(domain)))
        self.order = [axis for axis in order if axis not in unsplit]
        # An axis of extent one broadcasts, so it is read whole whatever it follows.
        self._axes = [
            [(0, n) if axis is None or n == 1 else axis for axis, n in zip(follows, node.shape)]
            for follows, node in zip(axes, inputs, strict=True)
        ]

    def needs(self, box: Box) -> list[Box]:
        return [
            tuple([box[axis] if isinstance(axis, int) else axis for axis in axes])
            for axes in self._axes
        ]

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        tile = self.kernel(box, *tiles) if self.boxed else self.kernel(*tiles)
        if self.unsplit:
            wanted = [box[a] if a in self.unsplit else (0, n) for a, n in enumerate(tile.shape)]
            tile = crop(tile, tuple(wanted))
        return tile

    def compute_into(self, spare: Tensor, *tiles: Tensor) -> Tensor:
        return self.kernel(*tiles, out=spare)

    def merge(self, total: Tensor, part: Tensor) -> None:
        if self._merge:
            total.copy_(self._merge(total, part))
        else:
            total.add_(part)

    def scratch(self, box: Box, nbytes: int) -> int:
        return int(self._temporaries * nbytes)


def with_setting_of_now(
    kernel: Kernel, current: Callable[[], Any], choose: Callable[[Any], None]
) -> Kernel:
    """Make `kernel` run with a global setting as it is now, although its tiles run later."""
    wanted = current()

    def as_then(*arguments: Any) -> Tensor:
        if (found := current()) == wanted:
            return kernel(*arguments)
        choose(wanted)
        try:
            return kernel(*arguments)
        finally:
            choose(found)

    return as_then


def mapped(
    kernel: Kernel,
    shape: Sequence[int],
    dtype: torch.dtype,
    inputs: Sequence[Node],
    axes: Sequence[Axes],
    **options: Any,
) -> Node:
    """Return a node whose boxes `kernel(*tiles)` computes, from one tile of each input.

    `axes` says, for each axis of each input, which axis of the box it follows. The options are:

    - `unsplit`: axes of the result that the kernel always returns in full.
    - `reduced`: the extents of reduction axes, which are numbered after the result's. The partial
      results along them are added up, or combined by `merge(total, part)`.
    - `boxed`: the kernel is called as `kernel(box, *tiles)`.
    - `temporaries`: the kernel's own memory, as a multiple of that of its tiles and its result.
    - `order`, `is_fusion_root`, `is_pairwise`, `flops`, `setup` and `overwrites`: as in `TileOp`.
    """
    return Node(shape, dtype, Mapped(kernel, tuple(shape), inputs, axes, **options), inputs)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(max(extents) for extents in zip(*padded))


def trailing(node: Node, rank: int) -> range:
    """Return the axes that `node` follows when it is broadcast to `rank` axes."""
    return range(rank - node.rank, rank)


def elementwise(
    kernel: Kernel, *inputs: Node, dtype: torch.dtype | None = None, temporaries: float = 0.5,
    overwrites: bool = False,
) -> Node:  # fmt: skip
    """Apply `kernel` to broadcast tiles. With `overwrites` it takes `out`, which is one of them."""
    shape = broadcast_shape([node.shape for node in inputs])
    axes = [trailing(node, len(shape)) for node in inputs]
    dtype = dtype or inputs[0].dtype
    return mapped(
        kernel, shape, dtype, inputs, axes, temporaries=temporaries, overwrites=overwrites
    )


def along(
    kernel: Kernel,
    unsplit: Collection[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    *inputs: Node,
    **options: Any,
) -> Node:
    """Apply `kernel` to broadcast tiles that hold the axes in `unsplit` in full."""
    axes = [[None if a in unsplit else a for a in trailing(node, len(shape))] for node in inputs]
    return mapped(kernel, shape, dtype, inputs, axes, unsplit=unsplit, **options)


def at_once(
    kernel: Kernel, shape: Sequence[int], dtype: torch.dtype, *inputs: Node, **options: Any
) -> Node:
    """Apply `kernel` to whole inputs, which suits small ones such as per-channel statistics."""
    axes = [[None] * node.rank for node in inputs]
    return mapped(kernel, shape, dtype, inputs, axes, unsplit=range(len(shape)), **options)


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    return elementwise(lambda tile: tile.to(dtype), node, dtype=dtype, temporaries=0)


def bitcast(node: Node, dtype: torch.dtype) -> Node:
    """Read the same bits as another type of the same size."""
    if node.dtype == dtype:
        return node
    return elementwise(lambda tile: tile.view(dtype), node, dtype=dtype, temporaries=0)


def widened(kernel: Kernel, *inputs: Node, dtype: torch.dtype | None = None) -> Node:
    """Apply a formula of several steps, in float32 for half types, as a fused kernel would."""
    result = elementwise(kernel, *[cast(x, wide(x.dtype)) for x in inputs], temporaries=1)
    return cast(result, dtype or inputs[0].dtype)


class Filled(TileOp):
    """Repeats one element, and so takes no memory."""

    is_view = True

    def __init__(self, element: Tensor, defined: bool) -> None:
        self.element, self.defined = element, defined

    def needs(self, box: Box) -> tuple[()]:
        return ()

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        return self.element.expand(extent(box))

    def sliced(self, node: Node, box: Box) -> Node:
        return Node(extent(box), node.dtype, self)


def filled(shape: Sequence[int], number: Any, dtype: torch.dtype, device: torch.device) -> Node:
    """Return a constant node. None stands for memory that nobody has written yet."""
    # PyTorch refuses a number that the type cannot hold, unless it fills a single element.
    count = 1 if prod(shape) == 1 else 2
    element = torch.full([count], 0 if number is None else number, dtype=dtype, device=device)[0]
    return Node(shape, dtype, Filled(element, number is not None))


def scalar(number: Any, dtype: torch.dtype, device: torch.device) -> Node:
    """Return an op's scalar argument as a node, or raise if `dtype` cannot hold it."""
    return Node((), dtype, filled([2], number, dtype, device).tile_op)
