"""Nodes and their tile ops: the graph that rules build and the runtime evaluates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Protocol
from weakref import WeakSet, ref

import torch
from torch import Tensor

from .box import Box, Shape, channels_last

next_serial = count().__next__


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """An op and the line of the user's code that called it. The line is 0 if there is none."""

    op: str
    file: str
    line: int
    called_from: str = field(default="", compare=False)  # the user's line, behind a library's

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else "a line of the backward pass"


class Data(Protocol):
    """The values of a node that has been computed, wherever they are kept."""

    def read(self, box: Box) -> Tensor:
        """Return the values in `box`. The caller must not write to them, unless `copies`."""

    def copies(self, box: Box) -> bool:
        """Return whether `read` puts that box together in a new tensor."""

    def parts(self, box: Box) -> list[Box]:
        """Return `box`, cut into boxes that `read` gives without a copy."""

    def boxes(self) -> list[Box]:
        """Return boxes that cover all values and need no copy, the resident ones first."""


class Streamed(ABC):
    """The `Data` of a node that is kept in no memory: each box is read from a file anew."""

    @abstractmethod
    def read(self, box: Box) -> Tensor: ...

    @abstractmethod
    def boxes(self) -> list[Box]: ...

    @abstractmethod
    def prefetch(self, box: Box) -> bool:
        """Start to decode what a box needs, and return whether there was room for all of it."""

    @abstractmethod
    def cover(self, box: Box) -> int:
        """Return the decoded bytes of the chunks that a box needs."""

    @abstractmethod
    def waste(self, box: Box) -> int:
        """Return the bytes that a tile decodes for others which then have to decode them again."""

    def workspace(self, box: Box) -> int:
        """Return the device's memory that reading a box takes, beside the result."""
        return 0

    def copies(self, box: Box) -> bool:
        return True

    def parts(self, box: Box) -> list[Box]:
        return [box]


class TileOp:
    """Says how to compute any box of a node from boxes of its inputs.

    The boxes span the node's axes, followed by the reduction axes in `inner`. When one of those is
    split, each tile gives a partial result, and `merge` combines them.
    """

    inner: Shape = ()
    order: Sequence[int] | None = None  # the axes that may be split, the best first
    is_fusion_root = False  # too costly to compute once per reader
    is_view = False  # only picks or renames elements
    is_mosaic = False  # joins parts that are stored apart, as a level of a tree
    is_pairwise = False  # reads each input again for each part of another, so wants large tiles
    constant = False  # read whole by every tile of its reader, so worth preparing once
    overwrites = False  # has `compute_into`
    flops = 0.0
    setup = 0  # bytes that a tile costs whatever its size, such as weights to rearrange
    # The nodes that share one kernel call per tile, its own included. Their `order`s correspond.
    siblings: "Sequence[ref[Node]]" = ()

    def needs(self, box: Box) -> Sequence[Box | None]:
        """Return, for each input, the box to read, or None if this box does not depend on it."""
        raise NotImplementedError

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        """Return the box's values, and write to no tile. A fusion root must not return a view.

        An input that `needs` left out has None for its tile.
        """
        raise NotImplementedError

    def compute_into(self, spare: Tensor, *tiles: Tensor) -> Tensor:
        """Do what `compute` does, but put the result into `spare`.

        That has the result's shape and type. It is one of `tiles`, whose memory is still in the
        cache, or it is new. It shares no memory with any other tile.
        """
        raise NotImplementedError

    def sliced(self, node: "Node", box: Box) -> "Node | None":
        """Return that box as a node of its own, if it is cheaper alone than cut from the whole."""
        return None

    def merge(self, total: Tensor, part: Tensor) -> None:
        """Add a partial result to `total`, in place. The parts may come in any order."""
        total.add_(part)

    def scratch(self, box: Box, nbytes: int) -> int:
        """Return the workspace of `compute`, whose tiles and result hold `nbytes` together."""
        return 0 if self.is_view else nbytes


class Node:
    """An array that never changes. It has `data`, or a tile op and the inputs to apply it to."""

    __slots__ = (
        "__weakref__",
        "data",
        "dtype",
        "flags",
        "holders",
        "inputs",
        "is_compared",
        "is_row_major",
        "nbytes",
        "origin",
        "readers",
        "serial",
        "shape",
        "tile_op",
    )  # fmt: skip

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        tile_op: TileOp | None = None,
        inputs: Sequence["Node"] = (),
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes = prod(shape) * dtype.itemsize
        self.tile_op, self.inputs = tile_op, tuple(inputs)
        self.data: Data | None = None
        self.serial = next_serial()  # larger than those of its inputs
        self.readers: WeakSet[Node] = WeakSet()
        self.holders = 0  # storages, and callers, that may still ask for it
        self.is_compared = False  # whether every reader must see the very same bits
        self.origin: object = None  # for messages: the call that made it
        # Puts PyTorch's settings, such as TF32, back to what they were at that call.
        self.flags: Callable[[], AbstractContextManager[None]] | None = None
        # Whether it is a stack of large matrices, such as attention's, and no image with channels.
        self.is_row_major = False
        for node in self.inputs:
            node.readers.add(self)
            if node.is_row_major and node.numel == self.numel:
                self.is_row_major = True

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_stored(self) -> bool:
        """Whether it has data that take memory, or room in the backing store."""
        return self.data is not None and not isinstance(self.data, Streamed)

    def store(self, data: Data) -> None:
        """Replace the tile op by its result, and let go of the inputs."""
        self.data = data
        inputs, self.tile_op, self.inputs = self.inputs, None, ()
        for node in inputs:
            node.readers.discard(self)


def natural_order(rank: int, nodes: Sequence[Node]) -> tuple[int, ...]:
    """Return the order in which to split an op's axes, so that it follows these operands' tiles."""
    return tuple(range(rank)) if any(node.is_row_major for node in nodes) else channels_last(rank)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which to add up tiles."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
