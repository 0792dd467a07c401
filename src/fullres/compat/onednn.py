"""Bounds oneDNN's two caches of CPU kernels, which gain entries with every new size of input.

At their default of 1024 entries each they take up to 160 MiB together, which can fill a small
budget. Both read an environment variable when they are first used. If the process has run a
convolution before, that is too late, and only one of them can be emptied. Every version needs this.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..devices import cpu
from ..devices.registry import is_host
from ..dispatch.session import Session
from ..memory.host_memory import host_memory
from ..sizes import KIB
from .declaration import patch

_PRIMITIVES, _CONVOLUTIONS = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
_DEFAULT_ENTRIES, _FEWEST_ENTRIES = 1024, 64
_ENTRY_BYTES = 160 * KIB  # This counts one entry in each cache.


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
        if _CONVOLUTIONS in ours:
            cpu.before_trim.append(_clear_convolutions)
            exits.callback(cpu.before_trim.remove, _clear_convolutions)
        yield


def _clear_convolutions() -> None:
    """Empty the cache of convolutions, as PyTorch does whenever the number of threads is set."""
    torch.set_num_threads(torch.get_num_threads())
