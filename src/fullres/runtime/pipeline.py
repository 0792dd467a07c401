"""Runs the tasks of one plan, and tells the pool when each block will be read next."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..ir.box import Box, volume, whole
from ..ir.node import Node
from ..ir.tiles import crop
from ..ir.traversal import is_wanted, pending
from ..memory.blocks import Block
from ..memory.oom import InternalOOM, is_oom
from ..planner.cost_model import CostModel
from ..planner.fusion import FusionGroup, Step
from ..planner.schedule import Plan, Task
from ..planner.tiling import split_order
from .tile import run_tile

_ANNOUNCED = 64  # tasks, for which the disk is told what will be read
_HALVINGS = 6
_BRIEF = 4  # tasks


class Pipeline:
    """`run` can be called again after an error: it goes on from the task that failed."""

    def __init__(self, plan: Plan, costs: CostModel) -> None:
        self.plan, self.costs, self.pool = plan, costs, costs.pool
        self.tasks, self.kept = plan.tasks, plan.kept
        self.skipped: set[Node] = set()
        self.done, self.start = 0, self.pool.tasks_planned
        self._decoding = 0  # the first task whose chunks have not been asked for
        self._working = 0  # the most that one tile has taken so far
        self._too_large: dict[FusionGroup, int] = {}  # the smallest box that has been refused
        for place in reversed(range(len(self.tasks))):
            for block in self.tasks[place].reads:
                block.uses.append(self.start + place)
        self.pool.tasks_planned += len(self.tasks)
        for block in self._blocks():
            self.pool.rank(block)

    def run(self, between_tasks: Callable[[int, int], None]) -> None:
        tasks, pool, ahead = self.tasks, self.pool, self.costs.tasks_ahead
        while self.done < len(tasks):
            between_tasks(self.done, len(tasks))
            task = tasks[self.done]
            self._announce(self.done + _ANNOUNCED)
            self._decode_ahead()
            if pool.away:
                coming = tasks[self.done : self.done + ahead]
                pool.prefetch([b for t in coming for b in t.reads], self._working)
            if task.group.node not in self.skipped:
                self._run(task)
            self.done += 1
            for block in task.reads:
                block.uses.pop()
                if block.uses or block in self.plan.lasting:
                    pool.rank(block)
                else:
                    pool.release(block)
        for node in self.kept:
            node.store(self.plan.results[node])

    def skip_unwanted(self) -> None:
        """Leave out what nobody can ask for after an error, such as the op that failed."""
        self.kept = {node for node in self.kept if is_wanted([node])}
        self.skipped = {group.node for group in self.plan.groups} - set(pending(self.kept))

    def abandon(self) -> None:
        for block in self._blocks():
            block.uses.clear()
            self.pool.rank(block)

    def _announce(self, place: int) -> None:
        for block in self.tasks[place].reads if place < len(self.tasks) else ():
            is_next = block.uses[-1:] == [self.start + place]
            if is_next and block.tensor is None and block.handle is not None:
                self.pool.backing_store.expect(block.handle)

    def _decode_ahead(self) -> None:
        self._decoding = max(self._decoding, self.done)
        while self._decoding < min(self.done + _ANNOUNCED, len(self.tasks)):
            for data, box in self.tasks[self._decoding].decodes:
                if not data.prefetch(box):
                    return
            self._decoding += 1

    def _blocks(self) -> set[Block]:
        return {block for task in self.tasks[self.done :] for block in task.reads}

    def _run(self, task: Task) -> None:
        group, pool, ((result, _), *others) = task.group, self.pool, task.results
        absent = [block.nbytes for block in task.reads if block.tensor is None]
        absent += [data.workspace(box) for data, box in task.decodes]
        steps = task.steps or group.steps(group.grid.box(task.tile))
        tile, own = self._compute(group, steps, absent, _HALVINGS)
        if others:
            for block, box in task.results:
                pool.retrying(partial(pool.put, block, crop(tile, box)))
        elif result in task.reads:
            pool.update(result, lambda total: group.tile_op.merge(total, tile))
        else:
            lasts = result in self.plan.lasting
            brief = not lasts and result.uses[0] - self.start - self.done <= _BRIEF
            pool.retrying(lambda: pool.put(result, tile, own, brief))

    def _compute(
        self, group: FusionGroup, steps: list[Step], absent: list[int], halvings: int
    ) -> tuple[Tensor, bool]:
        """Return the tile, in halves if there is less memory than when the tiles were chosen."""
        pool, costs, program, box = self.pool, self.costs, group.program(steps), steps[-1].box
        self._working = max(self._working, program.peak)
        fetching = min(sum(absent), 4 * max(absent, default=0))
        need, size = program.peak + fetching, volume(box)
        if piling_up := min(sum(absent) - fetching, pool.overdraft):
            pool.make_room(need + piling_up)  # if it can
        axis = next((a for a in split_order(group) if box[a][1] - box[a][0] > 1), None)
        can_halve = axis is not None and halvings > 0
        hopeless = can_halve and size >= self._too_large.get(group, size + 1)
        if not hopeless and pool.make_room(need):
            try:
                computed = pool.retrying(lambda: run_tile(group, steps, program, costs.piecewise))
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                self._too_large[group] = size
            else:
                share = 0 if group.leader else size / volume(whole(group.domain))
                dtype = (group.node.inputs or [group.node])[0].dtype
                costs.charge(program.traffic, share * group.tile_op.flops, dtype)
                return computed
        if axis is None or not halvings:
            raise InternalOOM(need, group.node.origin)
        first, second = (
            self._compute(group, group.steps(half), absent, halvings - 1)[0]
            for half in _halves(box, axis)
        )
        if axis < group.node.rank:
            return pool.retrying(lambda: torch.cat([first, second], axis)), True
        pool.retrying(lambda: group.tile_op.merge(first, second))
        return first, True


def _halves(box: Box, axis: int) -> list[Box]:
    lo, hi = box[axis]
    middle = (lo + hi) // 2
    return [(*box[:axis], span, *box[axis + 1 :]) for span in ((lo, middle), (middle, hi))]
