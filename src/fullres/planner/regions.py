"""Cuts a result that goes to a file into regions, which are computed one after another.

One pipeline over a whole slide would hold a row of tiles for every layer, and a task for every
tile. A region computes its halos again instead, so memory and planning do not grow with the image.
"""

from ..ir.box import Box, Shape, ceil_div, chunk_boxes, volume
from ..ir.node import Node, Streamed
from ..memory.chunk_cache import CACHE
from ..ops.primitives.region import required

_MOST_REPEATED = 1.25  # times the work of the whole, beyond which spilling costs less


def choose_regions(node: Node, chunks: Shape, target: int) -> list[Box]:
    """Return boxes of whole `chunks` that cover the node, in the order in which to compute them.

    They are halved until no array in one exceeds `target` bytes, or too much work is repeated.
    """
    size = node.shape
    least, largest = _cost(node, size)
    while largest > target:
        halves = [
            (*size[:axis], ceil_div(ceil_div(n, chunk), 2) * chunk, *size[axis + 1 :])
            for axis, (n, chunk) in enumerate(zip(size, chunks))
            if n > chunk
        ]
        if not halves:
            break
        # Of equals, the squarest wins: it shares the fewest chunks with its neighbours.
        (work, largest), _, best = min([(_cost(node, half), max(half), half) for half in halves])
        if work > _MOST_REPEATED * least:
            break
        size = best
    return _in_columns(node, size)


def files_read(node: Node, box: Box) -> list[tuple[Streamed, Box]]:
    """Return the boxes of files that a box of a node needs."""
    found = required(node, box).items()
    return [(n.data, b) for n, boxes in found if isinstance(n.data, Streamed) for b in boxes]


def _middle(shape: Shape, size: Shape) -> Box:
    starts = [(ceil_div(n, s) - 1) // 2 * s for n, s in zip(shape, size)]
    return tuple([(lo, min(lo + s, n)) for lo, s, n in zip(starts, size, shape)])


def _cost(node: Node, size: Shape) -> tuple[float, int]:
    """Return the bytes that all regions of that size compute, and the largest array in one."""
    box, work, largest = _middle(node.shape, size), 0, 0
    for part, boxes in required(node, box).items():
        nbytes = sum(map(volume, boxes)) * part.dtype.itemsize
        if part is node or (part.tile_op and not part.tile_op.is_view):
            work += nbytes
            if part is node or (part.tile_op and part.tile_op.is_fusion_root):
                largest = max(largest, nbytes)
    return work * (node.numel / volume(box)), largest


def _in_columns(node: Node, size: Shape) -> list[Box]:
    """Order the regions in columns, so narrow that the cache keeps the chunks between two rows."""
    boxes = chunk_boxes(node.shape, size)
    split = [axis for axis, (s, n) in enumerate(zip(size, node.shape)) if s < n]
    if len(split) < 2:
        return boxes
    axis = split[-1]

    def fits(width: int) -> bool:
        row = _middle(node.shape, (*size[:axis], width, *size[axis + 1 :]))
        return (
            4 * sum([data.cover(box) for data, box in files_read(node, row)]) <= 3 * CACHE.capacity
        )

    if fits(node.shape[axis]) or not fits(width := size[axis]):
        return boxes
    while width < node.shape[axis] and fits(width + size[axis]):
        width += size[axis]
    return sorted(boxes, key=lambda box: box[axis][0] // width)
