"""Reads the data that some rules need before they can finish, such as the count of a mask."""

from typing import Any

import torch

from ...ir.box import Grid, volume, whole
from ...ir.node import Node
from ...ops.aten.masked import Counting, MaskCounts
from ...ops.registry import AfterReading
from ...runtime.executor import holding
from ..storage.materialize import Materializer


def count_and_finish(materializer: Materializer, counting: Counting) -> Node:
    """Compute the mask, count its true elements, and let the rule build its result."""
    mask, costs = counting.mask, materializer.executor.costs
    # Each box becomes a node of its own, so there should be few.
    nbytes = max(costs.tile, min(mask.numel * counting.row_bytes // 16, costs.largest_tile))
    grid = Grid.of_size(mask.shape, max(1, nbytes // counting.row_bytes), range(mask.rank))
    materializer.compute([mask])
    assert mask.data is not None
    counts = []
    for box in map(grid.box, grid.indices()):
        materializer.pool.make_room(10 * volume(box))  # a GPU counts in int64
        counts.append(mask.data.read(box).count_nonzero())
    return counting.finish(MaskCounts(grid, torch.stack(counts).tolist()))


def read_and_finish(materializer: Materializer, reading: AfterReading) -> Any:
    """Compute the numbers that a rule asked for, and let the rule build its results."""
    numbers = reading.numbers
    with holding([numbers, *reading.read_again]):
        materializer.compute([numbers])
        assert numbers.data is not None
        outcome = reading.finish(numbers.data.read(whole(numbers.shape)).flatten().tolist())
        is_done = not isinstance(outcome, AfterReading)
        return outcome if is_done else read_and_finish(materializer, outcome)
