"""Drops whole activations, and computes them again when they are needed."""

from collections.abc import Callable, Sequence
from typing import Any

from ...memory.oom import InternalOOM
from ...ops.registry import Unsupported
from ...planner.step_gaps import MOST_DROPS
from ..calls.op_info import OpCall
from ..pytorch import torch_private
from ..storage.materialize import Materializer
from ..storage.record import State, StorageRecord
from .op_log import Recipe, Replay, ReplayLog, run_recipe
from .swap import install

Deferring = Callable[[OpCall], Any]  # It returns lazy results, or raises `Unsupported`.
_MOST_IN_A_SEGMENT = 48  # storages, which bounds the depth of the recursion in `recompute`


class Segment:
    """Dropped storages that are computed from each other, and so come back at about one time."""

    __slots__ = "members", "nbytes"

    def __init__(self) -> None:
        self.members: list[StorageRecord] = []
        self.nbytes = 0


class Rematerializer:
    """A storage is dropped a few times at most, so no op is replayed without end."""

    def __init__(self, materializer: Materializer) -> None:
        self.storages, self.pool = materializer.storages, materializer.pool
        self.log = ReplayLog(self.storages)
        self.recipes: dict[StorageRecord, Recipe] = {}  # of the dropped storages
        self.segments: dict[StorageRecord, Segment] = {}
        self.wanted: list[StorageRecord] = []  # by a recomputation that is under way
        self.serve(materializer)

    def serve(self, materializer: Materializer) -> None:
        """Begin a budget. What an earlier one has dropped stays so."""
        self.materialize, self.clock = materializer.materialize, materializer.executor.costs.clock
        self.timers, self.recomputed_bytes = materializer.executor.timers, 0

    def segment_bytes(self, record: StorageRecord, recipe: Recipe) -> float:
        """Return the size of the segment that dropping the storage would make."""
        joined = self._neighbours(record, recipe)
        if sum([len(segment.members) for segment in joined]) >= _MOST_IN_A_SEGMENT:
            return float("inf")
        return record.nbytes + sum([segment.nbytes for segment in joined])

    def drop(self, record: StorageRecord, recipe: Recipe) -> None:
        """Free the storage's memory, and hold the sources of its recipe alive instead."""
        segment = Segment()
        segment.members.append(record)
        for joined in self._neighbours(record, recipe):
            segment.members += [member for member in joined.members if member in self.recipes]
        for member in segment.members:
            self.segments[member] = segment
            segment.nbytes += member.nbytes
        for source in recipe.sources:
            source.dependants[record] = None
            if source.record is not None:
                source.record.held = source.record.storage()
        self.recipes[record] = recipe
        version = self.log.versions[record]
        version.drops += 1
        if version.drops == MOST_DROPS:
            self.log.forbid(record)
        self.storages.release(record, State.DROPPED)

    def recompute(self, record: StorageRecord) -> None:
        """Make a dropped storage resident, and with it the dropped storages that it comes from."""
        recipe = self.recipes[record]
        sources = sources_of(recipe)
        self.recompute_all(sources)

        def run(replay: Replay, args: list[Any]) -> Any:
            if replay.workspace:
                self.pool.leave_workspace(replay.nbytes, replay.workspace, sources)
            return replay.info.kernel(*args, **replay.kwargs)

        with self.storages.locked(sources):
            if virtual := [source for source in sources if source.is_virtual]:
                self.materialize(virtual)
            workspace = max([replay.workspace for replay in recipe.replays])
            if (wanted := recipe.peak + max(0, workspace - self.pool.overdraft)) > self.pool.room:
                self.pool.make_room(wanted)
            if recipe.peak > self.pool.room and not self.pool.make_room(recipe.peak):
                raise InternalOOM(recipe.at_once)
            memory = self.pool.retrying(lambda: run_recipe(recipe, run))
        self.storages.touch(sources)
        install(self.storages, record, memory)
        self.recomputed_bytes += record.nbytes
        self.clock.run_kernel(recipe.seconds)
        self.timers.recomputing += recipe.seconds  # by the cost model, as the host only queues it
        self.discard(record)

    def make_lazy(self, record: StorageRecord, deferring: Deferring) -> bool:
        """Give a dropped storage a node, for tiles to compute, unless an op of it has no rule."""

        def run(replay: Replay, args: list[Any]) -> Any:
            return deferring(OpCall(replay.info, tuple(args), replay.kwargs))

        try:
            memory = run_recipe(self.recipes[record], run)
        except Unsupported:
            return False
        result = self.storages.records.get(torch_private.key_of(memory))
        if result is None or result.node is None:
            install(self.storages, record, memory)
        else:
            record.view, record.dtype = result.view, result.dtype
            record.move_to(State.LAZY, result.node)
        self.discard(record)
        return True

    def recompute_all(self, records: Sequence[StorageRecord]) -> None:
        """Compute the dropped ones. To make room for each other, they can be swapped only.

        Nothing is locked meanwhile, so a chain of any length fits.
        """
        before = len(self.wanted)
        self.wanted += records
        try:
            for record in records:
                if record.state is State.DROPPED:
                    self.storages.touch(records)
                    self.recompute(record)
        finally:
            del self.wanted[before:]

    def discard(self, record: StorageRecord) -> None:
        """Let go of the sources of a storage that was dropped, and has died or come back."""
        if (recipe := self.recipes.pop(record, None)) is not None:
            self.segments.pop(record).nbytes -= record.nbytes
            for source in recipe.sources:
                del source.dependants[record]
                if not source.dependants and source.record is not None:
                    source.record.held = None

    def close(self) -> None:
        for record in list(self.recipes):
            self.discard(record)
        self.log.clear()

    def _neighbours(self, record: StorageRecord, recipe: Recipe) -> set[Segment]:
        records = [*self.log.versions[record].dependants, *sources_of(recipe)]
        return {self.segments[other] for other in records if other in self.segments}


def sources_of(recipe: Recipe) -> list[StorageRecord]:
    """Return the large storages that a recipe reads."""
    return [source.record for source in recipe.sources if source.record is not None]
