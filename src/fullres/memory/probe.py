"""The interface through which the memory pool reads a device's real use of memory."""

from typing import Protocol


class MemoryProbe(Protocol):
    """Reads the figures of the operating system or of the device's allocator, in bytes."""

    is_capped: bool  # whether the allocator itself refuses to pass the limit

    def capacity(self) -> int:
        """Return the size of the device's memory, to which a percentage refers."""

    def spare(self) -> int:
        """Return what a budget may take on top of `used()`, leaving the machine room to work."""

    def attainable(self) -> int:
        """Return the most that the process could hold now, beside other programs."""

    def used(self) -> int:
        """Return the figure that the limit bounds."""

    def peak(self) -> int:
        """Return the highest use so far, including freed memory that the allocator kept."""

    def trim(self) -> None:
        """Make the allocator give back what is free."""

    def start(self, limit: int) -> None:
        """Set the allocator up for a budget of `limit` bytes."""

    def cap(self, limit: int) -> None:
        """Change the limit in mid run."""

    def reuse_freed_memory(self) -> None:
        """Make the allocator keep what is freed, now that many tiles will come and go."""

    def stop(self) -> None:
        """Undo what `start` and `reuse_freed_memory` did."""
