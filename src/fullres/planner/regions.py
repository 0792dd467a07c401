"""Cuts the work on a large file into regions, which are computed one after another.

One pipeline over a whole slide would hold a row of tiles for every layer, and a task for every
tile. A region computes its halos again instead, so memory and planning do not grow with the image.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from ..ir.box import Box, Shape, ceil_div, volume, whole
from ..ir.node import Node, Streamed
from ..ir.traversal import largest_operand, pending
from ..memory.chunk_cache import CACHE
from ..ops.primitives.region import required
from ..sizes import KIB
from .cost_model import CostModel

_MOST_REPEATED = 1.3  # times the work of the whole, beyond which spilling costs less
_SMALL = 64 * KIB
_MOST_TILES = 48  # A region of this size is far out of the cache, and its halo is small.


class Goal(NamedTuple):
    """A space to cut into regions, and the boxes of nodes that each region computes."""

    shape: Shape
    boxes: Callable[[Box], Mapping[Node, Box]]

    @classmethod
    def of_node(cls, node: Node) -> "Goal":
        return cls(node.shape, lambda box: {node: box})

    @classmethod
    def of_sums(cls, sums: Sequence[Node]) -> "Goal":
        """Each region adds up the same share of every node's last reduction axes."""
        shape = max([node.tile_op.inner for node in sums if node.tile_op], key=prod)

        def shares(box: Box) -> dict[Node, Box]:
            found = {node: _share(node, box, shape) for node in sums}
            return {node: share for node, share in found.items() if share is not None}

        return cls(shape, shares)


def region_bytes(costs: CostModel) -> int:
    """Return the memory that one region may take as a single tile."""
    return min(costs.buffers(), costs.pool.limit // 3, _MOST_TILES * costs.tile)


def region_size(goal: Goal, chunks: Shape, costs: CostModel) -> Shape:
    """Return a multiple of `chunks`, halved until a region fits or too much work is repeated."""
    size, is_one_tile = goal.shape, len(goal.boxes(whole(goal.shape))) == 1
    target = region_bytes(costs) // 2 if is_one_tile else region_bytes(costs) * 3 // 2
    least, held = _cost(goal, size)
    while held > target:
        halves = [
            (*size[:axis], ceil_div(ceil_div(n, chunk), 2) * chunk, *size[axis + 1 :])
            for axis, (n, chunk) in enumerate(zip(size, chunks))
            if n > chunk
        ]
        if not halves:
            break
        # Of equals, the squarest wins: it shares the fewest chunks with its neighbours.
        (work, held), _, best = min([(_cost(goal, half), max(half), half) for half in halves])
        if work > _MOST_REPEATED * least:
            break
        size = best
    return size


def in_columns(goal: Goal, size: Shape, boxes: list[Box]) -> list[Box]:
    """Order regions in columns, so narrow that the cache keeps the chunks between two rows."""
    split = [axis for axis, (s, n) in enumerate(zip(size, goal.shape)) if s < n]
    if len(split) < 2:
        return boxes
    axis = split[-1]

    def fits(width: int) -> bool:
        row = _middle(goal.shape, (*size[:axis], width, *size[axis + 1 :]))
        nbytes = sum([data.cover(box) for data, box in files_read(goal.boxes(row))])
        return 4 * nbytes <= 3 * CACHE.capacity

    if fits(goal.shape[axis]) or not fits(width := size[axis]):
        return boxes
    while width < goal.shape[axis] and fits(width + size[axis]):
        width += size[axis]
    return sorted(boxes, key=lambda box: sum(box[axis]) // 2 // width)


def invariants(ends: Collection[Node]) -> set[Node]:
    """Return the small pending nodes that every region would compute again, such as weights."""
    small: set[Node] = set()
    wanted: set[Node] = set()
    for node in pending(ends):
        assert node.tile_op is not None
        fits = node.tile_op.constant or largest_operand(node) <= _SMALL
        if fits and node not in ends and all(n in small or n.is_stored for n in node.inputs):
            small.add(node)
        else:
            wanted.update(small.intersection(node.inputs))
    return wanted


def files_read(boxes: Mapping[Node, Box]) -> list[tuple[Streamed, Box]]:
    """Return the boxes of files that these boxes of nodes need."""
    found = required(boxes).items()
    return [(n.data, b) for n, needed in found if isinstance(n.data, Streamed) for b in needed]


def _share(node: Node, box: Box, shape: Shape) -> Box | None:
    """Return the node's part of a region. What cannot be split goes to the last region."""
    assert node.tile_op is not None
    domain, order = node.shape + node.tile_op.inner, node.tile_op.order
    share = list(whole(domain))
    for axis, (lo, hi), n in zip(range(len(domain) - len(shape), len(domain)), box, shape):
        if axis >= node.rank and (order is None or axis in order):
            share[axis] = lo * domain[axis] // n, hi * domain[axis] // n
        elif hi < n:
            return None
    return tuple(share) if volume(tuple(share)) else None


def _middle(shape: Shape, size: Shape) -> Box:
    starts = [(ceil_div(n, s) - 1) // 2 * s for n, s in zip(shape, size)]
    return tuple([(lo, min(lo + s, n)) for lo, s, n in zip(starts, size, shape)])


def _cost(goal: Goal, size: Shape) -> tuple[float, int]:
    """Return the bytes that all regions of that size compute, and those that one may store."""
    box, work, held = _middle(goal.shape, size), 0, 0
    ends = goal.boxes(box)
    for node, boxes in required(ends).items():
        nbytes = sum([volume(each[: node.rank]) for each in boxes]) * node.dtype.itemsize
        if node in ends or (node.tile_op and not node.tile_op.is_view):
            work += nbytes
            if node in ends or (node.tile_op and node.tile_op.is_fusion_root):
                held += nbytes
    return work * (prod(goal.shape) / volume(box)), held
