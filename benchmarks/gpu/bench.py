"""What every part of a run shares: the GPU, the size of the inputs and the deadline."""

import time
from dataclasses import dataclass

from fullres.sizes import GIB

from ..trial import OutOfTime, Trial, perform
from ..workloads import LARGE

_CONTEXT_GB = 0.6  # of a GPU's VRAM, which the driver takes
_SETTLING = 7  # steps, in which fullres pins memory and tries how much to tile
_LONGEST_JOB = 0.25  # of the run's time


@dataclass(frozen=True)
class Bench:
    device: str
    scale: float
    """The inputs' pixels and the budgets, as a share of those in the manual."""
    has_values: bool
    """False on a simulated GPU that computes only shapes and times."""
    seconds: float
    began: float
    spill_dir: str | None = None

    @property
    def patience(self):
        """The seconds that one job may take."""
        return _LONGEST_JOB * self.seconds

    def run(self, measure, trial):
        """Return `measure(trial)` from a new process. Raise `OutOfTime` at the run's deadline."""
        left = self.began + self.seconds - time.monotonic()
        try:
            return perform(measure, trial, min(left, self.patience))
        except OutOfTime:
            if left <= self.patience:
                raise
            return {"failure": f"did not finish in {self.patience:.0f} s", "error": True}

    def trial(self, name, gpu_gb=None):
        """Return a workload's trial, in the budget of a GPU of that size or without fullres."""
        workload = LARGE[name]
        batch, channels, *sides = workload.shapes["card"]
        factor, stride = self.scale ** (1 / len(sides)), workload.stride
        sides = [max(2, round(factor * side / stride)) * stride for side in sides]
        return Trial(
            name,
            (batch, channels, *sides),
            device=self.device,
            steps=4,
            settling=_SETTLING if gpu_gb else 0,
            budget=gpu_gb and round(self.scale * (gpu_gb - _CONTEXT_GB) * GIB),
            spill_dir=self.spill_dir,
        )
