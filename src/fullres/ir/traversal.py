"""Walks over the graph of nodes. None of them recurses, since chains of nodes can be long."""

from collections.abc import Container, Iterable
from operator import attrgetter

from .node import Node


def pending(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return those of `nodes` and their ancestors that have no data yet, inputs first."""
    found: set[Node] = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node.data is None and node not in found and node not in known:
            found.add(node)
            stack += node.inputs
    return sorted(found, key=attrgetter("serial"))


def with_siblings(node: Node) -> list[Node]:
    """Return the node, and the living ones that get their tiles from the same kernel calls."""
    others = [entry() for entry in node.tile_op.siblings] if node.tile_op else []
    return [node, *[other for other in others if other is not None and other is not node]]


def is_wanted(nodes: Iterable[Node]) -> bool:
    """Return whether anything outside the graph can still ask for a node or a descendant."""
    seen, stack = set(), list(nodes)
    while stack:
        node = stack.pop()
        if node.holders:
            return True
        if node not in seen:
            seen.add(node)
            stack += node.readers
    return False


def largest_operand(node: Node) -> int:
    """Return the bytes of the largest array that the node's tile op reads or makes."""
    return max([node.nbytes, *[source.nbytes for source in node.inputs]])
