"""On a CPU, keeps an input pipeline from loading large batches ahead while a step needs the memory.

Keras prefetches several batches from a generator, and none of them can spill.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, proxy

from ...compat.import_hooks import when_imported
from ...compat.patch import wrapped
from ...devices.registry import is_host
from ...dispatch.session import Session
from ..core import tf_private
from . import gpu

_QUIET = 0.25  # seconds for which the gate must stay open, since the next step may begin soon
_LONGEST_PAUSE = 120  # seconds
_gates: "WeakKeyDictionary[Session, Gate]" = WeakKeyDictionary()


class Gate:
    """Holds back the Python functions that have delivered a large batch, while it is closed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._changed = threading.Condition()
        self._closed = self._pauses = 0
        self._delivered: set[Any] = set()  # the functions whose last result was large

    @staticmethod
    def of(session: Session) -> "Gate":
        if session not in _gates:
            _gates[session] = Gate(proxy(session))
        return _gates[session]

    @property
    def holds_back(self) -> bool:
        return bool(self._delivered)

    def closed(self) -> AbstractContextManager[None]:
        return self._changing(1, 0)

    def opened(self) -> AbstractContextManager[None]:
        """Open it inside `closed`, for an op that may wait for the pipeline."""
        return self._changing(-1, 0)

    def paused(self) -> AbstractContextManager[None]:
        """Close it for a limited time, around the program's own code, which may want a batch."""
        return self._changing(0, 1)

    def before_call(self, token: Any) -> None:
        with self._changed:
            while token in self._delivered:
                patience = _LONGEST_PAUSE if self._pauses else _QUIET
                if not self._changed.wait(None if self._closed > 0 else patience):
                    return

    def after_call(self, token: Any, results: Any) -> None:
        if _is_large(self.session, results):
            self._delivered.add(token)
        else:
            self._delivered.discard(token)

    @contextmanager
    def _changing(self, closed: int, pauses: int) -> Iterator[None]:
        self._change(closed, pauses)
        try:
            yield
        finally:
            self._change(-closed, -pauses)

    def _change(self, closed: int, pauses: int) -> None:
        with self._changed:
            self._closed, self._pauses = self._closed + closed, self._pauses + pauses
            self._changed.notify_all()


def _is_large(session: Session, batch: Any) -> bool:
    """Return whether a batch takes much of a CPU's budget."""
    engine = session.engine
    limit = engine.pool.limit if engine else session.settings.limit.nbytes
    nbytes = sum(getattr(array, "nbytes", 0) for array in tf_private.tf.nest.flatten(batch))
    if not limit or nbytes <= limit // 16:
        return False
    return engine.backend.is_host if engine else is_host(gpu.device_for(session))


@contextmanager
def holding_keras_back(session: Session) -> Iterator[None]:
    """Make Keras 2 load large batches without workers, whose queue would hold ten of them.

    It also lets go of the batch that it looks at ahead, which it would keep for all of `fit`.
    """
    large: WeakSet[Any] = WeakSet()

    def see(original: Any, adapter: Any, batch: Any) -> Any:
        if _is_large(session, batch):
            large.add(adapter)
        return original(adapter, batch)

    def start(original: Any, adapter: Any, source: Any, workers: int, *options: Any) -> Any:
        return original(adapter, source, 0 if adapter in large else workers, *options)

    def install(patches: ExitStack, module: ModuleType) -> None:
        if place := tf_private.first_batch_reader(module):
            patches.callback(setattr, *place, vars(place[0])[place[1]])
            setattr(*place, staticmethod(_peek))
        if loaders := tf_private.batch_loaders(module):
            patches.enter_context(wrapped(*loaders[0], see))
            for starter in loaders[1]:
                patches.enter_context(wrapped(*starter, start))

    with ExitStack() as patches:
        for name in tf_private.DATA_ADAPTERS:
            patches.callback(when_imported(name, partial(install, patches)))
        yield


def _peek(generator: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    held = [next(generator)]
    return held[0], chain((held.pop() for _ in range(1)), generator)
