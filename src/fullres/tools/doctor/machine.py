"""Checks the versions, the device, free memory, and the speed of PCIe copies."""

import platform
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from ...devices.registry import is_host, parse_device
from ...launch.nvidia_smi import nvidia_gpus
from ...launch.torch_install import gpu_problem
from ...memory.host_memory import host_memory
from ...sizes import MIB, format_size
from ...version import __version__
from .finding import Finding

_COPY_BYTES = 64 * MIB
_COPIES = 5


def choose_device(named: str | None) -> tuple[torch.device, str | None]:
    """Return the device to check, and the reason if that is the CPU in place of a GPU."""
    if named != "cpu" and (problem := gpu_problem()):
        return parse_device("cpu"), problem
    return parse_device(named or ("cuda" if torch.cuda.is_available() else "cpu")), None


def examine(device: torch.device, unusable_gpu: str | None) -> Iterator[Finding]:
    versions = {
        "fullres": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    text = "fullres {fullres}, PyTorch {torch}, Python {python}, {system}".format_map(versions)
    yield Finding("versions", text, facts=versions)
    if gpus := nvidia_gpus():
        names, driver = [gpu.name for gpu in gpus], gpus[0].driver
        text = f"NVIDIA {driver}, for {', '.join(names)}"
        yield Finding("driver", text, facts={"driver": driver, "nvidia_gpus": names})
    elif not is_host(device):
        yield Finding("driver", "unknown: nvidia-smi gave no answer", facts={"driver": None})
    if unusable_gpu:
        yield Finding("PyTorch", unusable_gpu, is_problem=True)
    if is_host(device):
        threads = torch.get_num_threads()
        text = f"cpu, {threads} thread(s){_about_gpus()}"
        yield Finding("device", text, facts={"threads": threads})
    else:
        yield from _gpu(device)
    host = host_memory()
    yield Finding(
        "host memory",
        f"{format_size(host.available)} free of {format_size(host.total)}",
        facts={"host_bytes": host.total, "host_free_bytes": host.available},
    )
    if not is_host(device):
        yield _transfers(device)


def _gpu(device: torch.device) -> Iterator[Finding]:
    hip = torch.version.hip
    facts = {
        "gpu": torch.cuda.get_device_name(device),
        "capability": "{}.{}".format(*torch.cuda.get_device_capability(device)),
        "runtime": f"ROCm {hip}" if hip else f"CUDA {torch.version.cuda}",
        "cudnn": torch.backends.cudnn.version(),
    }
    yield Finding("device", f"{device}, {facts['gpu']}, {facts['runtime']}", facts=facts)
    free, total = torch.cuda.mem_get_info(device)
    yield Finding(
        "device memory",
        f"{format_size(free)} free of {format_size(total)}",
        facts={"gpu_bytes": total, "gpu_free_bytes": free},
    )


def _about_gpus() -> str:
    if torch.cuda.is_available():
        return ""
    if torch.version.cuda or torch.version.hip:
        return "; PyTorch sees no GPU"
    return "; this PyTorch was built without CUDA"


def _transfers(device: torch.device) -> Finding:
    try:
        host, kind = torch.zeros(_COPY_BYTES, dtype=torch.uint8, pin_memory=True), "pinned"
    except RuntimeError:  # a budget goes on with pageable memory too
        host, kind = torch.zeros(_COPY_BYTES, dtype=torch.uint8), "pageable, as pinning failed"
    gpu = torch.empty_like(host, device=device)
    up, down = _copy_rate(gpu, host, device), _copy_rate(host, gpu, device)
    return Finding(
        "transfers",
        f"{format_size(up)}/s to the device, {format_size(down)}/s back ({kind})",
        facts={
            "to_gpu_bytes_per_second": round(up),
            "from_gpu_bytes_per_second": round(down),
            "pinned": host.is_pinned(),
        },
    )


def _copy_rate(destination: Tensor, source: Tensor, device: torch.device) -> float:
    """Return the best rate of several copies, since an idle link takes a moment to speed up."""
    fastest = float("inf")
    for _ in range(_COPIES):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        destination.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)
        fastest = min(fastest, time.perf_counter() - began)
    return source.nbytes / fastest
