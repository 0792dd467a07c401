"""A budget per rank, on two gloo ranks, however they are started."""

import os
import re
from functools import cache

import pytest
import torch
from harness import CLOSE, engine
from trainers import ddp_program, fsdp_program
from trainers.comparing import HERE, free_port, python, segmenter

import fullres

RUN = ["-m", "fullres", "run", "--budget", "64MiB", "--tile", "512KiB", "--spill-dir", "spill"]
RUN += ["--report", "run.json"]
PROGRAM = HERE / "ddp_program.py"


def torchrun():
    where = [
        "--master-addr",
        "127.0.0.1",
        "--local-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    return ["-m", "torch.distributed.run", "--nproc-per-node", 2, *where]


@cache
def trained_in_one_process():
    """Plain batch norm on the whole batch, so neither DDP nor the reference kernels are trusted."""
    torch.manual_seed(0)
    model = segmenter()
    ddp_program.train(model, slice(None), 1)
    return model.state_dict()


def assert_each_rank_had_a_budget(log):
    reports = re.findall(r"fullres(.*): peak .* of a 64 MiB budget on cpu", log)
    assert sorted(reports) == [", rank 0", ", rank 1"], log
    assert log.count("\n  tiled ") == 2, log


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(lambda: [*RUN, PROGRAM, "spawn"], id="spawn", marks=pytest.mark.heavy),
        pytest.param(
            lambda: [*RUN, PROGRAM, "fork"],
            id="fork",
            marks=[pytest.mark.heavy, pytest.mark.skipif(os.name == "nt", reason="needs fork")],
        ),
        pytest.param(lambda: [*RUN, *torchrun(), PROGRAM], id="torchrun inside"),
        pytest.param(
            lambda: [*torchrun(), *RUN, PROGRAM], id="torchrun outside", marks=pytest.mark.heavy
        ),
    ],
)
def test_ddp_with_synchronised_norms_equals_one_plain_process(command, tmp_path):
    assert_each_rank_had_a_budget(log := python(*command(), cwd=tmp_path).stderr)
    assert re.search(r"\n  spilled +[1-9]", log), log  # the rank with the larger share
    for rank in range(2):
        assert fullres.Report.load(tmp_path / f"run.rank{rank}.json").ops_tiled
        got = torch.load(tmp_path / f"rank{rank}.pt")
        torch.testing.assert_close(got, trained_in_one_process(), **CLOSE)


@pytest.mark.slow
def test_fsdp_under_memory_pressure_equals_one_plain_process(tmp_path):
    side = 100  # Autograd keeps 100 MiB of activations in each rank.
    run = [word for word in RUN if word not in ("--tile", "512KiB")]
    log = python(*torchrun(), *run, HERE / "fsdp_program.py", side, cwd=tmp_path).stderr
    assert_each_rank_had_a_budget(log)
    want = fsdp_program.train(fsdp_program.network(), slice(None), side)
    for rank in range(2):
        report = fullres.Report.load(tmp_path / f"run.rank{rank}.json")
        assert "convolution_backward" in report.ops_tiled
        assert report.peak_bytes <= 64 << 20
        torch.testing.assert_close(torch.load(tmp_path / f"rank{rank}.pt"), want, **CLOSE)


@pytest.mark.heavy
def test_lightning_launches_its_own_ranks(tmp_path):
    def weights():
        return [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]

    python(HERE / "lightning_program.py", cwd=tmp_path)
    want = weights()
    assert_each_rank_had_a_budget(python(*RUN, HERE / "lightning_program.py", cwd=tmp_path).stderr)
    torch.testing.assert_close(weights(), want, **CLOSE)


FAMILY = """
import os, subprocess, sys, torch
from fullres.dispatch.session import Session
steps = torch.optim.SGD([torch.zeros(1)], 1)  # a spawned worker runs this line too
class Budgeted(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, index):
        torch.optim.SGD([torch.zeros(1)], 1)
        return bool(Session.current or torch._C._len_torch_dispatch_stack())
if __name__ == "__main__":
    methods = {"fork", "spawn"} & set(torch.multiprocessing.get_all_start_methods())
    loaders = [torch.utils.data.DataLoader(Budgeted(), None, num_workers=1,
                                           multiprocessing_context=m) for m in methods]
    print(Budgeted()[0], any(budgeted for loader in loaders for budgeted in loader), flush=True)
    light = "import sys, sitecustomize; print('torch' in sys.modules, sitecustomize.whose)"
    subprocess.run([sys.executable, "-c", light], check=True)
"""


@pytest.mark.slow
def test_loader_workers_and_other_children_take_no_budget(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(FAMILY)
    (tmp_path / "sitecustomize.py").write_text("whose = 'the user'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = python(*RUN, "train.py", cwd=tmp_path)
    assert done.stdout == "True False\nFalse the user\n"
    assert done.stderr.count(": peak ") == 1


@pytest.mark.heavy
def test_a_child_that_trains_alone_takes_the_budget(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nweight = torch.ones(1, requires_grad=True)\ntorch.optim.SGD([weight], 1)\n"
        "(weight * torch.ones(10**6)).sum().backward()"
    )
    (tmp_path / "start.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'], check=True)"
    )
    log = python(*RUN, "start.py", cwd=tmp_path).stderr
    assert log.count(": peak ") == 1
    assert "mul" in log


@pytest.mark.heavy
@pytest.mark.slow
def test_a_childs_report_names_its_failure(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.optim.SGD([torch.ones(1)], 1)\n1 / 0")
    (tmp_path / "start.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])"
    )
    python(*RUN, "start.py", cwd=tmp_path)
    (path,) = tmp_path.glob("run.pid*.json")
    assert fullres.Report.load(path).failure == "ZeroDivisionError: division by zero"


def test_ranks_share_what_is_free(monkeypatch):
    monkeypatch.setattr("fullres.devices.cpu.ProcessProbe.spare", lambda self: 4000 << 20)
    limits = []
    for ranks in ("1", "4"):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        with fullres.budget(device="cpu"):
            limits.append(engine().pool.limit >> 20)
    assert limits[0] - limits[1] == pytest.approx(3000, abs=20)
