"""Bounds oneDNN's two caches of CPU kernels, which gain entries with every new size of input.

At their default of 1024 entries each they take up to 160 MiB together, which can fill a small
budget. Both read an environment variable when they are first used, which is too late if the process
has run a convolution before. PyTorch contains functions to resize one and to empty the other, but
does not export them, and only its builds for Linux say where they are. Every version needs this.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ..devices import cpu
from ..devices.registry import is_host
from ..dispatch.session import Session
from ..memory.host_memory import host_memory
from ..sizes import KIB
from .declaration import patch
from .elf_symbols import addresses_of

_PRIMITIVES, _CONVOLUTIONS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
_DEFAULT_ENTRIES, _FEWEST_ENTRIES = 1024, 64
_ENTRY_BYTES = 160 * KIB  # This counts one entry in each cache.
_EXPORTED = "_ZN2at15get_num_threadsEv"
_HIDDEN = ["dnnl_set_primitive_cache_capacity", "_ZN2at6native6mkldnn23clear_computation_cacheEv"]


class _Controls(NamedTuple):
    resize_primitives: Callable[[int], object]
    clear_convolutions: Callable[[], object]


@patch("oneDNN's caches")
@contextmanager
def bounding_kernel_caches(session: Session) -> Iterator[None]:
    """Give the caches a sixth of the budget at most, unless the user has set their sizes."""
    limit, device = session.settings.limit, session.settings.device
    nbytes = limit.nbytes or limit.resolve(*host_memory())
    entries = max(_FEWEST_ENTRIES, nbytes // (6 * _ENTRY_BYTES))
    needed = entries < _DEFAULT_ENTRIES and (device is None or is_host(device))
    ours = [name for name in (_PRIMITIVES, _CONVOLUTIONS) if needed and name not in os.environ]
    with ExitStack() as exits:
        for name in ours:
            os.environ[name] = str(entries)
            exits.callback(os.environ.pop, name, None)
        if ours and (controls := _controls()):
            if _PRIMITIVES in ours:
                controls.resize_primitives(entries)
                exits.callback(controls.resize_primitives, _DEFAULT_ENTRIES)
            if _CONVOLUTIONS in ours:
                cpu.before_trim.append(controls.clear_convolutions)
                exits.callback(cpu.before_trim.remove, controls.clear_convolutions)
        yield


@cache
def _controls() -> _Controls | None:
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    found = addresses_of(library, _EXPORTED, _HIDDEN) if library.exists() else None
    if found is None:
        return None
    resize, clear = found
    return _Controls(
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(resize), ctypes.CFUNCTYPE(None)(clear)
    )
