"""Predicts which weights a program uses next, from their order last time. Needs no torch."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
_LONGEST = 1 << 15  # visits
_MOST_SKIPPED = 8  # visits of the last cycle that may be missing from this one
_SURE = 8  # right predictions in a row


class VisitHistory(Generic[T]):
    """Owns a log of visits, and a cursor that trails its end by one cycle of the program.

        log    a b c d a b c d a b
                           ^ cursor: c and d come next

    A visit has a phase, since the forward and the backward pass take the same weights in different
    orders. After two wrong predictions in a row, the cursor jumps to the last visit of that kind.
    """

    def __init__(self) -> None:
        self.count = 0  # of all visits so far
        self._log: list[tuple[T, int]] = []
        self._places: dict[tuple[T, int], int] = {}  # of the last visit of each kind
        self._cursor: int | None = None
        self._hits = self._misses = 0

    @property
    def period(self) -> int | None:
        """The number of visits in a cycle, once the predictions have proved right."""
        is_sure = self._cursor is not None and self._hits >= _SURE
        return len(self._log) - (self._cursor or 0) if is_sure else None

    def add(self, item: T, phase: int) -> None:
        """Log a visit, and move the cursor past its twin in the last cycle."""
        log, visit, cursor = self._log, (item, phase), self._cursor
        if log and log[-1] == visit:
            return
        expected = [] if cursor is None else log[cursor : cursor + _MOST_SKIPPED]
        if cursor is not None and visit in expected:
            self._cursor = cursor + expected.index(visit) + 1
            self._hits, self._misses = self._hits + 1, 0
        elif (place := self._places.get(visit)) is not None:
            if self._misses or not expected or expected[0][1] != phase:
                self._cursor, self._hits, self._misses = place + 1, 0, 0
            else:
                self._misses = 1
        self._places[visit] = len(log)
        log.append(visit)
        self.count += 1
        if len(log) > 2 * _LONGEST:
            self._forget_oldest(_LONGEST)

    def upcoming(self, most: int) -> list[tuple[T, int]]:
        """Return the visits that are expected next, each with its phase."""
        return [] if self._cursor is None else self._log[self._cursor : self._cursor + most]

    def _forget_oldest(self, count: int) -> None:
        del self._log[:count]
        self._places = {visit: place for place, visit in enumerate(self._log)}
        cursor = self._cursor
        self._cursor = None if cursor is None or cursor < count else cursor - count
