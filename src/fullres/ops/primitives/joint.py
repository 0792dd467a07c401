"""Several nodes from one kernel, each of which keeps or adds up other axes of a common domain."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from ...ir.box import Box, Shape
from ...ir.node import Node
from .map import Axes, mapped


class JointResult(NamedTuple):
    axes: Sequence[int]  # of the domain. Partial results are added up along the others.
    whole: Shape  # the extents of further axes, which come last and are never split
    dtype: torch.dtype


class _LastCall:
    """Holds the outputs of the kernel's last call until their nodes have taken them."""

    def __init__(self, kernel: Callable[..., Sequence[Tensor]]) -> None:
        self.kernel = kernel
        self.outputs: dict[tuple[int, Box], Tensor] = {}

    def take(self, which: int, places: Sequence[int], own: Box, *tiles: Tensor) -> Tensor:
        box = tuple([own[place] for place in places])
        if (which, box) not in self.outputs:
            self.outputs.clear()
            self.outputs = {(i, box): tile for i, tile in enumerate(self.kernel(box, *tiles))}
        return self.outputs.pop((which, box))


def jointly(
    kernel: Callable[..., Sequence[Tensor]], domain: Shape, outputs: Sequence[JointResult],
    inputs: Sequence[Node], axes: Sequence[Axes], order: Sequence[int], **options: Any,
) -> list[Node]:  # fmt: skip
    """Return a node for each of the tiles that `kernel(box, *tiles)` gives for a box of `domain`.

    Each node can be computed alone. The planner runs the tiles of such siblings side by side, and
    the kernel then runs once for all of them. The other arguments are those of `mapped`, with the
    axes of `domain`.
    """
    last, nodes = _LastCall(kernel), []
    for which, (kept, whole, dtype) in enumerate(outputs):
        shape = (*[domain[axis] for axis in kept], *whole)
        summed = [axis for axis in range(len(domain)) if axis not in kept]
        places = [
            kept.index(axis) if axis in kept else len(shape) + summed.index(axis)
            for axis in range(len(domain))
        ]
        follows = [[None if axis is None else places[axis] for axis in each] for each in axes]
        node = mapped(
            partial(last.take, which, places), shape, dtype, inputs, follows,
            reduced=tuple([domain[axis] for axis in summed]), unsplit=range(len(kept), len(shape)),
            order=[places[axis] for axis in order], is_fusion_root=True, boxed=True, **options,
        )  # fmt: skip
        nodes.append(node)
    siblings = [ref(node) for node in nodes]
    for node in nodes:
        assert node.tile_op is not None
        node.tile_op.siblings = siblings
    return nodes
