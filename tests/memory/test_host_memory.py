"""A cgroup's limit bounds "auto". Each test lays out the files that Linux would show."""

import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fresh_process import linux

import fullres
from fullres.memory import host_memory as module
from fullres.memory.host_memory import host_memory
from fullres.sizes import GIB, KIB, MIB

MACHINE = 64 * GIB, 50 * GIB
UNLIMITED = 9223372036854771712


@pytest.fixture
def system(tmp_path, monkeypatch):
    machine = SimpleNamespace(total=MACHINE[0], available=MACHINE[1])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(module, "PROC", tmp_path)

    def lay_out(membership, mount, groups, root="/"):
        mountpoint = (tmp_path / "c group").as_posix().replace(" ", r"\040")
        (tmp_path / "cgroup").write_text(membership + "\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"35 22 0:30 {root} {mountpoint} rw,nosuid shared:9 - {mount}\n"
        )
        for path, files in groups.items():
            (folder := tmp_path / "c group" / path).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (folder / f"memory.{name}").write_text(f"{text}\n")

    return lay_out


def v2(limit="max", high="max", used=GIB, cache=0):
    stat = f"anon 5\ninactive_file {cache}\nactive_file {cache}\nfile_mapped {cache // 2}"
    return {"max": limit, "high": high, "current": used, "stat": stat}


def v1(limit, used=GIB, cache=0):
    stat = f"inactive_file 1\nhierarchical_memory_limit {limit}\ntotal_inactive_file {cache}"
    return {"usage_in_bytes": used, "stat": stat}


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,memory"
CASES = {
    "Docker": (("0::/", V2, {"": v2(4 * GIB)}), (4, 3)),
    "page cache": (("0::/", V2, {"": v2(4 * GIB, used=4 * GIB, cache=2 * GIB)}), (4, 3)),
    "throttled": (("0::/", V2, {"": v2(8 * GIB, high=2 * GIB)}), (2, 1)),
    "over its limit": (("0::/", V2, {"": v2(high=2 * GIB, used=3 * GIB)}), (2, 0)),
    "Slurm limits the job and not its task": (
        ("0::/job/task", V2, {"job": v2(16 * GIB, used=6 * GIB), "job/task": v2()}),
        (16, 10),
    ),
    "no limit": (("0::/user", V2, {"user": v2()}), (64, 50)),
    "no memory controller": (("0::/user", V2, {"user": {}}), (64, 50)),
    "version 1": (
        (
            "5:cpu:/x\n4:memory:/job\n0::/",
            V1,
            {"": v1(UNLIMITED), "job": v1(8 * GIB, 3 * GIB, GIB)},
        ),
        (8, 6),
    ),
    "version 1 in Docker": (("4:memory:/docker/a", V1, {"": v1(2 * GIB)}, "/docker/a"), (2, 1)),
    "version 1 without a limit": (("4:memory:/", V1, {"": v1(UNLIMITED)}), (64, 50)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(system, case):
    files, (total, available) = CASES[case]
    system(*files)
    assert host_memory() == (total * GIB, available * GIB)


def test_a_system_without_cgroups(system):
    assert host_memory() == MACHINE


def test_auto_and_percentages_stay_inside_the_group(system):
    system("0::/", V2, {"": v2(3 * GIB)})
    with fullres.budget("50%", device="cpu") as half:
        pass
    with fullres.budget(device="cpu") as auto:
        pass
    assert half.report().budget_bytes == 1536 * MIB
    # Tensors that other tests have left alive are in the group's usage, and in the budget too.
    assert GIB < auto.report().budget_bytes - auto.report().peak_bytes <= 1537 * MIB


TRAINING = """
import torch
from torch import nn
layers = [layer for _ in range(6) for layer in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.GELU())]
model = nn.Sequential(nn.Conv2d(3, 8, 3), *layers)
optimizer = torch.optim.Adam(model.parameters())
for image in torch.utils.data.DataLoader(torch.rand(2, 3, 1600, 1600), num_workers=1):
    optimizer.zero_grad()
    model(image).square().mean().backward()
    optimizer.step()
"""


def anonymous_bytes(process):
    """Return what a cgroup cannot take back from a process and its workers."""
    total = 0
    with suppress(psutil.Error, OSError):
        for each in (process, *process.children(recursive=True)):
            text = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))) * KIB
    return total


@linux
@pytest.mark.heavy
def test_run_without_flags_stays_inside_the_group(system, tmp_path):
    """This test does the kernel's part: it keeps the group's usage up to date."""
    limit, peak = GIB, 0
    system("0::/", V2, {"": v2(limit, used=0)})
    (tmp_path / "train.py").write_text(TRAINING)
    start = (
        "import pathlib, runpy, fullres.memory.host_memory as m; m.PROC = pathlib.Path.cwd();"
        "runpy.run_module('fullres', run_name='__main__')"
    )
    command = [sys.executable, "-c", start, "run", "--report", "report.json", "train.py"]
    with psutil.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None:
            peak = max(peak, used := anonymous_bytes(process))
            (tmp_path / "next").write_text(str(used))
            (tmp_path / "next").replace(tmp_path / "c group" / "memory.current")
            time.sleep(0.02)
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == 0
    assert limit // 4 < peak < limit < report["plain_peak_bytes"]
