"""Makes Python's signal handlers wait until the engine is between two ops.

Python may run a handler between any two bytecodes, so also while a tensor is half moved. A handler
that saves a checkpoint, as on a cluster that pre-empts jobs, would then fail after it had opened
the file. Every Python version needs this.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from ..dispatch.session import Session, run_when_idle
from .declaration import patch
from .patch import wrapped

# `signal.signal` looks its C function up here at each call. So a patch here also reaches code that
# imported the function by name, as a notebook's kernel does to set its handler before each cell.
_builtin: Any = signal._signal  # type: ignore[attr-defined]
_get_handler, _set_handler = _builtin.getsignal, _builtin.signal

# These run when SIGTERM ends the process, unless the program has a handler of its own for that.
before_termination: list[Callable[[], object]] = []
# The functions that end a budget. An interrupt on their first line would leave it active.
ending: set[CodeType] = set()
_users: list[None] = []
_installed: list[ExitStack] = []


class _Postponed:
    """A handler that stands in for one of the program's, or for SIGTERM's default."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_ending = any(each.f_code in ending for each, _ in walk_stack(frame))
        if callable(self.handler):
            only_raises = self.handler is signal.default_int_handler
            run_when_idle(partial(self.handler, number, frame), only_raises, is_ending)
        else:
            run_when_idle(_terminate, True, is_ending)


@patch("signal handlers")
def postponing_handlers(session: Session) -> AbstractContextManager[None]:
    """Cover the handlers that are set already, and those that the program sets later."""
    return _postponing()


@contextmanager
def held() -> Iterator[None]:
    """Make all handlers wait meanwhile, also between one session's end and another's start."""
    with Session.holding_signals(), _postponing():
        yield


@contextmanager
def _postponing() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Only that may set handlers.
    _users.append(None)
    try:
        if is_main and not _installed:
            _installed.append(ExitStack())
            _install(_installed[0])
        yield
    finally:
        _users.pop()
        if not _users and _installed and threading.current_thread() is threading.main_thread():
            _installed.pop().close()


def _install(undo: ExitStack) -> None:
    def set_handler(original: Any, number: int, handler: Any) -> Any:
        return _unwrap(original(number, _stand_in(number, handler)))

    def restore() -> None:
        for number in reversed(range(1, signal.NSIG)):  # Ctrl-C must not cut this short.
            if isinstance(handler := _get_handler(number), _Postponed):
                _set_handler(number, handler.handler)

    undo.callback(restore)
    for number in range(1, signal.NSIG):
        handler = _get_handler(number)
        if (stand_in := _stand_in(number, handler)) is not handler:
            _set_handler(number, stand_in)
    undo.enter_context(wrapped(_builtin, "signal", set_handler))
    undo.enter_context(wrapped(_builtin, "getsignal", lambda get, number: _unwrap(get(number))))


def _stand_in(number: int, handler: Any) -> Any:
    terminates = before_termination and number == signal.SIGTERM and handler == signal.SIG_DFL
    return _Postponed(handler) if terminates or callable(handler) else handler


def _terminate() -> None:
    _set_handler(signal.SIGTERM, _builtin.SIG_DFL)
    try:
        for action in before_termination:
            action()
    finally:
        signal.raise_signal(signal.SIGTERM)


def _unwrap(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Postponed) else handler
