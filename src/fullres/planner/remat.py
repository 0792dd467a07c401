"""Decides which nodes of a pipeline outlive it as blocks, and which are computed again."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from ..ir.node import Node
from ..ir.traversal import largest_operand
from ..memory.block_array import BlockArray

# A result so many times its sources, such as an attention matrix, has no kernels to hide behind.
_INFLATED = 8


class Prices(NamedTuple):
    """The seconds that a step gains in length, for one byte or one floating-point operation."""

    read: float  # back from the backing store
    write: float
    pointwise: float  # per byte of a result
    root: float  # per byte of a fusion root's result, beside its arithmetic
    flop: Callable[[torch.dtype], float]
    replays_products: bool  # whether a product that nothing keeps may run again for its reader
    exposed: float = 1  # the share of a transfer's time that `read` and `write` count


class RecomputeCost(NamedTuple):
    """What it takes to get a node again: reading `leaves`, and `work` seconds of kernels."""

    leaves: frozenset[Node]
    work: float
    has_products: bool = False  # whose last bits depend on the algorithm and on the tiles


class RematPlan(NamedTuple):
    kept: set[Node]  # of the pipeline's nodes
    needed: set[Node]  # of the stored nodes that it reads


def decide(
    nodes: Sequence[Node], targets: Collection[Node], prices: Prices, room: int
) -> RematPlan:
    """Decide for `nodes`, inputs before readers. A costly result that fits in `room` is kept."""
    members, kept, needed = set(nodes), set[Node](), set[Node]()
    costs: dict[Node, RecomputeCost] = {}

    def outlives(node: Node) -> bool:
        return bool(node.holders) or any(reader not in members for reader in node.readers)

    def cost_of(node: Node) -> RecomputeCost:
        if node in costs:
            return costs[node]
        counts = node.data is None or isinstance(node.data, BlockArray)
        return RecomputeCost(frozenset([node] if counts else []), 0)

    for node in nodes:
        tile_op = node.tile_op
        assert tile_op is not None
        parts = [cost_of(source) for source in set(node.inputs)]
        leaves = frozenset[Node]().union(*[part.leaves for part in parts])
        per_byte = (
            0 if tile_op.is_view else prices.root if tile_op.is_fusion_root else prices.pointwise
        )
        per_byte *= not tile_op.is_mosaic
        work = sum(p.work for p in parts) + per_byte * node.nbytes
        work += tile_op.flops and tile_op.flops * prices.flop(node.dtype)
        has_products = bool(tile_op.flops) or any(part.has_products for part in parts)
        if not outlives(node):
            expands = tile_op.flops and node.nbytes >= largest_operand(node)
            if not tile_op.is_fusion_root or (expands and prices.replays_products):
                costs[node] = RecomputeCost(leaves, work, has_products)
            continue
        unkept = {leaf for leaf in leaves if leaf.data is None and leaf not in kept}
        # A statistic is a barrier: the next pipeline reads the node, and then two of backward.
        uses = 3 if any(r in members and _summarises(r) for r in node.readers) else 1
        again = uses * (work + prices.read * sum(leaf.nbytes for leaf in leaves))
        again += prices.write * sum(leaf.nbytes for leaf in unkept)
        costly = tile_op.is_fusion_root and (node.nbytes <= room or bool(unkept))
        due = node in targets or (node.is_compared and has_products)
        storing = (prices.write + uses * prices.read) * node.nbytes
        if has_products and node.nbytes > max(room, _INFLATED * sum(n.nbytes for n in leaves)):
            storing /= prices.exposed
        if due or costly or again > storing:
            kept.add(node)
            room -= node.nbytes
        else:
            costs[node] = RecomputeCost(leaves, work, has_products)
            kept |= unkept
            needed |= leaves
    stored = {source for node in nodes for source in node.inputs if source.data is not None}
    # A borrowed tensor costs nothing to read, but may become blocks before the pipeline begins.
    needed.update(node for node in stored if not isinstance(node.data, BlockArray))
    return RematPlan(kept, {node for node in stored if node in needed or outlives(node)})


def _summarises(node: Node) -> bool:
    tile_op = node.tile_op
    return tile_op is not None and bool(tile_op.inner) and not tile_op.flops
