"""What happens when the spill folder is full, gone, shared or damaged."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from harness import engine, finish_spilling, tiled

import fullres

posix = pytest.mark.skipif(os.name != "posix", reason="Windows keeps an open file's name")
WAITING = """
import sys, torch, fullres
with fullres.budget("48MiB", device="cpu", spill_dir=sys.argv[1]) as run:
    y = torch.rand(30_000_000, generator=torch.Generator().manual_seed(7))
    print(run.report().spilled_bytes, y.sum(dtype=torch.float64).item(), flush=True)
    input()
    print(y.sum(dtype=torch.float64).item(), flush=True)
    input()
"""


def spilled_tensor():
    y = torch.rand(120, 120, dtype=torch.float64)
    y.sum()
    assert engine().pool.spilled
    return y


def spills_and_reads_back():
    torch.manual_seed(3)
    want = torch.rand(120, 120, dtype=torch.float64)
    torch.manual_seed(3)
    return torch.equal(spilled_tensor(), want)


def test_the_disk_limit_is_named(tmp_path):
    with pytest.raises(fullres.SpillError, match=r"needs at least \d.*disk_limit") as caught:  # noqa: SIM117
        with tiled(4096, room=0, disk_limit="16KiB", spill_dir=tmp_path):
            spilled_tensor()
    assert str(tmp_path) in str(caught.value)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_reaches_the_users_thread(monkeypatch):
    with pytest.raises(fullres.SpillError, match=os.strerror(errno.ENOSPC)):  # noqa: PT012, SIM117
        with tiled(4096, room=0):
            full = open("/dev/full", "r+b", buffering=0)  # noqa: SIM115
            monkeypatch.setattr(engine().backend.folder, "new_file", lambda: full)
            spilled_tensor()


@posix
def test_nothing_is_lost_while_the_file_cannot_grow():
    import resource

    limits, x = resource.getrlimit(resource.RLIMIT_FSIZE), torch.rand(200, 200)
    want = x.clone()
    with tiled(4096, room=0):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            with pytest.raises(fullres.SpillError, match=os.strerror(errno.EFBIG)):  # noqa: PT012
                (x * 2).sum()
                finish_spilling()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert spills_and_reads_back()
    assert torch.equal(x, want)


def test_a_folder_that_vanishes_before_the_first_spill_is_made_again(tmp_path):
    budget = fullres.budget("1GiB", spill_dir=tmp_path / "spill")
    (tmp_path / "spill").rmdir()
    budget._settings.folder.new_file().close()
    assert (tmp_path / "spill").is_dir()


def test_a_folder_that_cannot_come_back_is_named(tmp_path):
    folder = tmp_path / "drive" / "spill"
    with pytest.raises(fullres.SpillError, match="--spill-dir") as caught:  # noqa: PT012, SIM117
        with tiled(4096, room=0, spill_dir=folder):
            shutil.rmtree(folder.parent)
            folder.parent.touch()
            spilled_tensor()
    assert str(folder) in str(caught.value)


@posix
def test_removing_the_folder_in_mid_run_loses_nothing(tmp_path):
    with tiled(4096, room=0, spill_dir=tmp_path / "spill é"):
        y = spilled_tensor()
        total = y.sum().item()
        (tmp_path / "spill é").rmdir()
        assert spills_and_reads_back()
        assert y.sum().item() == pytest.approx(total, rel=1e-12)


@pytest.mark.parametrize("damage", ["checksum", "cut short"])
def test_a_damaged_block_never_becomes_a_number(damage):
    with tiled(4096, room=0):
        y, disk = spilled_tensor(), engine().backend.disk
        finish_spilling()
        if damage == "checksum":
            for offset in range(0, disk.extents.size, 4096):
                disk._file.raw.seek(offset)
                disk._file.raw.write(b"\x55")
        else:
            disk._file.raw.truncate(0)
        with pytest.raises(fullres.SpillError, match=damage):
            y.amax()
        del y


def test_the_file_is_private_and_nothing_stays(tmp_path):
    before = set(threading.enumerate())  # The decoders of `imread` belong to the process.
    with tiled(4096, room=0, spill_dir=tmp_path):
        spilled_tensor()
        if os.name == "posix":
            assert os.fstat(engine().backend.disk._file.raw.fileno()).st_mode & 0o077 == 0
    assert os.listdir(tmp_path) == []
    assert not [each for each in set(threading.enumerate()) - before if "fullres" in each.name]


@pytest.mark.slow
def test_two_runs_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WAITING, tmp_path], **pipes) as other:
        spilled, total = other.stdout.readline().split()
        assert int(spilled) > 60 << 20
        with tiled(4096, room=0, spill_dir=tmp_path):
            assert spills_and_reads_back()
        print(file=other.stdin, flush=True)
        assert float(other.stdout.readline()) == pytest.approx(float(total), rel=1e-12)
        other.kill()
    assert os.listdir(tmp_path) == []


def test_a_folder_in_memory_is_noticed():
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    if kinds.get("/dev/shm") != "tmpfs":
        pytest.skip("needs a folder that is kept in memory")
    with pytest.warns(UserWarning, match="kept in memory") as caught:  # noqa: SIM117
        with tiled(4096, room=0, spill_dir="/dev/shm"):
            spilled_tensor()
    assert len(caught) == 1
