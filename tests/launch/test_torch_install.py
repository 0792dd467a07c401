"""The install command, for machines that a made-up nvidia-smi and made-up builds stand for."""

import json
import os
import subprocess
import sys

import pytest
import torch

from fullres.cli import main
from fullres.dispatch.pytorch import torch_private
from fullres.launch import nvidia_smi, torch_install
from fullres.launch.nvidia_smi import NvidiaGpu

PASCAL = NvidiaGpu("NVIDIA GeForce GTX 1050 Ti", "560.94", (6, 1))
ADA = NvidiaGpu("NVIDIA GeForce RTX 4060", "581.29", (8, 9))
BLACKWELL = NvidiaGpu("NVIDIA GeForce RTX 5060", "581.29", (12, 0))
CUDA_12 = "12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
NO_CUDA = None, ""


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, release, build, **companions):
        monkeypatch.setattr(torch_install, "nvidia_gpus", lambda: gpus)
        monkeypatch.setattr(torch_install, "_installed", lambda *names: companions)
        monkeypatch.setattr(torch_private, "cuda_architectures", build[1].split)
        monkeypatch.setattr(torch.version, "cuda", build[0])
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch, "__version__", release)

    torch_install.require_torch()  # so that nothing is imported under a made-up version
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("gpu", "release", "build", "cause", "wanted"),
    [
        (PASCAL, "2.12.0+cu130", CUDA_13, "capability 6.1", "2.12.0+cu126"),
        (PASCAL, "2.15.0", CUDA_13, "capability 6.1", "2.14.1+cu126"),
        (PASCAL, "2.13.0.dev20260401+cu130", CUDA_13, "capability 6.1", "2.14.1+cu126"),
        (ADA, "2.11.0+cpu", NO_CUDA, "without CUDA", "2.11.0+cu126"),
        (ADA._replace(driver="551.23"), "2.11.0", CUDA_13, "551.23 is too old", "2.11.0+cu126"),
        (ADA._replace(driver="472.12"), "2.11.0", CUDA_12, "driver to 525", "2.11.0+cu126"),
        (BLACKWELL, "2.10.0+cu126", CUDA_12, "capability 12.0", "2.10.0+cu130"),
        (BLACKWELL, "2.7.1+cu126", CUDA_12, "capability 12.0", "2.14.1+cu130"),
    ],
)
def test_a_build_that_cannot_use_the_gpu(machine, gpu, release, build, cause, wanted):
    machine([gpu], release, build)
    problem = torch_install.gpu_problem()
    assert gpu.name in problem
    assert cause in problem
    index = f"https://download.pytorch.org/whl/{wanted.partition('+')[2]}"
    assert problem.split()[-3:] == [f"torch=={wanted}", "--index-url", index]


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ([], NO_CUDA),
        ([PASCAL], CUDA_12),
        ([ADA], CUDA_13),
        ([PASCAL, ADA], CUDA_13),
        ([BLACKWELL], ("12.6", "sm_86 compute_90")),
        ([ADA._replace(capability=None)], CUDA_13),
    ],
)
def test_a_build_that_can(machine, gpus, build):
    machine(gpus, "2.12.0", build)
    assert torch_install.gpu_problem() is None


def test_a_gpu_that_no_build_supports_gets_no_command(machine):
    machine([NvidiaGpu("Tesla K80", "470.82", (3, 7))], "2.12.0", CUDA_12)
    assert torch_install.gpu_problem().endswith("a GPU this old.")


@pytest.mark.parametrize(("release", "vision"), [("2.12.0", "0.27.0"), ("2.15.0", "0.29.1")])
def test_torchvision_is_replaced_with_its_torch(machine, release, vision):
    machine([PASCAL], release, CUDA_13, torchvision="0.27.0")
    assert f" torchvision=={vision}+cu126 " in torch_install.gpu_problem()


def test_run_refuses_a_named_gpu_and_only_warns_otherwise(machine, tmp_path, capsys):
    from fullres.cli.run import _check_gpu

    machine([PASCAL], "2.12.0", CUDA_13)
    (tmp_path / "train.py").touch()
    assert main.main(["run", "--device", "cuda", str(tmp_path / "train.py")]) == 2
    assert "torch==2.12.0+cu126" in capsys.readouterr().err
    _check_gpu(None)
    assert "torch==2.12.0+cu126" in capsys.readouterr().err
    _check_gpu("cpu")
    assert capsys.readouterr().err == ""


def test_reading_the_architectures_does_not_start_cuda():
    was_started = torch.cuda.is_initialized()
    assert bool(torch_private.cuda_architectures()) == bool(torch.version.cuda or torch.version.hip)
    assert torch.cuda.is_initialized() == was_started


@pytest.mark.skipif(os.name == "nt", reason="needs a shell script")
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 'NVIDIA GeForce GTX 1050 Ti, 560.94, 6.1'", [PASCAL]),
        (
            "case $1 in *compute_cap) exit 2;; esac; echo 'Tesla K80, 470.82.01'",
            [NvidiaGpu("Tesla K80", "470.82.01", None)],
        ),
        ("echo 'Failed to initialize NVML, sorry'", []),
        ("exit 9", []),
    ],
)
def test_asking_the_driver(tmp_path, monkeypatch, script, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia_smi.nvidia_gpus() == expected


ABSENT = "raise ModuleNotFoundError('no torch', name='torch')"


@pytest.mark.parametrize(
    ("command", "source", "cause"),
    [
        ("run train.py", ABSENT, "not installed"),
        ("run train.py", "raise OSError('[WinError 126] c10.dll')", "--force-reinstall"),
        ("run train.py", "__version__ = '1.13.1'", "cannot run on PyTorch 1.13.1"),
        ("estimate train.py", ABSENT, "not installed"),
        ("verify train.py", ABSENT, "not installed"),
        ("doctor --json", "__version__ = '1.13.1'", "cannot run on PyTorch 1.13.1"),
    ],
)
def test_a_pytorch_that_cannot_work(tmp_path, command, source, cause):
    (tmp_path / "torch.py").write_text(source)  # `python -m` finds this one first
    (tmp_path / "train.py").write_text("print('ran')")
    words = [sys.executable, "-m", "fullres", *command.split()]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert cause in done.stderr
    assert " torch==2.14.1" in done.stderr
    assert "Traceback" not in done.stderr
    if command.startswith("doctor"):
        assert (done.returncode, len(json.loads(done.stdout)["problems"])) == (1, 1)
    else:
        assert (done.returncode, done.stdout) == (2, "")
