"""Times the steps that are short of memory, beside what they would take with enough."""

from collections import deque
from collections.abc import Callable
from statistics import median_low
from typing import NamedTuple

from ...devices.base import Timestamp

_REMEMBERED = 5  # steps


class Pace(NamedTuple):
    """Seconds from the end of one backward pass to the end of the next."""

    seconds: float
    plain: float

    @property
    def slowdown(self) -> float:
        return max(1.0, self.seconds / max(self.plain, 1e-9))


class PaceMeter:
    """Owns the device's timestamps of recent steps. It never makes the host wait."""

    def __init__(self, timestamp: Callable[[], Timestamp]) -> None:
        self._timestamp, self.timed_steps = timestamp, 0
        self._ended: Timestamp | None = None
        self._began: Timestamp | None = None
        self._queued: deque[tuple[Timestamp, Timestamp | None, Timestamp, float]] = deque()
        self._paces: deque[Pace] = deque(maxlen=_REMEMBERED)

    def begin_step(self) -> None:
        """Mark the step's first layer, from which on its plain time will be given."""
        self._began = self._ended and self._timestamp()

    def end_step(self, seconds: float | None) -> None:
        """End a step that was short of memory, or with None one that says nothing of the pace.

        `seconds` is its plain time since `begin_step`, or if that was not called, the time it lost.
        """
        before, began = self._ended, self._began
        self._ended, self._began = None if seconds is None else self._timestamp(), None
        if before is not None and self._ended is not None and seconds is not None:
            self._queued.append((before, began, self._ended, seconds))
        self.read()

    def read(self) -> Pace | None:
        """Return the pace of a typical recent step that the device has finished."""
        while self._queued and self._queued[0][2].query():
            before, began, ended, seconds = self._queued.popleft()
            total = before.elapsed_time(ended) / 1000
            lost = seconds if began is None else began.elapsed_time(ended) / 1000 - seconds
            self._paces.append(Pace(total, total - min(max(lost, 0.0), 0.99 * total)))
            self.timed_steps += 1
        by_slowdown = {pace.slowdown: pace for pace in self._paces}
        return by_slowdown[median_low(by_slowdown)] if by_slowdown else None

    def quickest(self) -> Pace:
        """Return the best recent pace. Among a run's first steps, most also plan and pin memory."""
        return min(self._paces, key=lambda pace: pace.slowdown)

    def close(self) -> None:
        """Free the timestamps now, since a forked child cannot."""
        self.read()
        self._ended = self._began = None
        self._queued.clear()
