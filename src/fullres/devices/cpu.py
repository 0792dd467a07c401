"""The CPU: its memory is the process's resident memory, and tensors spill to disk."""

import ctypes
import sys
from collections.abc import Callable

import psutil
import torch

from ..memory.host_memory import host_memory
from ..memory.tiers.spill_dir import SpillDir
from ..sizes import GIB, KIB, MIB, Size
from .base import Backend
from .local_ranks import local_world_size

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MODULE = 128 * KIB  # A module of a library such as torch._dynamo takes this much on average.

# Each of these empties a cache that a library keeps on the heap.
before_trim: list[Callable[[], object]] = []


class CpuBackend(Backend):
    is_host = True
    oom_words = "DefaultCPUAllocator: can't allocate memory."

    @classmethod
    def open(cls, device: torch.device, folder: SpillDir, host_limit: Size, held: int) -> Backend:
        return cls(device, folder, ProcessProbe(held))

    @staticmethod
    def device_count() -> int:
        return 1

    @staticmethod
    def is_initialized() -> bool:
        return True

    @staticmethod
    def default_generator(device: torch.device) -> torch.Generator:
        return torch.default_generator

    def resolve_limit(self, limit: Size) -> int:
        probe = self.probe
        return limit.resolve(probe.capacity(), probe.used() + probe.spare() // local_world_size())

    def tile_size(self, limit: int) -> int:
        """Return a size at which a chain of pointwise ops stays in the processor's cache."""
        cached = max(8, torch.get_num_threads()) * MIB
        return min(cached, max(limit // 128, 4 * MIB), limit // 64)


class ProcessProbe:
    """Measures the tensors that were alive at entry, plus the growth of resident memory since."""

    is_capped = False

    def __init__(self, tensors_at_entry: int) -> None:
        self._process = psutil.Process()
        self._libc = _glibc()
        self.trim()
        self._files = 0  # These are the most bytes of library code and mapped files seen resident.
        self._last = self._resident()
        self._floor = self._last - tensors_at_entry
        self._modules = len(sys.modules)
        self._peak, self._high_water = tensors_at_entry, self._system_peak()

    def capacity(self) -> int:
        return host_memory().total

    def spare(self) -> int:
        # Later imports and loader workers are outside the budget, but inside a container's limit.
        available = host_memory().available
        return available - max(min(available // 5, 4 * GIB), min(available // 2, 512 * MIB))

    def attainable(self) -> int:
        return sys.maxsize  # The system pages, and raises no OOM.

    def used(self) -> int:
        resident = self._resident()
        self._floor, self._last = self._floor_at(resident), resident
        self._modules = max(self._modules, len(sys.modules))
        self._peak = max(self._peak, resident - self._floor)
        return resident - self._floor

    def peak(self) -> int:
        """Return the system's high-water mark if this run set it, or else the highest reading."""
        self.used()
        _, self._peak = self.glance()
        self._high_water = max(self._high_water, self._system_peak())
        return self._peak

    def glance(self) -> tuple[int, int]:
        """Return the use now and its peak. It leaves the baseline alone, so any thread may ask."""
        resident, high_water = self._resident(), self._system_peak()
        floor = self._floor_at(resident)
        if len(sys.modules) == self._modules:  # An import's share is not settled while it runs.
            self._peak = max(self._peak, resident - floor)
        highest = high_water - self._files if high_water > self._high_water else resident
        return resident - floor, max(self._peak, resident - floor, highest - floor)

    def settle_imports(self) -> None:
        """Close the account of imports that have ended, or later data would pass as theirs."""
        if len(sys.modules) > self._modules:
            self.used()

    def _floor_at(self, resident: int) -> int:
        """Return the baseline. Libraries are outside the budget, also those imported in it."""
        imported = max(0, len(sys.modules) - self._modules)
        return self._floor + max(0, min(resident - self._last, imported * _MODULE))

    def exempt(self, nbytes: int) -> None:
        """Count this much of the memory in use as a library's from now on."""
        self._floor += nbytes
        self._peak = max(0, self._peak - nbytes)

    def trim(self) -> None:
        for empty_cache in before_trim:
            empty_cache()
        if self._libc:
            self._libc.malloc_trim(0)

    def start(self, limit: int) -> None:
        """Do nothing yet, since a heap that keeps its pages would raise a plain step's peak."""

    def cap(self, limit: int) -> None:
        """Do nothing, since the C heap has no cap."""

    def reuse_freed_memory(self) -> None:
        # glibc maps each large tensor afresh and unmaps it when freed, so that every tile would
        # pay for its page faults. On the heap, a freed tile is the buffer of the next one.
        if self._libc:
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, -1)

    def stop(self) -> None:
        # glibc cannot go back to adapting its thresholds. These are the ones it adapts up to.
        if self._libc:
            self._libc.mallopt(_M_MMAP_MAX, 65536)
            self._libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
        self.trim()

    def _resident(self) -> int:
        info = self._process.memory_info()
        files = getattr(info, "shared", 0)  # Only Linux tells code and mapped files apart.
        self._files = max(self._files, files)
        return info.rss - files

    def _system_peak(self) -> int:
        if sys.platform == "win32":
            return self._process.memory_info().peak_wset
        else:
            import resource

            unit = 1 if sys.platform == "darwin" else KIB
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None
