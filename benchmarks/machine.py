"""The hardware and the versions that a figure belongs to."""

import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import fullres
from fullres.sizes import format_size


def describe():
    memory = format_size(psutil.virtual_memory().total)
    return (
        f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} thread(s), {memory} of RAM, "
        f"{platform.system()}; Python {platform.python_version()}, PyTorch {torch.__version__}, "
        f"fullres {fullres.__version__}"
    )


def probe_gpu(trial):
    """Describe the GPU, in `trial.perform`: a context in the parent would take each side's VRAM."""
    free, total = torch.cuda.mem_get_info(trial.device)
    return {
        "name": torch.cuda.get_device_name(trial.device),
        "capability": torch.cuda.get_device_capability(trial.device),
        "cuda": torch.version.cuda or torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
        "total_bytes": total,
        "free_bytes": free,
    }


def _processor():
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
