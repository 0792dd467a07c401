"""Records where the time of pipelines goes, and what they compute twice, by the user's line."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from time import perf_counter
from weakref import WeakSet

from ..ir.node import Node
from ..memory.pool import MemoryPool
from ..planner.fusion import FusionGroup
from .pipeline import Pipeline


class Timers:
    """Measures the host's time, which on a GPU is that of queueing the work."""

    def __init__(self, pool: MemoryPool) -> None:
        self.pool = pool
        self.on_task: Callable[[Node], None] = lambda node: None
        self.planning = self.computing = self.recomputing = 0.0
        self.seconds: defaultdict[object, float] = defaultdict(float)  # by origin
        self.recomputed: Counter[object] = Counter()  # bytes, by origin
        self._computed: WeakSet[Node] = WeakSet()
        self._mark = self._transferred = self._rate = 0.0
        self._moved = 0

    def transferring(self) -> float:
        """Return the seconds that all transfers so far take at the backing store's rate."""
        fresh = self.pool.spilled + self.pool.fetched - self._moved
        return self._transferred + (fresh / self._rate if self._rate else 0.0)

    def begin_planning(self) -> None:
        self._lap()

    def run(self, pipeline: Pipeline, between_tasks: Callable[[int, int], None]) -> None:
        """Run a pipeline, or what is left of it. A fused node's time goes to its reader."""
        if self._rate:
            self._transferred = self.transferring()
            self._moved = self.pool.spilled + self.pool.fetched
        self._rate = self.pool.backing_store.bytes_per_second
        again = {group for group in pipeline.plan.groups if group.node in self._computed}
        if pipeline.done:
            again.clear()
            self._lap()
        else:
            self._count(pipeline.plan.groups)
            for task in pipeline.tasks:
                for block, _ in task.results:
                    block.origin = task.group.node.origin
            self.planning += self._lap()
        running: FusionGroup | None = None

        def charge() -> None:
            seconds = self._lap()
            if running is not None:
                self.seconds[running.node.origin] += seconds
                if running in again:
                    self.recomputing += seconds
                else:
                    self.computing += seconds

        def before_task(done: int, total: int) -> None:
            nonlocal running
            charge()
            running = pipeline.tasks[done].group
            self.on_task(running.node)
            between_tasks(done, total)

        try:
            pipeline.run(before_task)
        finally:
            charge()

    def _lap(self) -> float:
        """Return the seconds since the last lap, less those spent waiting for the backing store."""
        before, self._mark = self._mark, perf_counter() - self.pool.waited
        return max(0.0, self._mark - before)

    def _count(self, groups: Iterable[FusionGroup]) -> None:
        nodes: set[Node] = set()
        for group in groups:
            stack = [group.node]
            while stack:
                if (node := stack.pop()) not in nodes:
                    nodes.add(node)
                    stack += [v for v in node.inputs if group.source(v) is None]
        # An op may be several nodes, and counts as its largest.
        largest: dict[tuple[object, int], int] = {}
        for node in nodes:
            if node in self._computed and node.inputs and node.tile_op and not node.tile_op.is_view:
                key = node.origin, id(node.origin)
                largest[key] = max(largest.get(key, 0), node.nbytes)
        for (origin, _), nbytes in largest.items():
            self.recomputed[origin] += nbytes
        self._computed.update(nodes)
