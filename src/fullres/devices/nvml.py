"""Asks NVIDIA's management library how much of a GPU's memory is free.

On Windows, CUDA's own figure leaves out what other programs hold, such as the desktop and a
browser, because the driver could page those out. WSL2 runs on the same driver, which installs this
library for both.
"""

import ctypes
import platform
import sys
from typing import Any


def is_windows_driver() -> bool:
    """Return whether the GPUs are driven by Windows, as they also are under WSL2."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def free_bytes(uuid: str) -> int | None:
    """Return the free memory of the GPU with that UUID, or None if the library does not say."""
    try:
        nvml = load()
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free and used
    failed = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle))
    failed = failed or nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    nvml.nvmlShutdown()
    return None if failed else memory[1]


def load() -> Any:
    return ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
