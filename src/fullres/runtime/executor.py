"""Evaluates lazy nodes: asks the planner for one plan after another, and runs each."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from ..ir.node import Node
from ..ir.traversal import is_wanted, pending
from ..planner.cost_model import CostModel
from ..planner.planner import Planner, Prerequisites, Regrid
from ..planner.schedule import Plan
from .pipeline import Pipeline
from .timers import Timers


class Executor:
    def __init__(self, costs: CostModel, between_tasks: Callable[[int, int], None]) -> None:
        self.costs, self.pool, self.between_tasks = costs, costs.pool, between_tasks
        self.planner, self.timers = Planner(costs), Timers(costs.pool)
        self._unfinished: list[Pipeline] = []

    def compute(self, targets: Collection[Node], also: Collection[Node] = ()) -> None:
        """Give each target its data. For `also`, do the costly work and keep what pays."""
        with _holding(targets), self.pool.pipelining(self.costs.ahead):
            self.resume([*targets, *also])
            agenda = self.planner.agenda(targets, also)
            while agenda.roots:
                self.timers.begin_planning()
                plan = self.planner.plan(agenda, may_regrid=not self._unfinished)
                if isinstance(plan, Prerequisites):
                    self.compute(plan.nodes)
                elif isinstance(plan, Regrid):
                    plan.array.regrid(plan.grid)
                else:
                    self._require_disk(plan)
                    self._unfinished.append(Pipeline(plan, self.costs))
                    self.timers.run(self._unfinished[-1], self.between_tasks)
                    self._unfinished.pop()
                    self.planner.note_done(plan, agenda)
                del plan  # or it would keep its nodes alive while the next one is planned

    def _require_disk(self, plan: Plan) -> None:
        """Refuse a pass whose results cannot be stored now, and not when the disk is full."""
        backend, missing = self.costs.backend, sum([n.nbytes for n in plan.kept]) - self.pool.limit
        if missing > 0:
            inputs = {source for node in plan.nodes for source in node.inputs if source.is_stored}
            missing -= sum([node.nbytes for node in inputs])  # which may be freed on the way
            missing -= 0 if backend.below is backend.disk else backend.below.capacity
            backend.disk.require(missing - backend.disk.extents.available)

    def resume(self, nodes: Collection[Node]) -> None:
        """Finish the pipelines that failed, since they have used up inputs of these nodes."""
        wanted = pending(nodes) if self._unfinished else []
        for pipeline in list(self._unfinished):
            if not set(pipeline.plan.nodes).isdisjoint(wanted):
                pipeline.skip_unwanted()
                self.timers.run(pipeline, self.between_tasks)
            elif is_wanted(pipeline.plan.nodes):
                continue
            pipeline.abandon()
            self._unfinished.remove(pipeline)


@contextmanager
def _holding(nodes: Collection[Node]) -> Iterator[None]:
    for node in nodes:
        node.holders += 1
    try:
        yield
    finally:
        for node in nodes:
            node.holders -= 1
