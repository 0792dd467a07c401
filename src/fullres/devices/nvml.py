"""Asks NVIDIA's management library how much of a GPU's memory is free.

On Windows, CUDA's own figure leaves out what other programs hold, such as the desktop and a
browser, because the driver could page those out. WSL2 runs on the same driver, which installs this
library for both.
"""

import platform
import sys
from contextlib import ExitStack, suppress


def is_windows_driver() -> bool:
    """Return whether the GPUs are driven by Windows, as they also are under WSL2."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def free_bytes(uuid: str) -> int | None:
    """Return the free memory of the GPU with that UUID, or None if the library does not say."""
    import pynvml  # type: ignore[import-not-found, import-untyped]

    with suppress(pynvml.NVMLError), ExitStack() as exits:
        pynvml.nvmlInit()
        exits.callback(pynvml.nvmlShutdown)
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")).free
    return None
