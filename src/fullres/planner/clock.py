"""Follows, in modelled seconds, how far the device's kernels and copies have got."""

from collections.abc import Callable
from operator import sub
from time import perf_counter
from typing import NamedTuple

_KERNELS_PER_READING = 8
_LONGEST_QUEUEING = 0.01  # seconds, for so many kernels


class Lap(NamedTuple):
    """Seconds."""

    kernels: float = 0.0
    stalled: float = 0.0  # in which the kernels waited for untiled tensors to cross PCIe
    host: float = 0.0


class Clock:
    """The host only queues work. These are the times at which the device will have done it."""

    def __init__(self, copy_rate: Callable[[], float]) -> None:
        self._copy_rate = copy_rate  # gives bytes per second
        self.reset()
        self._kernels = 0
        self.kernel_seconds = self.host_seconds = 0.0  # in all, so far
        self._stalled, self._laps = 0.0, Lap()

    def reset(self) -> None:
        """Take the device to be idle, after a time in which kernels were queued unseen."""
        self._now = self._kernels_end = self._d2h_end = self._h2d_end = perf_counter()

    def run_kernel(self, seconds: float) -> None:
        """Queue a kernel. If the host has fallen behind, the model finds out within a few."""
        self._kernels += 1
        if not self._kernels % _KERNELS_PER_READING:
            before, self._now = self._now, perf_counter()
            # A longer pause was spent waiting for the device, or on other work such as loading.
            self.host_seconds += min(self._now - before, _LONGEST_QUEUEING)
            self._kernels_end = max(self._kernels_end, self._now)
        self._kernels_end += seconds
        self.kernel_seconds += seconds

    def d2h(self, nbytes: int) -> float:
        """Queue a copy after the kernels so far, and return the time at which it ends."""
        self._d2h_end = max(self._d2h_end, self._kernels_end) + nbytes / self._copy_rate()
        return self._d2h_end

    def until(self, time: float) -> float:
        """Return how long the next kernel would stand still if it had to wait for `time`."""
        return max(0.0, time - self._kernels_end)

    def wait_until(self, time: float) -> None:
        """Make the next kernel wait for `time`."""
        if time > self._kernels_end:
            self._stalled += time - self._kernels_end
            self._kernels_end = time

    def lap(self) -> Lap:
        """Return where the time has gone since the last call."""
        before, self._laps = self._laps, Lap(self.kernel_seconds, self._stalled, self.host_seconds)
        return Lap(*map(sub, self._laps, before))

    def h2d(self, nbytes: int) -> float:
        """Queue a copy to the device after the kernels so far, and return when it ends."""
        self._h2d_end = max(self._h2d_end, self._kernels_end) + nbytes / self._copy_rate()
        return self._h2d_end

    def d2h_wait(self) -> float:
        """Return how long a D2H copy would wait for earlier ones."""
        return self.until(self._d2h_end)

    def lead(self) -> float:
        """Return how long the host could pause before the device runs out of work."""
        return max(0.0, self._kernels_end - self._now)

    def hold_up(self, seconds: float) -> None:
        """Note that the host has been blocked."""
        self._now += seconds
