"""Names in the report the ops that ran on the CPU, if the GPU spent much of its time waiting."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Final
from weakref import WeakKeyDictionary, ref

from ...diagnostics.monitor import Monitor
from ...diagnostics.source_location import SourceLocation
from ...diagnostics.warn import Notice
from ...dispatch.engine.engine import Engine

_SHARE = 0.1  # of the calls' time, from which an op sets the pace
_KIND: Final = "on the CPU"
_all: "WeakKeyDictionary[Engine, CpuTime]" = WeakKeyDictionary()


class CpuTime:
    """Counts the seconds of TensorFlow's kernels, by their types and lines."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = ref(monitor)
        self._seconds = defaultdict[SourceLocation, float](float)
        self._total = 0.0

    @staticmethod
    def of(engine: Engine) -> "CpuTime":
        if engine not in _all:
            _all[engine] = CpuTime(Monitor.of(engine))
        return _all[engine]

    def add(self, location: SourceLocation, seconds: float) -> None:
        self._seconds[replace(location, called_from="")] += seconds

    @contextmanager
    def call(self) -> Iterator[None]:
        """Time one call of the program's, and bring the report up to date after it."""
        began = perf_counter()
        yield
        self._total += perf_counter() - began
        if self._seconds and (monitor := self._monitor()) is not None:
            others = [notice for notice in monitor.notices if notice.kind != _KIND]
            slow = [pair for pair in self._seconds.items() if pair[1] >= _SHARE * self._total]
            monitor.notices = others + [self._notice(*pair) for pair in slow]

    def _notice(self, location: SourceLocation, seconds: float) -> Notice:
        message = (
            f"TensorFlow ran `{location.op}` at {location.place} on the CPU, which took "
            f"{seconds / self._total:.0%} of the time. The GPU waits for it, unless it can "
            "be moved into the `tf.data` pipeline."
        )
        return Notice(_KIND, location, message)
