"""Copies the graph of a lazy storage, so that another engine or process can compute it."""

from ...ir.box import whole
from ...ir.node import Node, Streamed
from ...ir.tiles import copy_of
from ...ir.traversal import pending
from ...memory.block_array import BlockArray, Borrowed


def stored_inputs(*nodes: Node) -> set[Node]:
    """Return the nodes with data from which these are computed, and those that have it."""
    inputs = {source for reader in pending(nodes) for source in reader.inputs}
    return {source for source in (*nodes, *inputs) if source.data is not None}


def reads_a_file(node: Node) -> bool:
    return any(isinstance(source.data, Streamed) for source in stored_inputs(node))


def is_intact(node: Node) -> bool:
    """Return whether its inputs have all their blocks, which a failed pass may have used up."""
    arrays = [n.data for n in stored_inputs(node) if isinstance(n.data, BlockArray)]
    blocks = [array.blocks[index] for array in arrays for index in array.grid.indices()]
    return all(block.tensor is not None or block.handle is not None for block in blocks)


def portable(node: Node, copies: dict[Node, Node]) -> Node:
    """Return a node with the same values, which shares only its files and tile ops with this.

    `copies` has the nodes that were copied before, and gets the others.
    """
    for old in stored_inputs(node) - copies.keys():
        assert old.data is not None
        new = copies[old] = Node(old.shape, old.dtype)
        new.data = Borrowed(copy_of(old.data.read(whole(old.shape)))) if old.is_stored else old.data
    for old in pending([node], copies):
        new = copies[old] = Node(old.shape, old.dtype, old.tile_op, [copies[n] for n in old.inputs])
        new.origin, new.flags = old.origin, old.flags
    return copies[node]
