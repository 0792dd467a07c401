import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from fullres import Report, SpillError, estimate
from fullres.cli import main
from fullres.memory.tiers.spill_dir import SpillDir
from fullres.sizes import GIB, Size
from fullres.tools.doctor import benchmark, disk, machine, step, tensorflow_check
from fullres.tools.doctor.finding import Finding
from fullres.tools.doctor.networks import NETWORKS

HEALTHY = Report("cpu", 100, 90, 50, 50, 1.0, {"convolution": 7}, ())


def problems(findings):
    return [finding.subject.strip() for finding in findings if finding.is_problem]


@pytest.fixture
def no_tensorflow(monkeypatch):
    monkeypatch.setattr(tensorflow_check, "find_spec", lambda name: None)


def mount(monkeypatch, path, kind):
    partition = SimpleNamespace(mountpoint=str(path.resolve()), fstype=kind)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [partition])


@pytest.mark.heavy
@pytest.mark.slow
def test_a_healthy_machine(device):
    # In a process of its own, since the tensors that other tests leave count against a budget.
    command = [sys.executable, "-m", "fullres", "doctor", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for subject in ("host memory", "disk write", "page cache", "tiled", "spilled", "gradients"):
        assert subject in done.stdout
    assert ("to the device" in done.stdout) == (device == "cuda")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"ops_tiled": {}}, ["tiled"]),
        ({"spilled_bytes": 0}, ["spilled"]),
        ({"fetched_bytes": 0}, ["spilled"]),
        ({"peak_bytes": 101}, ["peak"]),
    ],
)
def test_the_step_must_tile_spill_and_fit(change, expected):
    assert problems(step.judge_report(replace(HEALTHY, **change))) == expected


@pytest.mark.parametrize(
    ("error", "expected"), [(1e-13, []), (1e-6, ["gradients"]), (float("nan"), ["gradients"])]
)
def test_the_step_must_be_exact(error, expected):
    found = step.judge_values({"gradients": [3.0, 4.0 + error]}, {"gradients": [3.0, 4.0]})
    assert problems(found) == expected


def test_a_full_disk_is_a_problem(tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, "ext4")
    last = list(disk.examine(SpillDir(tmp_path, Size(nbytes=1000))))[-1]
    assert last.is_problem
    assert "too little space" in last.text


@pytest.mark.usefixtures("no_tensorflow")
def test_every_problem_is_reported(tmp_path, monkeypatch, capsys):
    def damaged(device, spill_dir):
        raise SpillError("its checksum has changed")

    mount(monkeypatch, tmp_path, "tmpfs")
    monkeypatch.setattr(step, "examine", damaged)
    assert main.main(["doctor", "--device", "cpu", "--spill-dir", str(tmp_path)]) == 1
    out = capsys.readouterr().out
    assert "PROBLEM: this folder is kept in memory" in out
    assert "PROBLEM: SpillError: its checksum has changed" in out
    assert out.endswith("Found 2 problems.\n")


BRIEF = """
import sys
from fullres.cli.main import main
from fullres.tools.doctor import benchmark, disk, step, tensorflow_check
benchmark.NETWORKS = {"unet": benchmark.NETWORKS["unet"]}
benchmark._STEPS, benchmark._SHARES = 2, [0.5]
benchmark._ON_CPU, benchmark._ON_GPU = 160 << 20, 400 << 20
step.examine = disk.examine = tensorflow_check.examine = lambda *arguments: []
sys.exit(main(["doctor", "--json", "--device", sys.argv[1]]))
"""


@pytest.mark.slow
def test_json_holds_exactness_and_the_ratio_to_plain(device):
    done = subprocess.run([sys.executable, "-c", BRIEF, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    data = json.loads(done.stdout)
    assert (data["format"], data["problems"]) == (1, [])
    assert data["machine"]["torch"] == torch.__version__
    assert device == "cpu" or {"gpu", "driver"} <= data["machine"].keys()
    unet = data["networks"]["unet"]
    assert (unet["verify"]["verdict"], unet["verify"]["dtype"]) == ("same", "float64")
    roomy, half = unet["budgets"]
    assert (roomy["ops_tiled"], roomy["swapped_bytes"]) == (0, 0)
    assert half["peak_bytes"] <= half["budget_bytes"] <= unet["plain_peak_bytes"] // 2
    assert half["float32_difference"] < 1e-2
    assert half["ratio_to_plain"] > 0


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_holds_about_what_its_input_was_chosen_for(name):
    network = NETWORKS[name]
    model, shape = network.build(), network.shape(2 * GIB)
    found = estimate(lambda: model(torch.rand(shape)).square().mean())
    assert found.peak_bytes == pytest.approx(2 * GIB, rel=0.3)


@pytest.mark.parametrize(
    ("peak", "error", "is_problem"),
    [(90, 1e-3, False), (101, 0, True), (90, 2, True), (90, float("nan"), True)],
)
def test_a_timed_step_must_fit_and_agree(peak, error, is_problem):
    plain, rows = benchmark._Timing(9.0, 2.0, torch.tensor([3.0, 4.0])), []
    timing = benchmark._Timing(5.0, 3.0, torch.tensor([3.0, 4.0 + error]))
    found = benchmark._judge(replace(HEALTHY, peak_bytes=peak), timing, plain, rows)
    assert found.is_problem is is_problem
    assert (rows[0]["ratio_to_plain"], rows[0]["first_step_ratio_to_plain"]) == (1.5, 2.5)


@pytest.mark.usefixtures("no_tensorflow")
def test_json_stays_json_and_an_unusable_gpu_is_a_problem(monkeypatch, capsys):
    broken = Finding("loss", "nan", is_problem=True, facts={"loss_difference": float("nan")})
    monkeypatch.setattr(machine, "gpu_problem", lambda: "Install another build.")
    monkeypatch.setattr(step, "examine", lambda *arguments: [broken])
    for check in (disk, benchmark):
        monkeypatch.setattr(check, "examine", lambda *arguments: [])
    assert main.main(["doctor", "--json"]) == 1
    data = json.loads(capsys.readouterr().out)
    assert (data["device"], data["training_step"]) == ("cpu", {"loss_difference": None})
    assert data["problems"] == ["PyTorch: Install another build.", "loss: nan"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__version__ = '1.15.5'", "Install TensorFlow 2.10 or later"),
        ("raise ImportError('DLL load failed')", "DLL load failed"),
    ],
)
def test_a_tensorflow_that_cannot_be_served(source, words, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    (finding,) = tensorflow_check.examine(torch.device("cpu"))
    assert finding.is_problem
    assert words in finding.text


@pytest.mark.parametrize(
    ("ops", "difference", "is_problem"), [(9, 1e-15, False), (0, 0.0, True), (9, 1e-6, True)]
)
def test_tensorflows_step_must_tile_and_be_exact(ops, difference, is_problem):
    facts = {"version": "2.10.1", "ops_tiled": ops, "difference": difference}
    assert tensorflow_check.judge(facts, torch.device("cpu")).is_problem is is_problem


def test_an_unknown_device_is_bad_input(capsys):
    assert main.main(["doctor", "--device", "abacus"]) == 2
    assert "abacus" in capsys.readouterr().err
