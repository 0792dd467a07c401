"""Runs the regions of a large file one after another: for a writer, a checkpoint or some sums."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor

from ..ir.box import (
    Box,
    Grid,
    Shape,
    ceil_div,
    channels_last,
    chunk_boxes,
    extent,
    relative,
    volume,
    whole,
)
from ..ir.node import Node, Streamed, TileOp
from ..memory.block_array import BlockArray
from ..ops.primitives.region import region
from ..planner.checkpoints import Checkpoint, Sums
from ..planner.cost_model import CostModel
from ..planner.regions import Goal, files_read, in_columns, region_size

T = TypeVar("T")
Progress = Callable[[int, int], None]


class Regions:
    """`compute` gives nodes their data by ordinary pipelines, and tells of its progress."""

    def __init__(
        self,
        costs: CostModel,
        compute: Callable[[Collection[Node], Progress], None],
        progress: Progress,
    ) -> None:
        self.costs, self.pool, self._compute, self._progress = costs, costs.pool, compute, progress

    def stream(self, node: Node, chunks: Shape) -> Iterator[tuple[Box, Tensor]]:
        """Yield every box of the size `chunks`, with a copy of its values on the host."""
        goal = Goal.of_node(node)
        size = region_size(goal, chunks, self.costs)
        for box, parts in self._each(goal, size, chunk_boxes(node.shape, size)):
            for inside in chunk_boxes(extent(box), chunks):
                values = self._read(parts[node], inside, lambda tile: tile.to("cpu", copy=True))
                yield tuple([(at + lo, at + hi) for (at, _), (lo, hi) in zip(box, inside)]), values

    def run(self, work: Checkpoint | Sums) -> None:
        """Give the nodes their data, unless they cannot be cut into regions."""
        goal = Goal.of_sums(work.nodes) if isinstance(work, Sums) else Goal.of_node(work.node)
        size = region_size(goal, (1,) * len(goal.shape), self.costs)
        grid = Grid(goal.shape, tuple(map(ceil_div, goal.shape, size)))
        if len(grid) == 1:
            return
        regions = self._each(goal, size, list(map(grid.box, grid.indices())))
        if isinstance(work, Sums):
            self._add_up(regions)
        else:
            self._store(work.node, grid, regions)

    def _store(
        self, node: Node, coarse: Grid, regions: Iterator[tuple[Box, dict[Node, Node]]]
    ) -> None:
        elements = max(1, self.costs.tile // node.dtype.itemsize)
        grid = Grid.of_size(node.shape, elements, channels_last(node.rank), coarse.parts)
        stored = BlockArray(self.pool, grid)
        for box, parts in regions:
            for index in grid.touching(box):
                stored.blocks[index].origin = node.origin
                put = partial(self.pool.put, stored.blocks[index])
                self._read(parts[node], relative(grid.box(index), box), put)
        node.store(stored)

    def _add_up(self, regions: Iterator[tuple[Box, dict[Node, Node]]]) -> None:
        totals: dict[Node, BlockArray] = {}
        for _, parts in regions:
            for node, part in parts.items():
                assert node.tile_op is not None
                tile = self._read(part, whole(node.shape), lambda tile: tile)
                if node in totals:
                    block = totals[node].blocks[(0,) * node.rank]
                    self.pool.update(block, partial(_merge, node.tile_op, tile))
                else:
                    totals[node] = BlockArray(self.pool, Grid(node.shape, (1,) * node.rank))
                    block = totals[node].blocks[(0,) * node.rank]
                    self.pool.retrying(partial(self.pool.put, block, tile))
        for node, total in totals.items():
            node.store(total)

    def _each(
        self, goal: Goal, size: Shape, boxes: list[Box]
    ) -> Iterator[tuple[Box, dict[Node, Node]]]:
        """Yield each region, and for each node one that holds its part."""
        boxes, done, expected = in_columns(goal, size, boxes), 0, 0

        def count(_: int, tasks: int) -> None:
            nonlocal done
            self._progress(done, max(done + 1, expected or tasks * len(boxes)))
            done += 1

        def reads(place: int) -> list[tuple[Streamed, Box]]:
            return files_read(goal.boxes(boxes[place])) if place < len(boxes) else []

        following = reads(0)
        for place, box in enumerate(boxes, 1):
            current, following = following, reads(place)
            all(data.prefetch(needed) for data, needed in current + following)
            parts = region(goal.boxes(box))
            self._compute(parts.values(), count)
            expected = done * len(boxes) // place
            yield box, parts
            parts.clear()

    def _read(self, node: Node, box: Box, use: Callable[[Tensor], T]) -> T:
        data = node.data
        assert data is not None
        self.pool.make_room(2 * volume(box) * node.dtype.itemsize)
        return self.pool.retrying(lambda: use(data.read(box)))


def _merge(tile_op: TileOp, part: Tensor, total: Tensor) -> None:
    tile_op.merge(total, part)
