"""Manages the RAM that TensorFlow holds for itself, which on a CPU is part of the budget."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np
import psutil
from numpy.typing import NDArray

from ...devices.cpu import ProcessProbe, before_trim
from ...diagnostics.monitor import Monitor
from ...diagnostics.source_location import locate_op
from ...diagnostics.warn import Notice, WarnOnce
from ...dispatch.engine.engine import Engine
from ...dispatch.session import Session
from ...sizes import MIB, format_size
from ..core import tf_private
from ..core.tf_private import tf

_PIECE = 4 * MIB
_TYPICAL_PYTORCH = 400 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers
_released: list[int] = []  # the sizes of the tensors that have ended since the last trim
_libraries: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
_traced: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
_exempt: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()


def note_libraries(session: Session, nbytes: int) -> None:
    _libraries[session] = nbytes


def report_libraries(session: Session, engine: Engine) -> None:
    """Say once in the report what PyTorch costs, which a TensorFlow program would not load."""
    nbytes = _libraries.pop(session, None)
    if nbytes is None or not engine.backend.is_host:
        return
    size = format_size(nbytes) if nbytes else "a few hundred MiB"
    message = (
        f"fullres has loaded PyTorch beside TensorFlow, which takes {size} of RAM on top of the "
        "budget. A program that needs little more than that is better run without fullres."
    )
    if (nbytes or _TYPICAL_PYTORCH) > engine.pool.limit // 8:
        Monitor.of(engine).notices.append(Notice("libraries", locate_op(""), message))


@contextmanager
def tracing(session: Session) -> Iterator[None]:
    """Note what the process grows by while TensorFlow builds a function's graph."""
    before, known = psutil.Process().memory_info().rss, _traced.get(session, 0)
    yield
    _traced[session] = known + max(0, psutil.Process().memory_info().rss - before)


def exempt(session: Session, engine: Engine, nbytes: int) -> None:
    """Count graphs like a library, where they would leave under half of the budget.

    This one takes `nbytes`, beside what tracing took. A budget that is a share of the free memory
    has made room for them already.
    """
    pool, before = engine.pool, _exempt.get(engine, 0)
    most = nbytes + _traced.get(session, 0) - before
    if isinstance(pool.probe, ProcessProbe) and session.settings.limit.nbytes and most > 0:
        trim(engine)
        excess = max(0, min(most, pool.untracked - pool.limit // 2))
        pool.probe.exempt(excess)
        _exempt[engine] = before + excess
        if excess > pool.limit // 16:
            WarnOnce(
                f"TensorFlow's graph and variables take {format_size(pool.untracked)}, and cannot "
                f"spill. To leave room for the step, the process will grow {format_size(excess)} "
                f"beyond the budget of {format_size(pool.limit)}."
            ).give()


def trim(engine: Engine) -> None:
    """Give the system the pages that TensorFlow's allocator keeps for reuse, and measure again."""
    if engine.backend.is_host:
        pool = engine.pool
        pool.measure()
        if pool.untracked > pool.limit // 16:
            _drop_idle_pages(pool.untracked + _exempt.get(engine, 0))
            pool.measure()


def leave_room(engine: Engine, for_a_batch: bool) -> None:
    """Free memory after a step, for the next batch or for a checkpoint that TensorFlow writes."""
    pool = engine.pool
    if for_a_batch or pool.probe.used() > 2 * pool.limit // 3:
        trim(engine)
        pool.make_room(pool.room if for_a_batch else min(pool.room, pool.limit // 3))


@cache
def keep_freed_batches() -> None:
    """Let the C heap keep a batch's pages for the next one, or a GPU would wait for their faults.

    TensorFlow copies a NumPy batch twice. These are the thresholds that glibc itself adapts up to.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def note_release(array: NDArray[Any]) -> None:
    """Have the memory of one of TensorFlow's tensors returned to the system after its end."""
    finalize(array, _released.append, array.nbytes).atexit = False


@contextmanager
def trimming(session: Session) -> Iterator[None]:
    """Make the engine's own trims return such memory."""

    def drop() -> None:
        if session.engine is not None and sum(_released) > session.engine.pool.limit // 32:
            pool = session.engine.pool
            _drop_idle_pages(pool.untracked + sum(_released) + _exempt.get(session.engine, 0))

    before_trim.append(drop)
    try:
        yield
    finally:
        before_trim.remove(drop)
        _released.clear()


def _drop_idle_pages(most: int) -> None:
    """With oneDNN, TensorFlow never returns memory by itself.

    So its free ranges are allocated here, without being written to, and their pages are dropped.
    Making it use the C heap instead would slow down the work that fits.
    """
    _released.clear()
    if sys.platform == "linux":
        shape = tf_private.to_eager(np.array([_PIECE // 4], np.int32), tf.int32.as_datatype_enum)
        attrs = "dtype", tf.float32.as_datatype_enum, "init", False
        pieces = [tf_private.execute("Empty", [shape], attrs, 1)[0] for _ in range(most // _PIECE)]
        advise, length = ctypes.CDLL(None).madvise, ctypes.c_size_t(_PIECE - mmap.PAGESIZE)
        for piece in pieces:
            start = tf_private.array_of(piece).ctypes.data
            advise(ctypes.c_void_p(start + -start % mmap.PAGESIZE), length, mmap.MADV_DONTNEED)
