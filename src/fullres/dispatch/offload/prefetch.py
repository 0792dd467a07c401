"""Fetches swapped storages ahead of the backward pass, which reads them in reverse order."""

import torch

from ..storage.record import State, StorageRecord
from .evictor import Evictor
from .recompute import sources_of


class Prefetcher:
    def __init__(self, evictor: Evictor) -> None:
        self.evictor, self.pool = evictor, evictor.pool
        self.swapper, self.remat = evictor.swapper, evictor.remat
        self._upcoming: list[StorageRecord] = []  # the evicted storages, the first needed last
        self._evictions = self._away = -1  # the counts at the last look
        self._room_wanted = self._room_after_oom = 0
        self._refused: StorageRecord | None = None  # asking again may make the host wait

    def run(self, nbytes: int, rise: int) -> None:
        """Start what H2D copies fit beside an op that takes `nbytes`, and later ops `rise` more."""
        evictor, swapper, room = self.evictor, self.swapper, self.pool.room - nbytes - rise
        away = len(swapper.handles) + len(self.remat.recipes)
        if evictor.evictions != self._evictions:
            self._upcoming, self._evictions = self._in_order_of_need(), evictor.evictions
        elif away == self._away and room < self._room_wanted:
            return
        self._away = away
        upcoming, reserve = self._upcoming, 0
        while upcoming and not upcoming[-1].is_virtual:
            upcoming.pop()
        is_next = True
        for record in reversed(upcoming):
            if record.state is State.DROPPED and record in self.remat.recipes:
                reserve = max(reserve, self.remat.segments[record].nbytes)
            elif record in swapper.handles and record not in swapper.h2d_copies:
                self._room_wanted = record.nbytes + reserve
                if record is self._refused and room < self._room_after_oom:
                    self._room_wanted = self._room_after_oom
                    return
                # The very next one will take its room in any case.
                if room + rise * is_next < self._room_wanted:
                    self._room_wanted -= rise * is_next
                    return
                try:
                    evictor.start_h2d(record)
                except torch.OutOfMemoryError:
                    self._refused = record
                    self._room_wanted = self._room_after_oom = room + record.nbytes
                    return
                room -= record.nbytes
            is_next = is_next and record not in swapper.handles
        self._room_wanted = self.pool.limit

    def _in_order_of_need(self) -> list[StorageRecord]:
        """Return the evicted storages, the first needed last. Sources go with what they give."""
        ordered: dict[StorageRecord, None] = {}
        swapped = [record for record in self.swapper.handles if not record.is_lasting]
        stack = sorted([*swapped, *self.remat.recipes], key=_urgency)
        while stack:
            if (record := stack.pop()) not in ordered:
                ordered[record] = None
                if (recipe := self.remat.recipes.get(record)) is not None:
                    stack += [source for source in sources_of(recipe) if source.is_virtual]
        return [*reversed(ordered)]


def _urgency(record: StorageRecord) -> tuple[bool, int]:
    """Put activations and gradients before labels and optimiser state, each the latest first."""
    return record.activation or record.graph_task_id >= 0, record.used
