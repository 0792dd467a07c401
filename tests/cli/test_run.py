"""`fullres run` as a whole. Each run imports PyTorch, so there are few."""

import json
import subprocess
import sys

import pytest

import fullres

TRAIN = """
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch
assert not torch.cuda.is_initialized()
torch.manual_seed(0)
conv = torch.nn.Conv2d(3, 8, 3).double()
conv(torch.rand(1, 3, 96, 96, dtype=torch.float64)).relu().square().mean().backward()
print(conv.weight.grad.flatten().tolist())
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *words):
        (tmp_path / "train.py").write_text(source)
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_training_is_tiled_and_gives_the_same_gradients(run):
    plain = run(TRAIN, "train.py", "4")
    options = ["--budget", "256MiB", "--tile", "64KiB", "--device", "cpu", "--spill-dir", "spill"]
    budgeted = run(TRAIN, "-m", "fullres", "run", *options, "train.py", "4")
    assert budgeted.returncode == plain.returncode == 4, budgeted.stderr
    assert json.loads(budgeted.stdout) == pytest.approx(json.loads(plain.stdout), rel=1e-10)
    assert "of a 256 MiB budget on cpu" in budgeted.stderr
    assert "convolution" in budgeted.stderr
    assert "\x1b" not in budgeted.stderr


def test_the_report_follows_a_traceback(run, tmp_path):
    plain = run("1 / 0", "train.py")
    budgeted = run("1 / 0", "-m", "fullres", "run", "--report", "r.html", "train.py")
    assert "ZeroDivisionError: division by zero" in (tmp_path / "r.html").read_text("utf-8")
    assert (budgeted.returncode, budgeted.stdout) == (1, "")
    assert budgeted.stderr.startswith(plain.stderr + "fullres: no work reached a device")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "message"), [("--device=abacus", "Unknown device"), ("--budget=4", "at least")]
)
def test_what_only_the_engine_can_refuse_is_one_line(run, option, message):
    done = run("print('ran')", "-m", "fullres", "run", option, "train.py")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert message in line


def test_a_bad_report_name_stops_the_run_before_it_starts(run):
    done = run("print('ran')", "-m", "fullres", "run", "--report", "train.py/r.html", "train.py")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert "Cannot write the report" in line


def test_ctrl_c_leaves_a_report_where_it_was_asked_for(run, tmp_path):
    source = "import os, signal, torch\nos.chdir('out')\ntorch.ones(1 << 20).sum()\n"
    source += "signal.raise_signal(signal.SIGINT)"
    options = ["--device", "cpu", "--report", "out/r.json"]
    done = run(source, "-m", "fullres", "run", *options, "train.py")
    report = fullres.Report.load(tmp_path / "out" / "r.json")
    assert done.returncode not in (0, 1)
    assert (report.program, report.failure) == ("train.py", "Interrupted by Ctrl-C.")
    assert report.plain_peak_bytes == 4 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGTERM to catch")
def test_sigterm_writes_the_report_and_still_ends_the_program(run, tmp_path):
    ending = (
        "import signal, time\n"
        "assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL  # or Lightning would call it\n"
        "signal.raise_signal(signal.SIGTERM), time.sleep(60)\n"
    )
    program = TRAIN.replace("sys.exit(int(sys.argv[1]))", ending)
    done = run(program, "-m", "fullres", "run", "--report", "r.json", "train.py")
    assert done.returncode == -15, done.stderr
    report = json.loads((tmp_path / "r.json").read_text("utf-8"))
    assert (report["failure"], report["backward_passes"]) == ("Ended by SIGTERM.", 1)
