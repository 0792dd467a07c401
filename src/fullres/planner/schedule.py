"""Orders the tiles of several fusion groups depth-first, so that most blocks die young."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.box import Box, Index, relative
from ..ir.node import Node, Streamed
from ..memory.block_array import BlockArray
from ..memory.blocks import Block
from .cost_model import CostModel
from .fusion import FusionGroup, Step
from .remat import RematPlan
from .tiling import split_order

_MOST_PREPARED = 1024  # tiles, beyond which the steps of all would take too much memory


class Task(NamedTuple):
    """One tile of one group."""

    group: FusionGroup
    tile: Index
    steps: list[Step] | None  # None if they must be worked out again
    results: list[tuple[Block, Box]]  # several if the tile is cut up, each with its box in the tile
    reads: list[Block]  # includes the result if earlier tiles have begun to add up in it
    decodes: list[tuple[Streamed, Box]]  # what it reads from files


class Plan(NamedTuple):
    """All that the runtime needs to run one pipeline."""

    nodes: list[Node]
    groups: Sequence[FusionGroup]
    results: dict[Node, BlockArray]
    kept: set[Node]  # the nodes whose results outlive the pipeline
    tasks: list[Task]
    lasting: set[Block]  # the blocks that stay after their last reader
    ahead: int  # the bytes by which transfers should run ahead, if that is more than usual


def schedule(
    nodes: list[Node], groups: Sequence[FusionGroup], results: dict[Node, BlockArray],
    remat: RematPlan, costs: CostModel, ahead: int = 0,
) -> Plan:  # fmt: skip
    """Return the plan in which kept groups and sums advance as early as their inputs allow.

    The other groups advance only when they are read. A group that reads only stored nodes advances
    evenly, from time 0 to time 1.
    """
    makers: dict[Block, Task] = {}
    earlier: dict[int, list[Task]] = {}  # by a task's id: the tasks that it waits for
    ready: dict[Block, float] = {}
    goals: list[tuple[float, int, int, int, Task]] = []
    lasting: set[Block] = set()
    prepared = sum([len(group.grid) for group in groups]) <= _MOST_PREPARED
    backwards = costs.backend.is_asynchronous and _is_warmer_at_the_end(nodes)
    for group in groups:
        node, time, tiles = group.node, 0.0, len(group.grid)
        is_kept = node in remat.kept
        shrinks = len(results[node].grid) < tiles and node.nbytes <= costs.tile
        turn = groups.index(group.leader or group)  # Siblings take turns, tile by tile.
        indices = group.grid.indices(_traversal(group, costs.tile))
        for done, index in enumerate(reversed([*indices]) if backwards else indices):
            steps = group.steps(box := group.grid.box(index))
            made = _blocks_in(results[node], box[: node.rank])
            reads = [b for b, _ in made if b in makers] + _reads(group, steps, remat, lasting)
            decodes = [(s.node.data, s.box) for s in steps if isinstance(s.node.data, Streamed)]
            task = Task(group, index, steps if prepared else None, made, reads, decodes)
            earlier[id(task)] = [makers[block] for block in reads if block in makers]
            time = max(time, done / tiles, *[ready.get(block, 0) for block in reads])
            for block, _ in made:
                makers[block], ready[block] = task, time
            if is_kept or shrinks or group.tile_op.siblings:
                goals.append((time, turn, done, len(goals), task))
            if is_kept:
                lasting.update(block for block, _ in made)
    ordered = [goal[-1] for goal in sorted(goals)]
    useful = _depth_first([task for task in ordered if task.group.node in remat.kept], earlier)
    wanted = set(map(id, useful))
    tasks = _depth_first([task for task in ordered if id(task) in wanted], earlier)
    return Plan(nodes, groups, results, remat.kept, tasks, lasting, ahead)


def _blocks_in(array: BlockArray, box: Box) -> list[tuple[Block, Box]]:
    grid = array.grid
    return [(array.blocks[i], relative(grid.box(i), box)) for i in grid.touching(box)]


def _is_warmer_at_the_end(nodes: list[Node]) -> bool:
    """Return whether more of the stored inputs is resident in their second halves.

    The pipeline before left its last blocks on the device. Starting with those spares their H2D
    copy, and hides that of the next ones behind their kernels.
    """
    balance = 0
    for data in {source.data for node in nodes for source in node.inputs}:
        if isinstance(data, BlockArray) and len(data.grid) > 1:
            axis, parts = max(enumerate(data.grid.parts), key=lambda pair: pair[1])
            for index, block in data.blocks.items():
                if block.tensor is not None:
                    balance += block.nbytes * (2 * index[axis] + 1 - parts) // parts
    return balance > 0


def _reads(
    group: FusionGroup, steps: list[Step], remat: RematPlan, lasting: set[Block]
) -> list[Block]:
    """Return the blocks that the steps read, and add those that must stay to `lasting`."""
    reads: dict[Block, None] = {}
    for node, box, arguments in steps:
        source = group.source(node) if arguments is None else None
        if isinstance(source, BlockArray):
            blocks = [source.blocks[i] for i in source.grid.touching(box)]
            reads.update(dict.fromkeys(blocks))
            if node in remat.needed:
                lasting.update(blocks)
    return list(reads)


def _depth_first(goals: list[Task], earlier: dict[int, list[Task]]) -> list[Task]:
    """Return the goals in turn, each after the tasks that it waits for."""
    ordered: list[Task] = []
    seen: set[int] = set()
    stack = [(goal, False) for goal in reversed(goals)]
    while stack:
        task, is_ready = stack.pop()
        if is_ready:
            ordered.append(task)
        elif id(task) not in seen:
            seen.add(id(task))
            stack += [(task, True), *[(other, False) for other in reversed(earlier[id(task)])]]
    return ordered


def _traversal(group: FusionGroup, tile: int) -> list[int]:
    """Follow the inputs if all partial sums can stay at hand, else finish one block at a time."""
    order = list(split_order(group))
    order += [axis for axis in range(len(group.domain)) if axis not in order]
    if group.node.nbytes > 4 * max(tile, group.tile_op.setup) and not group.tile_op.siblings:
        order.sort(key=lambda axis: axis >= group.node.rank)
    return order
