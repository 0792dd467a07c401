"""On a CPU, keeps an input pipeline from loading large batches ahead while a step needs the memory.

Keras prefetches several batches from a generator, and none of them can spill.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, proxy

from ..compat.import_hooks import when_imported
from ..dispatch.session import Session
from . import tf_private

_GRACE = 0.5  # seconds in which the step that gets a batch closes the gate
_gates: "WeakKeyDictionary[Session, Gate]" = WeakKeyDictionary()


class Gate:
    """Holds back the Python functions that have delivered a large batch, while it is closed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._changed = threading.Condition()
        self._closed = self._closings = 0
        self._delivered: dict[Any, int] = {}  # the count of closings at each one's last large batch

    @staticmethod
    def of(session: Session) -> "Gate":
        if session not in _gates:
            _gates[session] = Gate(proxy(session))
        return _gates[session]

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._change(1)
        try:
            yield
        finally:
            self._change(-1)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open it inside `closed`, for an op that may wait for the pipeline."""
        self._change(-1)
        try:
            yield
        finally:
            self._change(1)

    def before_call(self, token: Any) -> None:
        if token in self._delivered:
            with self._changed:
                self._changed.wait_for(lambda: self._closings > self._delivered[token], _GRACE)
                self._changed.wait_for(lambda: self._closed <= 0)

    def after_call(self, token: Any, results: Any) -> None:
        engine = self.session.engine
        limit = engine.pool.limit if engine else self.session.settings.limit.nbytes
        arrays = results if isinstance(results, (list, tuple)) else [results]
        nbytes = sum(getattr(array, "nbytes", 0) for array in arrays)
        if limit and nbytes > limit // 8 and (engine is None or engine.backend.is_host):
            self._delivered[token] = self._closings
        else:
            self._delivered.pop(token, None)

    def _change(self, step: int) -> None:
        with self._changed:
            self._closed += step
            self._closings += step > 0
            self._changed.notify_all()


@contextmanager
def forgetting_first_batches() -> Iterator[None]:
    """Make Keras 2 let go of the batch that it looks at ahead, which it keeps for all of `fit`."""

    def install(patches: ExitStack, module: ModuleType) -> None:
        if place := tf_private.first_batch_reader(module):
            patches.callback(setattr, *place, vars(place[0])[place[1]])
            setattr(*place, staticmethod(_peek))

    with ExitStack() as patches:
        for name in tf_private.DATA_ADAPTERS:
            patches.callback(when_imported(name, partial(install, patches)))
        yield


def _peek(generator: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    held = [next(generator)]
    return held[0], chain((held.pop() for _ in range(1)), generator)
