"""Finds out by trial whether tiles, or more of them, shorten a step that waits for PCIe.

Large untiled tensors crowd each other out, and tiles cost more kernels. Which is worse depends on
the network and the GPU, and the cost model cannot tell, so the device times each way.
"""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from statistics import median_low
from typing import NamedTuple

from ..devices.base import Timestamp
from .clock import Lap

_TRIAL_STEPS = 2  # the first step after a change may have to pin memory
_REMEMBERED_STEPS = 3


class Tiling(Enum):
    """How much of a step runs in tiles."""

    LEAST = auto()  # nothing if it has a plan, and otherwise as `SOME`
    SOME = auto()
    MORE = auto()


class _TimedStep(NamedTuple):
    tiling: Tiling
    began: Timestamp
    ended: Timestamp
    nbytes: int


class Autotuner:
    """Takes the way whose last few steps were quicker. It never makes the host wait."""

    def __init__(self, timestamp: Callable[[], Timestamp]) -> None:
        self._timestamp, self._tiling = timestamp, Tiling.LEAST
        self._began: Timestamp | None = None
        self._queued: deque[_TimedStep] = deque(maxlen=_REMEMBERED_STEPS)
        self._seconds_per_byte = {Tiling.LEAST: deque[float](maxlen=_REMEMBERED_STEPS)}

    def begin_step(self) -> Tiling:
        """Return how this step should run. Later calls within it give the same answer."""
        if self._began is not None:
            return self._tiling
        queued, rates = self._queued, self._seconds_per_byte
        while queued and queued[0].began.query() and queued[0].ended.query():
            step = queued.popleft()
            rates[step.tiling].append(step.began.elapsed_time(step.ended) / step.nbytes)
        if rates[Tiling.LEAST]:
            untried = [way for way in reversed(rates) if len(rates[way]) < _TRIAL_STEPS]
            self._tiling = (untried or sorted(rates, key=lambda way: median_low(rates[way])))[0]
        self._began = self._timestamp()
        return self._tiling

    def end_step(self, nbytes: int, lap: Lap | None) -> None:
        """End a step whose forward pass made `nbytes`, which are zero if it is not to be timed.

        A step in tiles has a `lap`. One without has followed a plan that waits for PCIe.
        """
        began, self._began = self._began, None
        if began is not None and nbytes:
            self._queued.append(_TimedStep(self._tiling, began, self._timestamp(), nbytes))
            # More tiles would take the host about twice as long, and the kernels somewhat longer.
            may_gain = lap is None or max(2 * lap.host - lap.kernels, lap.kernels / 6) < lap.stalled
            if may_gain:
                way = Tiling.SOME if lap is None else Tiling.MORE
                self._seconds_per_byte.setdefault(way, deque(maxlen=_REMEMBERED_STEPS))

    def close(self) -> None:
        """Free the timestamps now, since a forked child cannot."""
        self._began = None
        self._queued.clear()
