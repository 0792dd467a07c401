"""Threads that start inside a budget join it. PyTorch's modes belong to one thread each."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from . import internals
from .patching import wrap, wrapped


class _Joined(threading.local):
    mode: internals.Mode | None = None


_joined = _Joined()


def joining(mode: internals.Mode, is_ours: Callable[[], bool]) -> AbstractContextManager[None]:
    """New threads run under `mode` for life, unless the engine itself starts them."""
    return wrapped(threading.Thread, "start", partial(_start, mode, is_ours))


def has_joined() -> bool:
    return _joined.mode is not None


def setting_aside() -> AbstractContextManager[None]:
    """For a thread that has joined, and now enters a budget itself."""
    return internals.without_mode(_joined.mode)


def _start(
    mode: internals.Mode, is_ours: Callable[[], bool], start: Any, thread: threading.Thread
) -> Any:
    def run_joined(run: Callable[[], None]) -> None:
        undo()
        _joined.mode = mode
        with mode.pushed():
            run()

    if thread.ident is None and not is_ours():
        undo = wrap(thread, "run", run_joined)
    return start(thread)
