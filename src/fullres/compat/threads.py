"""Makes threads and thread-pool jobs that start inside a budget join it.

PyTorch's dispatch modes belong to one thread, in every version.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..devices.registry import is_host
from ..dispatch.calls.op_info import OpCall, info_of
from ..dispatch.files import unbounded
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..memory.oom import is_pinning_refused
from .declaration import patch
from .patch import wrap, wrapped


class _Joined(threading.local):
    mode: torch_private.Mode | None = None


_joined = _Joined()


@patch("threads")
@contextmanager
def joining(session: Session) -> Iterator[None]:
    """Run new threads under a mode for life, and the threads of older pools for each new job.

    Threads that the engine itself starts are left alone.
    """
    mode = torch_private.Mode(_handle)
    with (
        # This thread may have joined an earlier budget.
        torch_private.without_mode(_joined.mode if session.is_budget else None),
        wrapped(threading.Thread, "start", partial(_start, mode, session.is_inside)),
        wrapped(ThreadPoolExecutor, "submit", partial(_submit, mode, session.is_inside)),
    ):
        yield


def _handle(op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand an op to whichever budget is active, since a thread may outlive the one it joined."""
    session = Session.current
    if session is None:
        return op(*args, **kwargs)
    engine = session.engine
    if engine is not None and not engine.backend.is_host:
        call = OpCall(info_of(op), args, kwargs).locate(engine.storages)
        on_host = is_host(call.device) and all(is_host(tensor.device) for tensor in call.tensors)
        # A data loader must not wait for the GPU's work.
        if on_host and not call.records and not unbounded.is_involved(call):
            try:
                return call.run(args)
            except RuntimeError as error:  # The engine can give up pinned memory of its own.
                if not is_pinning_refused(error):
                    raise
    return session.handle(op, types, args, kwargs)


def _start(
    mode: torch_private.Mode, is_ours: Callable[[], bool], start: Any, thread: threading.Thread
) -> Any:
    def run_joined(run: Callable[[], None]) -> None:
        undo()
        _run_joined(mode, run)

    if thread.ident is None and not is_ours():
        undo = wrap(thread, "run", run_joined)
    return start(thread)


def _submit(
    mode: torch_private.Mode, is_ours: Callable[[], bool], submit: Any, pool: ThreadPoolExecutor,
    job: Any, /, *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    if is_ours():
        return submit(pool, job, *args, **kwargs)
    return submit(pool, _run_joined, mode, partial(job, *args, **kwargs))


def _run_joined(mode: torch_private.Mode, work: Callable[[], Any]) -> Any:
    if torch_private.is_under_a_mode():
        return work()
    _joined.mode = mode
    try:
        with mode.pushed():
            return work()
    finally:
        _joined.mode = None
