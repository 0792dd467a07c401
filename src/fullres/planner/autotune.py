"""Finds out by trial whether more tiles shorten a tiled step that waits for the bus.

Large whole tensors crowd each other out, and tiles cost more kernels. Which is worse depends on the
network and the card, and the cost model cannot tell, so the device times both.
"""

from collections import deque
from collections.abc import Callable
from statistics import median_low
from typing import NamedTuple

from ..devices.base import Timestamp
from .clock import Lap

_TRIAL_STEPS = 2  # the first step after a change may have to pin memory
_REMEMBERED_STEPS = 3


class _TimedStep(NamedTuple):
    tiles_more: bool
    began: Timestamp
    ended: Timestamp
    nbytes: int


class Autotuner:
    """Takes the way whose last few steps were quicker. It never makes the host wait."""

    def __init__(self, timestamp: Callable[[], Timestamp]) -> None:
        self._timestamp = timestamp
        self._tiles_more = self._has_stalled = False
        self._began: Timestamp | None = None
        self._queued: deque[_TimedStep] = deque(maxlen=_REMEMBERED_STEPS)
        self._seconds_per_byte = {
            way: deque[float](maxlen=_REMEMBERED_STEPS) for way in (False, True)
        }

    def begin_step(self) -> bool:
        """Return whether this step should run more of its ops in tiles."""
        queued, rates = self._queued, self._seconds_per_byte
        while queued and queued[0].began.query() and queued[0].ended.query():
            step = queued.popleft()
            rates[step.tiles_more].append(step.began.elapsed_time(step.ended) / step.nbytes)
        if self._has_stalled and rates[False]:
            untried = [way for way in (True, False) if len(rates[way]) < _TRIAL_STEPS]
            self._tiles_more = (untried or sorted(rates, key=lambda w: median_low(rates[w])))[0]
        self._began = self._timestamp()
        return self._tiles_more

    def end_step(self, nbytes: int, lap: Lap) -> None:
        """Note a step that needed tiles, and whose forward pass made `nbytes`."""
        began, self._began = self._began, None
        if began is not None and nbytes:
            self._queued.append(_TimedStep(self._tiles_more, began, self._timestamp(), nbytes))
            # More tiles would take the host about twice as long, and the kernels somewhat longer.
            self._has_stalled |= lap.stalled > lap.host + lap.kernels / 8

    def close(self) -> None:
        """Free the timestamps now, since a forked child cannot."""
        self._began = None
        self._queued.clear()
