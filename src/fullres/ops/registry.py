"""The table of tiling rules, and what a rule is told about the call it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ..ir.box import Shape
from ..ir.node import Node

aten: Any = torch.ops.aten
Op = Callable[..., Any]
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
# Tiling these saves memory but no time, so they run untiled when there is room.
LAST_RESORT: set[str] = set()
SIZED_BY_DATA: set[Rule] = set()  # Only the nodes of these rules tell their results' shapes.
# What a rule gets for a tensor without elements. Such a node has a shape and is never read.
Empty = Literal["refused", "as None", "as a node"]
_EMPTY: dict[Rule, Empty] = {}


class Unsupported(Exception):
    """The rule does not cover these arguments. The op runs untiled."""


@dataclass(frozen=True)
class Layout:
    """The geometry and type of one result of an op."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype


@dataclass
class RuleContext:
    """What a rule knows about the call, and where it notes effects beside its results."""

    op: Op
    name: str  # without namespace or overload
    device: torch.device
    results: tuple[Any, ...]  # what plain PyTorch would return, with a `Layout` for each tensor
    argument_names: list[str]
    writes: list[tuple[Node, Node]] = field(default_factory=list)  # (old node, new node)
    eager: list[Node] = field(default_factory=list)  # computed before the call returns
    # Arguments in which the program or the backward pass may look for the result, bit for bit. They
    # are stored, since a kernel that runs again need not repeat its bits.
    compared: list[Node] = field(default_factory=list)

    @property
    def result(self) -> Layout:
        return self.results[0]


class AfterReading(NamedTuple):
    """What a rule returns if its geometry depends on a few numbers in the data."""

    numbers: Node
    finish: Callable[[list[Any]], Any]  # takes them as a flat list, and returns as a rule does
    read_again: Sequence[Node] = ()  # inputs of the numbers to which `finish` adds readers


def rule(
    *names: str, last_resort: bool = False, empty: Empty = "refused", sized_by_data: bool = False
) -> Callable[[R], R]:
    """Register `function(call, *arguments)` for ops, named as "sum" or as "max.dim".

    It gets every argument of the schema, with nodes in place of tensors, and returns a node for
    each tensor that the op returns. It serves the op's in-place variant too.
    """

    def register(function: R) -> R:
        _EMPTY[function] = empty
        if sized_by_data:
            SIZED_BY_DATA.add(function)
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            RULES[qualified] = function
            if last_resort:
                LAST_RESORT.add(qualified)
        return function

    return register


def empty_argument(function: Rule, tensor: torch.Tensor) -> Node | None:
    """Return what the rule `function` takes in place of a tensor without elements."""
    empty = _EMPTY.get(function, "refused")
    require(empty != "refused")
    return Node(tensor.shape, tensor.dtype) if empty == "as a node" else None


def require(condition: object) -> None:
    """Send the call to PyTorch's own kernel, on untiled tensors, unless `condition` holds."""
    if not condition:
        raise Unsupported
