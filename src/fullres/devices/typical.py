"""The speeds of ordinary hardware, for a device that is absent or too full to be timed."""

from typing import NamedTuple


class Rates(NamedTuple):
    """A device's speeds per second, and the host's seconds for queueing one kernel."""

    flops: float
    memory: float  # bytes that a pointwise kernel reads and writes
    copy_rate: float  # bytes to or from the backing store
    launch: float


LAUNCHES_PER_OP = 5  # An op of a step takes the host as long as so many bare launches.
TYPICAL_DISK = 1e9  # bytes per second
TYPICAL_GPU = Rates(flops=5e12, memory=270e9, copy_rate=12e9, launch=10e-6)
TYPICAL_CPU = Rates(flops=200e9, memory=8e9, copy_rate=TYPICAL_DISK, launch=2e-6)
