"""All that the engine knows about a device: its memory probe, its backing store, its speeds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, Protocol

import torch

from ..memory.fragmentation import HeapMap
from ..memory.probe import MemoryProbe
from ..memory.tiers.base import BackingStore
from ..memory.tiers.disk import Disk
from ..memory.tiers.spill_dir import SpillDir
from ..sizes import Size
from .rates import cpu_flops, launch_seconds
from .typical import TYPICAL_CPU


class Heap(Protocol):
    """Sets up an allocator that suffers from fragmentation when its memory is nearly full."""

    def would_help(self, limit: int) -> bool:
        """Return whether the step that has just ended would have gained from `reserve`."""

    def reserve(self, limit: int) -> None:
        """Make one range of all free memory. The fewer tensors are resident, the larger it is."""

    def retries(self) -> int:
        """Return how often the allocator has freed its cache to serve a request, which waits."""

    def is_stranded(self, limit: int) -> bool:
        """Return whether a few tensors keep so much memory reserved that they should move."""

    def release(self) -> None:
        """Give every unused segment back to the device."""

    def map(self, oom_message: str, limit: int) -> HeapMap | None:
        """Return the allocator's state after an OOM with that message."""


class Timestamp(Protocol):
    """A point in the device's work, as a CUDA event is."""

    def query(self) -> bool:
        """Return whether the device has got there."""

    def elapsed_time(self, end: Any, /) -> float:
        """Return the milliseconds up to a later timestamp that the device has reached."""


@dataclass(frozen=True)
class HostTimestamp:
    seconds: float = field(default_factory=perf_counter)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "HostTimestamp") -> float:
        return 1000 * (end.seconds - self.seconds)


class Backend(ABC):
    """One device under a budget. Each kind of device has a subclass, listed in `registry`."""

    # True if the device's memory is the process's own. It is then counted from the budget's entry,
    # forked children inherit it, and the kernels compete for cores with the disk's thread.
    is_host: ClassVar[bool] = False
    # True if kernels run beside the host and copies. Then untiled tensors that are swapped or
    # recomputed beat tiles, which only pay where they stay in a cache.
    is_asynchronous: ClassVar[bool] = False
    # How PyTorch words an OOM on such a device. Programs that retry with less look for this.
    oom_words: ClassVar[str]

    def __init__(self, device: torch.device, folder: SpillDir, probe: MemoryProbe) -> None:
        self.device, self.folder, self.probe = device, folder, probe
        self.disk = Disk(folder, shares_cores=self.is_host)
        self.backing_store: BackingStore = self.disk
        self.heap: Heap | None = None

    @classmethod
    @abstractmethod
    def open(cls, device: torch.device, folder: SpillDir, host_limit: Size, held: int) -> "Backend":
        """Return a backend for `device`, on which tensors of `held` bytes are already alive."""

    def continue_from(self, earlier: "Backend") -> None:
        """Take over the backing stores of an earlier budget, with what they hold."""
        earlier.disk.move_to(self.folder)
        self.disk, self.backing_store = earlier.disk, earlier.backing_store

    @staticmethod
    @abstractmethod
    def device_count() -> int:
        """Return how many devices of this kind PyTorch sees, without initialising any."""

    @staticmethod
    @abstractmethod
    def is_initialized() -> bool:
        """Return whether the program has begun to use devices of this kind."""

    @staticmethod
    @abstractmethod
    def default_generator(device: torch.device) -> torch.Generator:
        """Return the generator from which random ops on `device` draw, unless they name one."""

    @abstractmethod
    def resolve_limit(self, limit: Size) -> int:
        """Return the budget in bytes for a size, a percentage or "auto"."""

    @abstractmethod
    def tile_size(self, limit: int) -> int:
        """Return the bytes of a tile that suit this device in a budget of `limit` bytes."""

    def flops_per_second(self, dtype: torch.dtype) -> float:
        """Return the measured rate of a convolution's arithmetic."""
        return cpu_flops()

    def bytes_per_second(self) -> float:
        """Return the rate at which a pointwise kernel reads and writes memory."""
        return TYPICAL_CPU.memory

    def launch_seconds(self) -> float:
        """Return the host's time for queueing one kernel."""
        return launch_seconds(self.device)

    def timestamp(self) -> Timestamp:
        """Mark the end of the work that is queued so far."""
        return HostTimestamp()

    def follow_stream(self) -> None:  # noqa: B027
        """Order the work to come after all that the engine has done so far."""

    def leave_stream(self) -> None:  # noqa: B027
        """Note that the engine will not call `follow_stream` for a while."""
