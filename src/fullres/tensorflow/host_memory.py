"""On a CPU, keeps what TensorFlow holds for itself from using up the budget."""

import ctypes
import mmap
import sys
from weakref import WeakKeyDictionary

import numpy as np

from ..devices.cpu import ProcessProbe
from ..dispatch.dispatcher import Engine
from ..dispatch.session import Session
from ..sizes import MIB
from . import tf_private
from .tf_private import tf

_PIECE = 4 * MIB
_exempt: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()


def exempt(session: Session, engine: Engine, nbytes: int) -> None:
    """Count a model's graph and variables like a library, which is outside the budget.

    They can never spill, and on a GPU they are outside it too. A budget that is a share of the
    free memory has made room for them already.
    """
    probe, before = engine.pool.probe, _exempt.get(engine, 0)
    if isinstance(probe, ProcessProbe) and session.settings.limit.nbytes and nbytes > before:
        engine.pool.measure()
        probe.exempt(min(nbytes - before, engine.pool.other))
        _exempt[engine] = nbytes


def trim(engine: Engine) -> None:
    """Give the system the pages that TensorFlow's allocator keeps for reuse, and measure again.

    With oneDNN it never returns any by itself. So its free ranges are allocated here, without being
    written to, and their pages are dropped. Making it use the C heap would slow work that fits.
    """
    if not engine.backend.is_host:
        return
    pool = engine.pool
    pool.measure()
    if sys.platform == "linux" and pool.other > pool.limit // 16:
        shape = tf_private.to_eager(np.array([_PIECE // 4], np.int32), tf.int32.as_datatype_enum)
        attrs = "dtype", tf.float32.as_datatype_enum, "init", False
        count = (pool.other + _exempt.get(engine, 0)) // _PIECE
        pieces = [tf_private.execute("Empty", [shape], attrs, 1)[0] for _ in range(count)]
        advise = ctypes.CDLL(None).madvise
        for piece in pieces:
            start = tf_private.array_of(piece).ctypes.data
            page = start + -start % mmap.PAGESIZE
            advise(
                ctypes.c_void_p(page), ctypes.c_size_t(_PIECE - mmap.PAGESIZE), mmap.MADV_DONTNEED
            )
        pool.measure()
