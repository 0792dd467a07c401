"""Times a few short kernels and copies, once per process, to learn a device's speeds."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from ..memory.oom import is_oom, is_pinning_refused
from ..sizes import MIB

T = TypeVar("T")
Synchronize = Callable[[], object]


def seconds_of(work: Callable[[], object], synchronize: Synchronize, repeats: int) -> float:
    """Return the time of one call of `work`, after a first call that loads its kernel."""
    work()
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return max(time.perf_counter() - began, 1e-9) / repeats


@cache
def cpu_flops() -> float:
    """Return the arithmetic per second of the best of a few float32 convolutions."""
    x = torch.ones(1, 48, 48, 64, dtype=torch.float32, device="cpu").permute(0, 3, 1, 2)
    weight = x.new_ones(64, 3, 3, 64).permute(0, 3, 1, 2)
    timings = [seconds_of(lambda: torch.conv2d(x, weight, padding=1), int, 1) for _ in range(2)]
    return 2 * weight.numel() * 48 * 48 / min(timings)


def measured(rate: Callable[..., T], typical: T, *args: Any) -> T:
    """Return a measured rate, or a typical one while the GPU has no room for measuring it."""
    try:
        return rate(*args)
    except RuntimeError as error:
        if not is_oom(error) and not is_pinning_refused(error):
            raise
        return typical


@cache
def gpu_flops(
    device: torch.device, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format
) -> float:
    """Return the arithmetic per second of a convolution that is wide enough to fill a GPU."""
    x = torch.empty(1, 192, 64, 64, dtype=dtype, device=device, memory_format=layout).zero_()
    weight = torch.empty(192, 192, 3, 3, dtype=dtype, device=device, memory_format=layout).zero_()
    repeats = 1 if dtype == torch.float64 else 2
    seconds = seconds_of(lambda: torch.conv2d(x, weight, padding=1), _waiting(device), repeats)
    return 2 * weight.numel() * 64 * 64 / seconds


@cache
def suits_channels_last(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether convolutions lose no time in that layout, in which rows are cut for free.

    On older GPUs, float32 convolutions take up to twice as long in it.
    """
    if device.type == "cpu" or dtype == torch.float64:
        return device.type == "cpu"
    last = measured(gpu_flops, 0.0, device, dtype, torch.channels_last)
    return 1.1 * last > measured(gpu_flops, float("inf"), device, dtype)


@cache
def gpu_bandwidth(device: torch.device) -> float:
    """Return the bytes per second that a pointwise kernel reads and writes in all."""
    source = torch.empty(2, 16 * MIB, dtype=torch.uint8, device=device)
    return source.nbytes / seconds_of(lambda: source[0].copy_(source[1]), _waiting(device), 8)


@cache
def launch_seconds(device: torch.device) -> float:
    """Return the host's time for queueing one kernel."""
    x = torch.zeros(8, device=device)
    return seconds_of(lambda: x + x, _waiting(device), 32)


@cache
def pcie_rates(device: torch.device) -> tuple[float, float]:
    """Return the bytes per second of a copy to pinned memory, and of pinning that memory."""
    source = torch.empty(8 * MIB, dtype=torch.uint8, device=device)
    began = time.perf_counter()
    pinned = torch.empty_like(source, device="cpu", pin_memory=True)
    pinning = max(time.perf_counter() - began, 1e-9)
    copying = seconds_of(lambda: pinned.copy_(source, non_blocking=True), _waiting(device), 2)
    # A buffer from PyTorch's cache is pinned at once, which says nothing about a new one.
    return source.nbytes / copying, source.nbytes / max(pinning, copying)


def _waiting(device: torch.device) -> Synchronize:
    return lambda: None if device.type == "cpu" else torch.accelerator.synchronize(device)
