"""Lets a forked child, such as a data loader's worker, run plain PyTorch on the parent's tensors.

The child cannot share the spill file, whose ranges the parent reuses. So the values of virtual
tensors go to a file of their own that the child maps, and the parent's tensors stay as they are. A
node never changes, so a data set is written once, however many workers and epochs there are.
Every platform that forks needs this. Without `torch_private.CAN_SWAP` a storage cannot be mapped,
and the parent materializes the tensors instead. A tensor from `imread` stays in its own file.
"""

import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from ..dispatch.engine.live_tensors import live_tensors
from ..dispatch.files import unbounded
from ..dispatch.files.handover import Handover
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..dispatch.storage.materialize import Materializer
from ..dispatch.storage.record import StorageRecord
from ..ir.node import Node
from .declaration import patch


class _ForkHooks:
    """What happens around each fork during one session."""

    active: "_ForkHooks | None" = None  # Python has no call to remove a hook again.

    def __init__(self, session: Session) -> None:
        self.session = session
        self.snapshot: ForkSnapshot | None = None
        self.handover: Handover | None = None

    def before(self) -> None:
        engine = self.session.engine
        if engine is None or not engine.backend.is_host:
            self.snapshot = None
            with unbounded.in_use():
                self.handover = Handover(None, retype=True)
        elif self.session.idle_engine() is not None:
            self.snapshot = self.snapshot or ForkSnapshot(engine.materializer)
            with self.session.working("fork"):
                self.handover = Handover(engine, retype=True)
                self.snapshot.prepare(self.handover.nodes)

    def in_parent(self) -> None:
        self.handover = None

    def in_child(self) -> None:
        self.session.leave_in_child()
        if self.handover is not None:
            self.handover.carry_out()
        if self.snapshot is not None:
            self.snapshot.storages.pool.probe.stop()
            with torch_private.below_the_mode():
                self.snapshot.take()


@patch("forked workers")
@contextmanager
def preparing_forks(session: Session) -> Iterator[None]:
    """Turn the hooks on for a session."""
    _ForkHooks.active = _ForkHooks(session)
    try:
        yield
    finally:
        _ForkHooks.active = None


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _ForkHooks.active.before() if _ForkHooks.active else None,
        after_in_parent=lambda: _ForkHooks.active.in_parent() if _ForkHooks.active else None,
        after_in_child=lambda: _ForkHooks.active.in_child() if _ForkHooks.active else None,
    )


class ForkSnapshot:
    """The copies of virtual tensors that forked children map."""

    def __init__(self, materializer: Materializer) -> None:
        self.materializer, self.storages = materializer, materializer.storages
        # Storages may hold one node in several layouts.
        self._written: WeakKeyDictionary[Node, dict[object, UntypedStorage]] = WeakKeyDictionary()

    def prepare(self, in_files: Container[StorageRecord]) -> None:
        """Write the copies that are missing, in the parent.

        Results in an autograd graph are left out. They can be many times the budget, and no worker
        is handed one.
        """
        records = [record for record in self.storages.virtual_records() if record not in in_files]
        records = [record for record in records if self._copy_of(record) is None]
        if any(record.activation for record in records):
            named = set(map(self.storages.find, live_tensors(self.storages.device, graphs=False)))
            records = [record for record in records if record in named or not record.activation]
        if not self.materializer.can_map:
            self.materializer.materialize_all(records)
            return
        for record, copy in zip(records, self.materializer.to_one_file(records)):
            assert record.node is not None
            self._written.setdefault(record.node, {})[record.view] = copy

    def take(self) -> None:
        """Give each virtual storage its copy, in the child."""
        taken = set()
        for record in self.storages.virtual_records():
            storage, copy = record.storage(), self._copy_of(record)
            if storage is not None and copy is not None:
                # Two tensors that hold one node must not see each other's writes.
                memory = copy.clone() if id(copy) in taken else copy[:]
                taken.add(id(copy))
                torch_private.materialize(storage, record.nbytes, memory)
                storage.fullres_mapped = True  # type: ignore[attr-defined]

    def _copy_of(self, record: StorageRecord) -> UntypedStorage | None:
        assert record.node is not None
        return self._written.get(record.node, {}).get(record.view)
