"""Writes to part of a node, at a cost that follows the patch and not the whole.

A chain of writes makes each read depend on every earlier write. So a node that is written again
and again becomes a tree of parts. A write replaces only the parts that it touches, and a read
depends only on those:

    [a b c d]  --write into c-->  [a b [c0 c1' c2 c3] d]

The small parts that a write makes are computed at once, so the graph does not grow with the loop.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ...ir.box import Box, Grid, volume, whole
from ...ir.node import Node
from .movement import Concat, SliceScatter, cut, join, overlay

Split = Callable[[Node], Node]
_LONGEST_CHAIN = 3
_PARTS = 4  # per level of the tree
_LEAF_BYTES = 1 << 19  # copying so many takes far less time than planning a part
# A write rewrites each leaf that it touches, so a large patch spans several along each axis.
_FINER, _LEAVES_IF_FINER = 2, 4
_FEWEST_LEAVES, _MOST_LEAVES = 64, 4096  # for patches that are small enough


class Partition(Concat):
    """Joins the parts of a node that gets many small writes."""

    is_mosaic = True

    def sliced(self, node: Node, box: Box) -> Node | None:
        if 2 * volume(box) > node.numel and all(self.needs(box)):
            return None
        parts = zip(node.inputs, self.needs(box))
        return join([cut(part, inside) for part, inside in parts if inside], self.axis)


class _Write(SliceScatter):
    """One of the first few writes to a node, which is not split yet."""

    def sliced(self, node: Node, box: Box) -> Node | None:
        if 2 * volume(box) > node.numel:
            return None
        (base, patch), (below, piece) = node.inputs, self.needs(box)
        if piece is None or below is None:
            return cut(base, box) if piece is None else cut(patch, piece)
        places = zip(box, piece, self.placement)
        starts = [start + first * step - lo for (lo, _), (first, _), (_, start, step) in places]
        return overlay(cut(base, box), cut(patch, piece), starts, [p[2] for p in self.placement])


def written(base: Node, patch: Node, starts: Sequence[int], steps: Sequence[int]) -> Node:
    """Return `base` with `patch[i]` in place of `base[start + i * step]`."""
    if patch.shape == base.shape:
        return patch
    if isinstance(base.tile_op, Partition) or _ends_a_chain(base):
        spans = [(n - 1) * step + 1 for n, step in zip(patch.shape, steps)]
        spans = [span if span < n else _FINER * n for span, n in zip(spans, base.shape)]
        leaf = max(min(_LEAF_BYTES, base.nbytes // _FEWEST_LEAVES), base.nbytes // _MOST_LEAVES, 1)
        return _into_parts(base, patch, starts, steps, partial(_split, spans, leaf))
    return Node(base.shape, base.dtype, _Write(patch.shape, starts, steps), [base, patch])


def small_new_parts(root: Node, since: int) -> list[Node]:
    """Return the leaves to compute after a write, among the nodes with a serial above `since`."""
    found, stack = [], [root] if isinstance(root.tile_op, Partition) else []
    while stack:
        for part in stack.pop().inputs:
            if part.serial <= since or not part.inputs:
                continue
            if isinstance(part.tile_op, Partition):
                stack.append(part)
            elif part.nbytes * _FEWEST_LEAVES <= 2 * root.nbytes:
                found.append(part)
    return found


def _ends_a_chain(node: Node) -> bool:
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(node.tile_op, SliceScatter):
            return False
        node = node.inputs[0]
    return True


def _into_parts(
    base: Node, patch: Node, starts: Sequence[int], steps: Sequence[int], split: Split
) -> Node:
    """Write a piece of a patch into the parts that it touches, which are split where that pays."""
    if patch.shape == base.shape:
        return patch
    node = base if isinstance(base.tile_op, Partition) else split(base)
    if not isinstance(partition := node.tile_op, Partition):
        return overlay(base, patch, starts, steps)
    axis, box, parts = partition.axis, whole(base.shape), list(node.inputs)
    placed = SliceScatter(patch.shape, starts, steps)
    for i, (lo, hi) in enumerate(partition.spans):
        if piece := placed.patch_in((*box[:axis], (lo, hi), *box[axis + 1 :])):
            inside = list(starts)
            inside[axis] += piece[axis][0] * steps[axis] - lo
            parts[i] = _into_parts(parts[i], cut(patch, piece), inside, steps, split)
    return join(parts, axis, Partition)


def _split(spans: Sequence[int], leaf: int, node: Node) -> Node:
    """Split the axis that most exceeds the patch's span, into parts of `leaf` bytes at least."""
    axis = max(range(node.rank), key=lambda axis: node.shape[axis] / spans[axis])
    parts = [1] * node.rank
    length, span, most = node.shape[axis], spans[axis], node.nbytes // leaf
    finer = min(length, _FINER * length // span, most // _LEAVES_IF_FINER)
    parts[axis] = max(1, min(_PARTS, max(length // span, finer), most))
    grid = Grid(node.shape, tuple(parts))
    return join([cut(node, grid.box(index)) for index in grid.indices()], axis, Partition)
