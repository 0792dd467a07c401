"""Notices tensors that pile up from step to step.

Total bytes would mislead, since they follow the size of the input. So this looks at ages: in a
healthy loop, whatever outlives the next step was made in one of very few steps, like the
optimiser's state.

Finding an op's line costs more than a small op, so lines are traced only once that pattern fails.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import ref

from torch import UntypedStorage

from ..dispatch.engine.live_tensors import live_tensors
from ..dispatch.pytorch import torch_private
from ..dispatch.storage.record import StorageRecord
from ..dispatch.storage.table import StorageTable
from ..sizes import MIB, format_size
from .source_location import SourceLocation, caller_of
from .warn import Notice

_LEAST = 4 * MIB
_SUSPECT = 3  # Tracing begins once this many steps have left something behind.
_PROOF = 2  # A leak is proven once this many traced steps do so at one line.
_MOST_TRACED = 200_000  # A trace ends after this many ops.


@dataclass(slots=True)
class _Survivor:
    """A storage that has outlived the step that made it."""

    storage: "ref[UntypedStorage]"
    nbytes: int
    step: int
    origin: SourceLocation | None


@dataclass
class _Trace:
    """A run of steps in which the line of every op is looked up."""

    before: list[_Survivor]
    began: int
    ends: int
    ops: int = 0


class LeakDetector:
    def __init__(self) -> None:
        self.step = 0
        self._survivors: dict[int, _Survivor] = {}
        self._seen: set[StorageRecord] = set()  # These were alive when the last step ended.
        # These hold the records that the last step and this one made, with their lines if traced.
        self._young: dict[StorageRecord, SourceLocation | None] = {}
        self._origins: dict[StorageRecord, SourceLocation | None] = {}
        self._latest: SourceLocation | None = None
        self._trace: _Trace | None = None
        self._bar, self._next_check = _LEAST, 0
        self._told = False

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None and self._trace.ops < _MOST_TRACED

    def trace(self, storages: StorageTable, op: str) -> None:
        """Note the line of an op that is about to run. New storages come from the op before."""
        assert self._trace is not None
        self._trace.ops += 1
        self._stamp(storages)
        self._latest = caller_of(op)

    def end_step(self, storages: StorageTable) -> Notice | None:
        """Note what this step has left alive, and return a warning once a leak is proven."""
        self.step += 1
        if self._told:
            return None
        if self.is_tracing:
            self._stamp(storages)
        alive = set(storages.records.values())
        self._adopt(alive.intersection(self._young), self.step - 1)
        self._young = {record: self._origins.get(record) for record in alive - self._seen}
        self._seen, self._origins = alive, {}
        if self.step < self._next_check:
            return None
        self._next_check = self.step + 1 + len(self._survivors) // 256
        if self._trace is not None:
            return self._judge(self._trace, storages)
        old = self._old()
        steps, nbytes = _left_behind(old)
        if len(steps) >= _SUSPECT and nbytes >= self._bar:
            gap = (max(steps) - min(steps)) // (len(steps) - 1)  # A leak may skip steps.
            self._trace = _Trace(old, self.step, self.step + 6 + 3 * gap)
        return None

    def leave(self) -> None:
        """Let go of a budget's records, so that its storages can be followed into the next."""
        self._adopt(self._young, self.step)
        self._seen, self._young, self._origins, self._latest = set(), {}, {}, None

    def _stamp(self, storages: StorageTable) -> None:
        for record in reversed(list(storages.records.values())):
            if record in self._origins or record in self._seen:
                break
            self._origins[record] = self._latest

    def _adopt(self, records: Iterable[StorageRecord], step: int) -> None:
        for record in records:
            known, storage = self._survivors.get(record.key), record.storage()
            if storage is not None and (known is None or known.storage() is None):
                survivor = _Survivor(ref(storage), record.nbytes, step, self._young[record])
                self._survivors[record.key] = survivor

    def _old(self) -> list[_Survivor]:
        """Return the storages that have outlived the step after their own."""
        self._survivors = {k: s for k, s in self._survivors.items() if s.storage() is not None}
        return [survivor for survivor in self._survivors.values() if survivor.step < self.step]

    def _judge(self, trace: _Trace, storages: StorageTable) -> Notice | None:
        if not _at_one_line(self._old(), trace.began) and self.step < trace.ends:
            return None
        self._trace, limit = None, storages.pool.limit
        if _at_one_line(self._old(), trace.began):
            gc.collect()  # Garbage in cycles is no leak.
        old = self._old()
        culprits = _at_one_line(old, trace.began)
        steps, total = _left_behind(old)
        added = sum(survivor.nbytes for survivor in culprits)
        each = added // max(1, len({survivor.step for survivor in culprits}))
        piled = min(total, each * len(steps))
        self._bar = max(_LEAST, total + min(total, max(limit // 4 - piled, limit // 32)))
        released = sum(s.nbytes for s in trace.before if s.storage() is None)
        if piled < _LEAST or 4 * released > added:  # A queue lets go as much as it takes in.
            return None
        in_graphs = 4 * self._held_by_graphs(culprits, storages) >= added
        # Plain tensors are often collected on purpose, and only for a while.
        if not in_graphs and piled < limit // 4:
            return None
        self._told, self._survivors, self._seen, self._young = True, {}, set(), {}
        origin = max(culprits, key=lambda survivor: survivor.nbytes).origin
        assert origin is not None
        cause = (
            "They belong to autograd graphs that something keeps alive. Store `.item()` or "
            "`.detach()` of a loss or a metric, not the tensor itself."
            if in_graphs
            else "If you do not mean to keep them all, store a summary or write them to a file."
        )
        return Notice(
            "growth",
            origin,
            f"Memory grows from step to step: about {format_size(each)} of tensors made at "
            f"{origin.place} stay alive each time, and earlier steps have left "
            f"{format_size(total)} behind. {cause}",
        )

    def _held_by_graphs(self, survivors: list[_Survivor], storages: StorageTable) -> int:
        plain = map(torch_private.storage_key, live_tensors(storages.device, graphs=False))
        held = {id(self._survivors[key]) for key in plain if key in self._survivors}
        return sum(survivor.nbytes for survivor in survivors if id(survivor) not in held)


def _left_behind(survivors: list[_Survivor]) -> tuple[list[int], int]:
    """Return the steps that made these, and their bytes without the step that made the model."""
    by_step: Counter[int] = Counter()
    for survivor in survivors:
        by_step[survivor.step] += survivor.nbytes
    return list(by_step), by_step.total() - max(by_step.values(), default=0)


def _at_one_line(survivors: list[_Survivor], since: int) -> list[_Survivor]:
    """Return the survivors of the line that has left the most behind, step after step."""
    lines: defaultdict[str, list[_Survivor]] = defaultdict(list)
    for survivor in survivors:
        if survivor.origin is not None and survivor.step > since:
            lines[survivor.origin.place].append(survivor)
    repeated = [group for group in lines.values() if len({s.step for s in group}) >= _PROOF]
    return max(repeated, key=lambda group: sum(s.nbytes for s in group), default=[])
