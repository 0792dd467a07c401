"""Computes a node region by region for a writer, so that the result is never stored whole."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..ir.box import Box, Shape, chunk_boxes, extent, volume
from ..ir.node import Node
from ..ops.primitives.region import region
from ..planner.regions import choose_regions, files_read
from .executor import Executor


def stream(executor: Executor, node: Node, chunks: Shape) -> Iterator[tuple[Box, Tensor]]:
    """Yield every box of the size `chunks`, with a copy of its values on the host."""
    costs, pool = executor.costs, executor.pool
    executor.resume([node])
    boxes = choose_regions(node, chunks, costs.tile if costs.forced else pool.limit // 8)
    for box, following in zip(boxes, [*boxes[1:], None]):
        part = region(node, box)
        executor.compute([part])
        assert part.data is not None
        for data, needed in files_read(node, following) if following else ():
            data.prefetch(needed)
        for inside in chunk_boxes(extent(box), chunks):
            pool.make_room(2 * volume(inside) * node.dtype.itemsize)
            values = pool.retrying(partial(_on_host, part, inside))
            yield tuple([(at + lo, at + hi) for (at, _), (lo, hi) in zip(box, inside)]), values


def _on_host(node: Node, box: Box) -> Tensor:
    assert node.data is not None
    return node.data.read(box).to("cpu", copy=True)
