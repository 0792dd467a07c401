"""Checks that the installed PyTorch can work, and writes the command that installs one that can.

The table of builds follows "PyTorch CUDA Support Matrix" in PyTorch's RELEASE.md, and the drivers
follow NVIDIA's "Minor Version Compatibility".
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import NamedTuple

from ..errors import FullresError
from .nvidia_smi import NvidiaGpu, nvidia_gpus


class _Build(NamedTuple):
    tag: str
    oldest_driver: int
    first_release: tuple[int, int]


_TESTED = {"torch": "2.14.1", "torchvision": "0.29.1"}  # also the last release with CUDA 12.6
_COMPANIONS = "torchvision", "torchaudio"  # each works with one version and build of torch
_UP_TO_HOPPER, _BLACKWELL = _Build("cu126", 525, (2, 6)), _Build("cu130", 580, (2, 9))
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_OLDEST_GPU = 5, 0
_INDEX = "https://download.pytorch.org/whl/"


def require_torch() -> None:
    """Import PyTorch and the engine, or raise an error that says what to install."""
    try:
        torch = import_module("torch")
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise _cannot_work("PyTorch is not installed.") from None
        raise _cannot_work(f"PyTorch fails to load: {error}", reinstall=True) from None
    try:
        import_module("..dispatch.pytorch.torch_private", __package__).check_support()
        import_module("..api", __package__)
    except (FullresError, ImportError, AttributeError, TypeError) as error:
        if _release(torch.__version__) == _release(_TESTED["torch"]):
            raise  # another PyTorch would not help
        problem = f"fullres cannot run on PyTorch {torch.__version__}."
        raise _cannot_work(str(error) if isinstance(error, FullresError) else problem) from None


def gpu_problem() -> str | None:
    """Say why PyTorch can use none of the NVIDIA GPUs, and what to do. It does not start CUDA."""
    import torch

    from ..dispatch.pytorch.torch_private import cuda_architectures

    if torch.version.hip or not (gpus := nvidia_gpus()):
        return None
    obstacles = [_obstacle(gpu, torch.version.cuda, cuda_architectures()) for gpu in gpus]
    if not all(obstacles):
        return None
    gpu = _newest(gpus)
    problem = (
        f"PyTorch {torch.__version__} cannot use the {gpu.name}: {obstacles[gpus.index(gpu)]}."
    )
    if not _is_supported(gpu):
        return f"{problem} No PyTorch that fullres runs on supports a GPU this old."
    return f"{problem} {_install_advice(gpu, keep=torch.__version__)}"


def _obstacle(gpu: NvidiaGpu, cuda: str | None, architectures: list[str]) -> str | None:
    if cuda is None:
        return "it was built without CUDA"
    if gpu.capability and architectures and not _has_kernels(architectures, gpu.capability):
        return "it has no kernels for compute capability {}.{}".format(*gpu.capability)
    # A cluster can lend a newer CUDA to an old driver through NVIDIA's compatibility package.
    lent = "compat" in os.environ.get("LD_LIBRARY_PATH", "")
    if gpu.driver_series < _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0) and not lent:
        return f"driver {gpu.driver} is too old for its CUDA {cuda}"
    return None


def _has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Return whether a build runs on a GPU. Only PTX runs beyond its own major version."""
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        built = divmod(int(number), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _newest(gpus: list[NvidiaGpu]) -> NvidiaGpu:
    return max(gpus, key=lambda gpu: gpu.capability or _OLDEST_GPU)


def _is_supported(gpu: NvidiaGpu) -> bool:
    return (gpu.capability or _OLDEST_GPU) >= _OLDEST_GPU


def _cannot_work(problem: str, reinstall: bool = False) -> FullresError:
    gpus = list(filter(_is_supported, nvidia_gpus()))
    return FullresError(
        f"{problem} {_install_advice(_newest(gpus) if gpus else None, None, reinstall)}"
    )


def _install_advice(gpu: NvidiaGpu | None, keep: str | None, reinstall: bool = False) -> str:
    """Say what to install. The installed version `keep` stays if it was built for this GPU too."""
    versions, lead, suffix = _TESTED, "Install one that works", ""
    options = ["--force-reinstall"] if reinstall else []
    if gpu is not None:
        build = _BLACKWELL if (gpu.capability or _OLDEST_GPU) >= (10, 0) else _UP_TO_HOPPER
        if keep and _was_published(keep, build):
            versions = _installed(*_COMPANIONS) | {"torch": _public(keep)}
        if gpu.driver_series < build.oldest_driver:
            lead = f"Update the NVIDIA driver to {build.oldest_driver} or later. Then install"
        # Without the tag, pip would take the installed build for the one that was asked for.
        suffix, options = f"+{build.tag}", [*options, "--index-url", _INDEX + build.tag]
    names = ["torch", *filter(versions.get, _installed(*_COMPANIONS))]
    words = [*_pip(), *(f"{name}=={versions[name]}{suffix}" for name in names), *options]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    return f"{lead}:\n\n    {command}\n"


def _was_published(spelled: str, build: _Build) -> bool:
    is_release = re.fullmatch(r"[\d.]+", _public(spelled)) is not None
    return is_release and build.first_release <= _release(spelled) <= _release(_TESTED["torch"])


def _pip() -> list[str]:
    """Return the words that install into this Python, which need not be the first on PATH."""
    is_first = os.path.dirname(shutil.which("python") or "") == os.path.dirname(sys.executable)
    python = "python" if is_first else sys.executable
    if find_spec("pip") is None and shutil.which("uv"):
        return ["uv", "pip", "install", "--python", sys.executable]
    return [python, "-m", "pip", "install"]


def _installed(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(PackageNotFoundError):
            found[name] = _public(version(name))
    return found


def _public(spelled: str) -> str:
    return spelled.partition("+")[0]


def _release(spelled: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", spelled)[:2])
