"""Runs one of the demo's trainings in its own process, since a process has only one peak."""

import math
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ...errors import CLOSED_PIPE

CROP = 128
"""The side of the corner on which float64 gradients are compared."""
EXACT = 1e-8
"""The largest relative difference that rounding explains in float64."""


@dataclass(frozen=True)
class DemoJob:
    pixels: Path
    steps: int
    device: str | None
    budget: str | None
    """It is None for plain PyTorch."""
    spill_dir: str | None


@dataclass(frozen=True)
class DemoResult:
    device: str
    peak_bytes: int
    seconds: list[float]
    losses: list[float]
    gradient: list[float]
    """It is that of the first step, when both runs still have the same weights."""
    rounding: float | None = None
    """How far the plain run's gradient moves when the same sums are taken in another order."""
    float64_difference: float | None = None
    """Only the run under a budget sets this and the fields below."""
    budget_bytes: int = 0
    spilled_bytes: int = 0
    recomputed_bytes: int = 0
    ops_tiled: int = 0


@dataclass(frozen=True)
class Crash:
    reason: str
    is_bad_input: bool = False


def perform(job: DemoJob) -> DemoResult | Crash:
    order, answer = job.pixels.with_name("job.pickle"), job.pixels.with_name("answer.pickle")
    order.write_bytes(pickle.dumps(job))
    answer.unlink(missing_ok=True)
    command = [sys.executable, "-m", f"{__package__}.worker", str(order), str(answer)]
    status = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    if status == 0:
        return pickle.loads(answer.read_bytes())
    if status == CLOSED_PIPE:
        raise BrokenPipeError
    if status == -9:
        return Crash("the system killed it, as it does when memory runs out")
    return Crash(f"its process ended with status {status}")


def relative_difference(gradient: list[float], reference: list[float]) -> float:
    """Return |gradient - reference| / |reference|, over all weights at once."""
    return math.dist(gradient, reference) / (math.hypot(*reference) or 1)
