"""CUDA and ROCm: the caching allocator's figures, streams and pinned memory.

`docs/gpu.md` lists what this relies on in PyTorch, and why each holds.
"""

from typing import Any

import torch
from torch import Tensor

from ..memory.host_memory import host_memory
from ..memory.tiers.host import Event, Host
from ..memory.tiers.spill_dir import SpillDir
from ..sizes import GIB, MIB, Size
from . import nvml, rates
from .base import Backend, Timestamp
from .cuda_heap import CudaHeap
from .local_ranks import local_world_size
from .tuning import TUNING
from .typical import TYPICAL_GPU

_LEAST_MARGIN = 32 * MIB  # for kernels that load late, on a GPU that another program has filled


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.up, self.down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._known: dict[int, Any] = {}
        self._rates: tuple[float, float] | None = None

    def current(self) -> Any:
        """Return `torch.cuda.current_stream()`, which takes several times as long to ask."""
        key = torch.accelerator.current_stream(self.device.index).stream_id
        if (stream := self._known.get(key)) is None:
            stream = self._known[key] = torch.cuda.current_stream(self.device)
        return stream

    def record(self, stream: Any) -> Event:
        return stream.record_event()

    def wait(self, stream: Any, event: Any) -> None:
        event.wait(stream)

    def copy(self, stream: Any, destination: Tensor, source: Tensor) -> None:
        if torch.accelerator.current_device_index() != self.device.index:
            # Going back by way of a stream would create a context on the other device.
            with torch.cuda.device(self.device):
                return self.copy(stream, destination, source)
        before = self.current()
        torch.cuda.set_stream(stream)
        try:
            destination.copy_(source, non_blocking=True)
        finally:
            torch.cuda.set_stream(before)

    def pin(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def rates(self) -> tuple[float, float]:
        if self._rates is None:
            typical = TYPICAL_GPU.copy_rate, TYPICAL_GPU.copy_rate / 4
            self._rates = rates.measured(rates.pcie_rates, typical, self.device)
        return self._rates


class CudaProbe:
    """The allocator itself is capped, so it frees its cache before it would pass the limit.

    That leaves only live tensors to count, and needs no error from the driver, which on Windows
    would page to host memory instead.
    """

    is_capped = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._fraction = torch.cuda.get_per_process_memory_fraction(device)
        self._peak, self._high_water = 0, torch.cuda.max_memory_reserved(device)
        self._postponed: int | None = None  # a limit that the tensors at entry already exceed

    def capacity(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def spare(self) -> int:
        free, total = self._free_and_total()
        # Counted, not released: a budget around each step would lose its cache at every entry.
        reserved, active = self._bytes("reserved", "active")
        free += reserved - active
        # cuDNN and cuBLAS load their kernels on first use, outside the allocator.
        spare = free - min(max(total // 16, 384 * MIB), 2 * GIB)
        return min(spare, int(self._fraction * total) - self.used())

    def attainable(self) -> int:
        return self._bytes("reserved")[0] + max(0, self._free_and_total()[0] - _LEAST_MARGIN)

    def used(self) -> int:
        reserved, allocated = self._bytes("reserved", "allocated")
        self._peak = max(self._peak, reserved)
        if self._postponed is not None and 8 * allocated <= 7 * self._postponed:
            torch.cuda.empty_cache()
            self.cap(self._postponed)
            self._postponed = None
        return allocated

    def peak(self) -> int:
        self.used()
        high_water = torch.cuda.max_memory_reserved(self.device)
        return max(self._peak, high_water if high_water != self._high_water else 0)

    def trim(self) -> None:
        """Do nothing: the cap makes it needless, and it would wait for the device."""

    def start(self, limit: int) -> None:
        if torch.cuda.memory_reserved(self.device) > limit:
            torch.cuda.empty_cache()
        self._peak, self._high_water = 0, torch.cuda.max_memory_reserved(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        if reserved > limit:
            # A tensor spills through tiles on the device, which the cap would refuse for good.
            self._postponed, limit = limit, reserved + limit
        self.cap(limit)

    def reuse_freed_memory(self) -> None:
        """Do nothing, since the caching allocator always does."""

    def stop(self) -> None:
        self._postponed = None
        torch.cuda.set_per_process_memory_fraction(self._fraction, self.device)

    def cap(self, limit: int) -> None:
        fraction = min(self._fraction, limit / self.capacity())
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)

    def _free_and_total(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        if nvml.is_windows_driver():
            actual = nvml.free_bytes(str(torch.cuda.get_device_properties(self.device).uuid))
            free = free if actual is None else min(free, actual)
        return free, total

    def _bytes(self, *kinds: str) -> list[int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return [stats[f"{kind}_bytes"]["all"]["current"] for kind in kinds]


class CudaBackend(Backend):
    is_asynchronous = True
    oom_words = "CUDA out of memory."

    def __init__(self, device: torch.device, folder: SpillDir, host_limit: Size) -> None:
        super().__init__(device, folder, CudaProbe(device))
        memory, ranks = host_memory(), local_world_size(self.device_count())
        limit = host_limit.resolve(memory.total, memory.available * 2 // (3 * ranks))
        self.streams = CudaStreams(device)
        # Windows pins half of the memory at most, and a data loader needs some of that.
        pinned = memory.total * 2 // 5 if nvml.is_windows_driver() else memory.total * 2 // 3
        self.backing_store = Host(self.streams, self.disk, limit, pinned)
        self.heap = CudaHeap(device)
        self._stream: Any = None

    @classmethod
    def open(cls, device: torch.device, folder: SpillDir, host_limit: Size, held: int) -> Backend:
        return cls(device, folder, host_limit)

    def continue_from(self, earlier: Backend) -> None:
        ours, theirs = self.backing_store, earlier.backing_store
        assert isinstance(earlier, CudaBackend)
        assert isinstance(ours, Host)
        assert isinstance(theirs, Host)
        super().continue_from(earlier)
        theirs.limit, self.streams = ours.limit, earlier.streams

    @staticmethod
    def device_count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def is_initialized() -> bool:
        return torch.cuda.is_initialized()

    @staticmethod
    def default_generator(device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]

    def resolve_limit(self, limit: Size) -> int:
        """Return no more than is free, since on Windows the driver pages and raises no OOM."""
        free = self.probe.used() + self.probe.spare()
        return min(limit.resolve(self.probe.capacity(), free), free)

    def tile_size(self, limit: int) -> int:
        """Return a large size, since each tile costs the host's time and fills the GPU less."""
        return int(limit * TUNING.tile_share)

    def flops_per_second(self, dtype: torch.dtype) -> float:
        return rates.measured(rates.gpu_flops, TYPICAL_GPU.flops, self.device, dtype)

    def bytes_per_second(self) -> float:
        return rates.measured(rates.gpu_bandwidth, TYPICAL_GPU.memory, self.device)

    def launch_seconds(self) -> float:
        return rates.measured(rates.launch_seconds, TYPICAL_GPU.launch, self.device)

    def timestamp(self) -> Timestamp:
        return self.streams.current().record_event(torch.cuda.Event(enable_timing=True))

    def follow_stream(self) -> None:
        """Chain the user's streams, since deferred work may run on another than its call did."""
        stream = torch.accelerator.current_stream(self.device.index)
        if self._stream is None:
            torch.cuda.synchronize(self.device)  # once: tensors so far may come from any stream
        elif stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def leave_stream(self) -> None:
        """Wait for the copies, or a stream that never waited for them could reuse a buffer."""
        self.streams.up.synchronize()
        self.streams.down.synchronize()
        self._stream = None
