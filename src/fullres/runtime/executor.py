"""Evaluates lazy nodes: asks the planner for one plan after another, and runs each."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from torch import Tensor

from ..ir.box import Box, Shape, whole
from ..ir.node import Node
from ..ir.traversal import is_wanted, pending
from ..ops.primitives.region import region
from ..planner.checkpoints import Checkpoint, by_regions
from ..planner.cost_model import CostModel
from ..planner.planner import Planner, Prerequisites, Regrid
from ..planner.regions import invariants, region_bytes
from ..planner.schedule import Plan
from ..planner.whole_region import plan_as_one_tile
from .direct import compute_directly
from .pipeline import Pipeline
from .regions import Progress, Regions
from .timers import Timers


class Executor:
    def __init__(self, costs: CostModel, between_tasks: Callable[[int, int], None]) -> None:
        self.costs, self.pool, self.between_tasks = costs, costs.pool, between_tasks
        self.planner, self.timers = Planner(costs), Timers(costs.pool)
        self.unfinished: list[Pipeline] = []  # They have failed, and go on when they are needed.

    @property
    def _regions(self) -> Regions:
        return Regions(self.costs, self._run_region, self.between_tasks)

    def compute(self, targets: Collection[Node], also: Collection[Node] = ()) -> None:
        """Give each target its data. For `also`, do the costly work and keep what pays."""
        with holding(targets):
            self.resume([*targets, *also])
            for node in targets:
                if node.data is None and node.nbytes <= self.costs.tile:
                    compute_directly(node, self.costs)
            if not also and all(node.data is not None for node in targets):
                return
            if not also and (work := by_regions(targets, self.costs)):
                self._require_disk(work.nodes if isinstance(work, Checkpoint) else [])
                self._run(invariants(work.nodes), self.between_tasks)
                self._regions.run(work)
            self._run(targets, self.between_tasks, also)

    def read(self, node: Node, box: Box) -> Tensor:
        """Compute one box of a node and no more."""
        part = region({node: box})[node]
        self._run_region([part], self.between_tasks)
        assert part.data is not None
        return part.data.read(whole(part.shape))

    def stream(self, node: Node, chunks: Shape) -> Iterator[tuple[Box, Tensor]]:
        """Yield the node's boxes of the size `chunks`, on the host, and store none of it."""
        self.resume([node])
        self._run(invariants([node]), self.between_tasks)
        return self._regions.stream(node, chunks)

    def _run(
        self, targets: Collection[Node], progress: Progress, also: Collection[Node] = ()
    ) -> None:
        with holding(targets), self.pool.pipelining(self.costs.ahead):
            agenda = self.planner.agenda(targets, also)
            while agenda.roots:
                self.timers.begin_planning()
                plan = self.planner.plan(agenda, may_regrid=not self.unfinished)
                if isinstance(plan, Prerequisites):
                    self.resume(plan.nodes)
                    self._run(plan.nodes, progress)
                elif isinstance(plan, Regrid):
                    plan.array.regrid(plan.grid)
                else:
                    self._require_disk(plan.kept, plan.nodes)
                    self._run_plan(plan, progress)
                    self.planner.note_done(plan, agenda)
                del plan  # or it would keep its nodes alive while the next one is planned

    def _run_region(self, parts: Collection[Node], progress: Progress) -> None:
        self.timers.begin_planning()
        first, *others = parts
        most = region_bytes(self.costs)
        if first.data or others or not (plan := plan_as_one_tile(first, self.costs, most)):
            return self._run(parts, progress)
        with holding(parts):
            self._run_plan(plan, progress)

    def _run_plan(self, plan: Plan, progress: Progress) -> None:
        self.unfinished.append(Pipeline(plan, self.costs))
        with self.pool.pipelining(plan.ahead):
            self.timers.run(self.unfinished[-1], progress)
        self.unfinished.pop()

    def _require_disk(self, kept: Collection[Node], read: Collection[Node] = ()) -> None:
        """Refuse a pass whose results cannot be stored now, and not when the disk is full."""
        backend, missing = self.costs.backend, sum([n.nbytes for n in kept]) - self.pool.limit
        if missing > 0:
            inputs = {source for node in read for source in node.inputs if source.is_stored}
            missing -= sum([node.nbytes for node in inputs])  # which may be freed on the way
            missing -= (
                0 if backend.backing_store is backend.disk else backend.backing_store.capacity
            )
            backend.disk.require(missing - backend.disk.extents.available)

    def resume(self, nodes: Collection[Node]) -> None:
        """Finish the pipelines that failed, since they have used up inputs of these nodes."""
        wanted = pending(nodes) if self.unfinished else []
        for pipeline in list(self.unfinished):
            if not set(pipeline.plan.nodes).isdisjoint(wanted):
                pipeline.skip_unwanted()
                self.timers.run(pipeline, self.between_tasks)
            elif is_wanted(pipeline.plan.nodes):
                continue
            pipeline.abandon()
            self.unfinished.remove(pipeline)


@contextmanager
def holding(nodes: Collection[Node]) -> Iterator[None]:
    """Keep these nodes computable, and their blocks alive, meanwhile."""
    for node in nodes:
        node.holders += 1
    try:
        yield
    finally:
        for node in nodes:
            node.holders -= 1
