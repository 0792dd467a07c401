"""A fusion group computes one node tile by tile, with the cheap nodes before it fused in."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..ir.box import Box, Grid, volume
from ..ir.node import Data, Node
from ..memory.block_array import BlockArray


class Step(NamedTuple):
    """One box of one node, which a tile reads or computes."""

    node: Node
    box: Box
    arguments: list[int | None] | None  # earlier steps, or None if this one reads data

    @property
    def nbytes(self) -> int:
        return volume(self.box[: len(self.node.shape)]) * self.node.dtype.itemsize


class Program(NamedTuple):
    """What all tiles of one class have in common. Only their steps' offsets differ."""

    dying: list[list[int]]  # per step, the earlier steps that no later one reads
    spare: frozenset[int]  # the steps whose only reader may write its result over them
    peak: int  # the bytes that a tile allocates, at most, at one time
    traffic: int  # the bytes that its kernels read and write


class FusionGroup:
    def __init__(self, node: Node, earlier: Mapping[Node, BlockArray]) -> None:
        assert node.tile_op is not None
        self.node, self.tile_op = node, node.tile_op
        self.earlier = earlier  # the results of the groups that run beside this one
        self.domain = node.shape + self.tile_op.inner
        self.grid = Grid(self.domain, (1,) * len(self.domain))
        self.leader: FusionGroup | None = None  # the sibling whose tiles it has taken
        self._programs: dict[tuple[object, ...], Program] = {}

    def is_sibling_of(self, other: "FusionGroup") -> bool:
        return bool(self.tile_op.siblings) and self.tile_op.siblings is other.tile_op.siblings

    def follow(self, sibling: "FusionGroup") -> None:
        """Take a sibling's tiles, so that one kernel call serves both."""
        axes = dict(zip(self.tile_op.order or (), sibling.tile_op.order or ()))
        parts = [sibling.grid.parts[axes[a]] if a in axes else 1 for a in range(len(self.domain))]
        self.grid, self.leader = Grid(self.domain, tuple(parts)), sibling

    def source(self, node: Node) -> Data | None:
        """Return where a node is read from, or None if it is fused into this group."""
        return node.data or self.earlier.get(node)

    def steps(self, box: Box) -> list[Step]:
        """Return what to read and compute for one box. The group's own node comes last."""
        steps: list[Step] = []
        self._expand(self.node, box, steps, {})
        return steps

    def program(self, steps: list[Step]) -> Program:
        """Return the program of these steps, which is prepared once for all that look alike."""
        key = tuple(
            [
                (node.serial, *(arguments or ()), *[hi - lo if lo else -hi for lo, hi in box])
                for node, box, arguments in steps
            ]
        )
        if (program := self._programs.get(key)) is None:
            sizes, dying = held_sizes(steps), list[list[int]]([] for _ in steps)
            for argument, reader in _last_readers(steps).items():
                dying[reader].append(argument)
            program = self._programs[key] = Program(
                dying, _spare(steps), peak_memory(steps, sizes), _traffic(steps, sizes)
            )
        return program

    def _expand(
        self, node: Node, box: Box, steps: list[Step], seen: dict[tuple[Node, Box], int]
    ) -> None:
        assert node.tile_op is not None
        arguments: list[int | None] = []
        for source, needed in zip(node.inputs, node.tile_op.needs(box)):
            if needed is None:
                arguments.append(None)
                continue
            place = seen.get((source, needed))
            if place is None:
                if source.data is not None or source in self.earlier:
                    steps.append(Step(source, needed, None))
                else:
                    self._expand(source, needed, steps, seen)
                place = seen[source, needed] = len(steps) - 1
            arguments.append(place)
        steps.append(Step(node, box, arguments))


def held_sizes(steps: list[Step]) -> list[int]:
    """Return the memory of each step's tile. A broadcast takes no more than what it repeats."""
    sizes: list[int] = []
    for step in steps:
        nbytes, tile_op = step.nbytes, step.node.tile_op
        if step.arguments is not None and tile_op and tile_op.is_view and step is not steps[-1]:
            nbytes = sum(sizes[a] for a in step.arguments if a is not None)
        sizes.append(nbytes)
    for place in steps[-1].arguments or ():  # a root's kernel may make its inputs contiguous
        if place is not None and steps[-1].node.tile_op and steps[-1].node.tile_op.is_fusion_root:
            sizes[place] = max(sizes[place], steps[place].nbytes)
    return sizes


def peak_memory(steps: list[Step], sizes: list[int]) -> int:
    """Return the most that one tile holds at a time, with its kernels' workspaces."""
    last, alive, peak = _last_readers(steps), 0, 0
    for place, (node, box, arguments) in enumerate(steps):
        alive += sizes[place]
        if arguments is not None and node.tile_op:
            read = {a for a in arguments if a is not None}
            touched = sizes[place] + sum([sizes[a] for a in read])
            peak = max(peak, alive + node.tile_op.scratch(box, touched))
            alive -= sum([sizes[a] for a in read if last[a] == place])
    return max(peak, 2 * sizes[-1])


def _traffic(steps: list[Step], sizes: list[int]) -> int:
    return sum(
        size + sum([sizes[a] for a in arguments if a is not None])
        for (node, _, arguments), size in zip(steps, sizes)
        if arguments is not None and node.tile_op and not node.tile_op.is_view
    )


def _spare(steps: list[Step]) -> frozenset[int]:
    readings = Counter(a for step in steps for a in step.arguments or ())
    found = set()
    for node, box, arguments in steps:
        if arguments is not None and node.tile_op and node.tile_op.overwrites:
            for a in arguments:
                if a is not None and readings[a] == 1:
                    source, held, parts = steps[a]
                    is_view = parts is not None and source.tile_op and source.tile_op.is_view
                    if (source.dtype, held[: source.rank]) == (node.dtype, box) and not is_view:
                        found.add(a)
    return frozenset(found)


def _last_readers(steps: list[Step]) -> dict[int, int]:
    return {a: i for i, step in enumerate(steps) for a in step.arguments or () if a is not None}
