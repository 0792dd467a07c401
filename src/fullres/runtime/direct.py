"""Computes a small node without a plan, since planning it would take longer than its kernels.

That is so for a window of a large array, in a loop that reads and writes one after another.
"""

from typing import Any

from torch import Tensor

from ..ir.box import Box, Grid, volume, whole
from ..ir.node import Node, Streamed
from ..memory.block_array import BlockArray
from ..planner.cost_model import CostModel

_MOST_STEPS, _MOST_BLOCKS = 64, 8


def compute_directly(node: Node, costs: CostModel) -> None:
    """Give the node its data if a few cheap steps on single tiles will do, or else nothing."""
    pool, need = costs.pool, _bytes_of_steps(node, costs.tile)
    if need is None or need > costs.cap or not pool.make_room(need):
        return
    result = BlockArray(pool, Grid(node.shape, (1,) * node.rank))
    block = result.blocks[(0,) * node.rank]
    block.origin = node.origin
    pool.retrying(lambda: pool.put(block, _tile(node, whole(node.shape))))
    node.store(result)


def _bytes_of_steps(root: Node, tile: int) -> int | None:
    """Return the memory that the steps take, or None if they are worth a plan."""
    steps, total = [(root, whole(root.shape))], 0
    for node, box in steps:
        nbytes, tile_op = volume(box) * node.dtype.itemsize, node.tile_op
        if nbytes > tile or len(steps) > _MOST_STEPS or isinstance(node.data, Streamed):
            return None
        if isinstance(data := node.data, BlockArray) and len(data.grid) > _MOST_BLOCKS:
            touched = volume(data.grid.cover(box)) * node.dtype.itemsize
            if touched > _MOST_BLOCKS * tile:  # The planner may cut its blocks finer.
                return None
        if tile_op is None:
            total += nbytes
        elif tile_op.is_fusion_root or tile_op.inner or tile_op.flops:
            return None
        else:
            total += 0 if tile_op.is_view else nbytes + tile_op.scratch(box, nbytes)
            steps += [step for step in zip(node.inputs, tile_op.needs(box)) if step[1] is not None]  # type: ignore[misc]
    return total + root.nbytes


def _tile(node: Node, box: Box) -> Tensor:
    if (data := node.data) is not None:
        tile = data.read(box)
        if isinstance(data, BlockArray):  # The next part of a window often reads the same blocks.
            for index in data.grid.touching(box):
                data.pool.rank(data.blocks[index], is_hot=True)
        return tile
    assert node.tile_op is not None
    parts = zip(node.inputs, node.tile_op.needs(box))
    tiles: list[Any] = [None if part is None else _tile(source, part) for source, part in parts]
    return node.tile_op.compute(box, *tiles)
