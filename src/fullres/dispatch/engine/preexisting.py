"""Registers the tensors from before a budget, on which a pointer or a thread may still be.

Work that runs later than its call gets a copy of such a tensor. It also keeps its address, unless
it is part of a model or the budget could not hold otherwise.
"""

import threading
from collections.abc import Iterable
from operator import attrgetter

from ...ir.tiles import storage_of
from ..storage.table import StorageTable
from .live_tensors import HeldBy, LiveStorage

_MOST_IN_PLACE = 1 / 2  # of the budget


def register(storages: StorageTable, alive: Iterable[LiveStorage], limit: int) -> None:
    """Add these storages to a table, which may hold some from an earlier budget."""
    others = {*threading.enumerate()} - {threading.current_thread()}
    storages.has_earlier_threads |= any(not t.name.startswith("fullres") for t in others)
    for tensor, holder, is_result, is_exported in alive:
        if not is_result:
            storages.exposed.add(storage_of(tensor))
        storages.register(tensor, activation=is_result)
        if is_exported:
            storages.escape([tensor])
        elif (record := storages.find(tensor)) is not None and record.counted:
            record.stays = holder is HeldBy.PROGRAM and not is_result
    room = limit * _MOST_IN_PLACE
    staying = [record for record in list(storages.records.values()) if record.stays]
    for record in sorted(staying, key=attrgetter("nbytes")):
        room -= record.nbytes
        record.stays = room >= 0
