"""Looks on as a run goes by: samples its memory, and tells its steps apart."""

from time import perf_counter

from ..schedule.account import Account
from . import internals
from .ops import Invocation
from .storages import Storages
from .timeline import FINEST, Point, Timeline


class Watch:
    def __init__(self, storages: Storages, account: Account) -> None:
        self.storages, self.pool = storages, account.pool
        account.on_task = self.look
        self.timeline = Timeline()
        # The engine shows it an op on small tensors only if the op is not in this phase.
        self.in_backward: bool | None = False
        self.backward_passes = 0
        self.began = self._due = perf_counter()
        self._plain = 0  # the most since the last sample

    def see(self, call: Invocation) -> None:
        """Before an op on a large tensor, and the first in or after a backward pass."""
        in_backward = internals.backward_pass() >= 0
        self.backward_passes += in_backward and not self.in_backward
        self.in_backward = in_backward
        self.look()

    def look(self) -> None:
        storages = self.storages
        if (plain := storages.nbytes + storages.hollow_bytes) > self._plain:
            self._plain = plain
        if perf_counter() >= self._due:
            self._sample()

    def close(self) -> None:
        self._due = 0.0
        self.look()

    def _sample(self) -> None:
        now, pool = perf_counter(), self.pool
        self.timeline.add(Point(now - self.began, pool.gauge.used(), self._plain, pool.away))
        self._due, self._plain = now + FINEST, 0
