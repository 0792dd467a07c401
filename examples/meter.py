"""Prints each step's time, and the peak memory that the operating system or CUDA counted."""

import sys
import time

import psutil
import torch

MIB = 1 << 20


def high_water_mark() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Meter:
    """Make it after the imports and before the model: what is resident by then is not counted."""

    def __init__(self) -> None:
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much of PyTorch
        self.libraries = psutil.Process().memory_info().rss
        self.steps = 0
        self.start()

    def start(self) -> None:
        self.began, self.cpu_began = time.perf_counter(), time.process_time()

    def step(self, *facts: str) -> None:
        self.steps += 1
        self.lap(f"step {self.steps}", *facts)

    def lap(self, *facts: str) -> None:
        seconds, cpu = time.perf_counter() - self.began, time.process_time() - self.cpu_began
        times = f"{seconds:.1f} s ({cpu:.1f} s of CPU)"
        print(*facts, times, sep="  ", flush=True)
        self.start()

    def finish(self) -> None:
        if torch.cuda.is_initialized() and (reserved := torch.cuda.max_memory_reserved()):
            print(f"peak memory {reserved / MIB:.0f} MiB reserved on the GPU")
        else:
            print(
                f"peak memory {(high_water_mark() - self.libraries) / MIB:.0f} MiB, "
                f"besides {self.libraries / MIB:.0f} MiB for Python and its libraries"
            )
