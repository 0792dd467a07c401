"""Decides when a step on a large file goes by regions, and so stores next to nothing.

The forward pass then stores only the network's result. The backward pass computes the forward pass
again in each region, and adds up the weights' gradients. A norm's statistics end such a stretch.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..ir.node import Node, Streamed
from ..ir.traversal import largest_operand, pending
from .cost_model import CostModel

_HUGE = 2  # times the budget
_PASSES = 4  # An activation is written and read, and so is its gradient.
# A disk's measured rate is that of the system's cache, which a slide's activations outgrow.
_SUSTAINED = 1 / 4


class Checkpoint(NamedTuple):
    """This node is stored, and none of the nodes before it."""

    node: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.node]


class Sums(NamedTuple):
    """These small reductions are added up, and none of the nodes before them is stored."""

    nodes: list[Node]


def by_regions(targets: Collection[Node], costs: CostModel) -> Checkpoint | Sums | None:
    """Return what to compute by regions on the way to the targets, if anything."""
    nodes = pending(targets)
    if not any(isinstance(source.data, Streamed) for node in nodes for source in node.inputs):
        return None
    sums = [node for node in nodes if _is_sum(node, costs)]
    if any(map(_is_product, sums)):
        before = pending([source for node in sums for source in node.inputs])
        after = [node for node in set(nodes) - set(before) if node.nbytes > costs.largest_tile]
        waits = after or not set(before).isdisjoint(sums)
        return Sums(sums) if not waits and _pays(before, costs) else None
    node = _narrowest_cut(nodes, set(targets), set(sums))
    before = pending(node.inputs) if node else []
    if node is None or not set(before).isdisjoint(sums) or not _pays(before, costs):
        return None
    return Checkpoint(node)


def _is_product(node: Node) -> bool:
    return bool(node.tile_op and node.tile_op.flops)


def _is_sum(node: Node, costs: CostModel) -> bool:
    """Return whether a node is small, and known only after a pass over a large one."""
    small = node.nbytes <= costs.largest_tile and 16 * node.nbytes < largest_operand(node)
    return (
        bool(node.tile_op and node.tile_op.inner) and small and largest_operand(node) > costs.tile
    )


def _narrowest_cut(nodes: list[Node], targets: set[Node], sums: set[Node]) -> Node | None:
    """Return the smallest node after the last product through which all products are read.

    It lies before any sum, so that a loss with several terms finds it stored for each.
    """
    costly: set[Node] = set()
    for node in nodes:
        if _is_product(node) or not costly.isdisjoint(node.inputs):
            costly.add(node)
    front, best = targets & costly, None
    for node in reversed(nodes):
        if node in front:
            if node in sums:
                best = None
            elif len(front) == 1 and (best is None or node.nbytes <= best.nbytes):
                best = node
            if _is_product(node):
                break
            front = (front - {node}) | (costly & set(node.inputs))
    return best


def _pays(nodes: list[Node], costs: CostModel) -> bool:
    """Return whether these nodes are too large to keep, and quicker to compute than to spill."""
    roots = [node for node in nodes if node.tile_op and node.tile_op.is_fusion_root]
    nbytes = sum([node.nbytes for node in roots])
    if nbytes <= _HUGE * costs.pool.limit:
        return False
    if not any(map(_is_product, pending([node for node in nodes if node.holders]))):
        return True  # No tensor is left that would have to be computed again.
    prices, backend = costs.prices(), costs.backend
    again = sum([n.tile_op.flops * prices.flop(n.dtype) for n in roots if n.tile_op])
    if backend.backing_store is not backend.disk and 2 * nbytes <= backend.backing_store.capacity:
        per_byte = prices.write
    elif 2 * nbytes > backend.disk.capacity:
        return True
    else:
        per_byte = 1 / (_SUSTAINED * backend.disk.bytes_per_second)
    return again + prices.root * nbytes < _PASSES * per_byte * nbytes
