"""glibc's heap and Linux's high-water mark. Each call says whether this system allowed it."""

import ctypes
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_pages():
    """As MALLOC_MMAP_MAX_=0 with a huge MALLOC_TRIM_THRESHOLD_: freed memory faults only once."""
    libc = _glibc()
    return bool(libc and libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def forget_peak():
    libc = _glibc()
    if libc is None:
        return False
    libc.malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _glibc():
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
