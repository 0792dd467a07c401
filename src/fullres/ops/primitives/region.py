"""Builds the part of a graph that one box of its result needs, as a graph of its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor

from ...ir.box import Box, extent, overlap, relative, volume, whole
from ...ir.node import Node, TileOp
from ...ir.traversal import pending
from .movement import cut


class Shifted(TileOp):
    """Computes one box of a node, from nodes that each hold one box of its inputs.

    A box that goes on into the reduction axes gives a partial result.
    An input that the box does not need has None in `held`, and is left out.
    """

    def __init__(self, node: Node, box: Box, held: Sequence[Box | None]) -> None:
        assert node.tile_op is not None
        self.tile_op = tile_op = node.tile_op
        box = in_domain(node, box)
        self.starts, self.held = [lo for lo, _ in box], held
        self.inner, self.order, self.setup = extent(box[node.rank :]), tile_op.order, tile_op.setup
        self.is_fusion_root, self.is_view = tile_op.is_fusion_root, tile_op.is_view
        self.constant, self.overwrites = tile_op.constant, tile_op.overwrites
        self.flops = tile_op.flops * volume(box) / (node.numel * prod(tile_op.inner))

    def needs(self, box: Box) -> list[Box | None]:
        pairs = zip(self.tile_op.needs(self._original(box)), self.held)
        return [needed and relative(needed, held) for needed, held in pairs if held is not None]

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        return self.tile_op.compute(self._original(box), *self._all(tiles))

    def compute_into(self, spare: Tensor, *tiles: Tensor) -> Tensor:
        return self.tile_op.compute_into(spare, *self._all(tiles))

    def merge(self, total: Tensor, part: Tensor) -> None:
        self.tile_op.merge(total, part)

    def scratch(self, box: Box, nbytes: int) -> int:
        return self.tile_op.scratch(self._original(box), nbytes)

    def _original(self, box: Box) -> Box:
        return tuple([(lo + start, hi + start) for (lo, hi), start in zip(box, self.starts)])

    def _all(self, tiles: Sequence[Tensor]) -> list[Any]:
        given = iter(tiles)
        return [None if held is None else next(given) for held in self.held]


def required(ends: Mapping[Node, Box]) -> dict[Node, list[Box]]:
    """Return the boxes that these boxes need of their pending ancestors, and of their inputs.

    A node has several if its readers need distant parts, as an image and its mirror image do.
    """
    boxes = defaultdict(list, {node: [box] for node, box in ends.items()})
    for reader in reversed(pending(ends)):
        for own in boxes.get(reader, ()):
            for source, needed in zip(reader.inputs, _needs(reader, own)):
                if needed is not None:
                    _add(boxes[source], needed)
    return dict(boxes)


def region(ends: Mapping[Node, Box]) -> dict[Node, Node]:
    """Return a node for each box, whose ancestors are no larger than the boxes need.

    None of the nodes may be an ancestor of another.
    """
    parts: dict[Node, list[tuple[Box, Node]]] = {}
    for old, boxes in sorted(required(ends).items(), key=lambda item: item[0].serial):
        if old.data is not None:
            parts[old] = [(whole(old.shape), old)]
            continue
        parts[old] = []
        for own in boxes:
            chosen = [
                None if needed is None else next(p for p in parts[source] if holds(p[0], needed))
                for source, needed in zip(old.inputs, _needs(old, own))
            ]
            held = [part[0] if part else None for part in chosen]
            inputs = [part[1] for part in chosen if part]
            new = Node(extent(own[: old.rank]), old.dtype, Shifted(old, own, held), inputs)
            new.origin, new.flags = old.origin, old.flags
            parts[old].append((own, new))
    return {n: parts[n][0][1] if n.data is None else cut(n, box) for n, box in ends.items()}


def _needs(node: Node, box: Box) -> Sequence[Box | None]:
    assert node.tile_op is not None
    return node.tile_op.needs(in_domain(node, box))


def in_domain(node: Node, box: Box) -> Box:
    assert node.tile_op is not None
    return box + whole(node.tile_op.inner) if len(box) == node.rank else box


def holds(outer: Box, box: Box) -> bool:
    return overlap(outer, box) == box


def _add(boxes: list[Box], new: Box) -> None:
    for place, old in enumerate(boxes):
        hull = tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(old, new)])
        if volume(hull) <= volume(old) + volume(new):
            boxes[place] = hull
            return
    boxes.append(new)
