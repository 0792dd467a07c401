"""Errors arrive at the user's line, say what to do, and leave the process usable."""

import _thread
import errno
import os
import random
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, engine, finish_spilling, is_hollow, randn, tiled
from torch import nn

import fullres
from fullres.schedule.stage import Stage


def test_an_op_that_cannot_fit_names_itself_and_a_budget_that_does():
    def work():
        return torch.ones(8_000_000).neg().sort().values[0].item()

    with fullres.budget("64MiB", device="cpu"):
        with pytest.raises(fullres.BudgetError, match="out of memory") as caught:
            work()
        assert torch.ones(50_000_000).sum(dtype=torch.float64) == 50_000_000
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert re.search(
        rf"`sort` at .*test_failures.py:{work.__code__.co_firstlineno + 1}", str(caught.value)
    )


def test_the_named_budget_is_enough():
    def work(limit):
        with fullres.budget(limit, device="cpu"):
            return torch.ones(8_000_000).sort().values[0].item()

    with pytest.raises(fullres.BudgetError) as caught:
        work("64MiB")
    assert work(re.search(r"A budget of (\w+) would do", str(caught.value))[1]) == 1


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + x[:, :2], RuntimeError, "must match the size"),
        (lambda x: F.conv2d(x, randn(2, 5, 3, 3)), RuntimeError, "to have 5 channels"),
        (lambda x: F.conv2d(x, torch.randn(2, 3, 3, 3)), RuntimeError, "Double|double"),
        (lambda x: F.max_pool2d(x, 40), RuntimeError, "too small"),
        (lambda x: x.long().add_(x), RuntimeError, "can't be cast"),
        (lambda x: x[:, :1].add_(x), RuntimeError, "doesn't match the broadcast"),
        (lambda x: x[:1].expand_as(x).add_(1), RuntimeError, "more than one element"),
        (lambda x: x.flatten(1) @ x.flatten(1), RuntimeError, "cannot be multiplied"),
        (lambda x: x[:, torch.tensor([3])], IndexError, "out of bounds"),
        (lambda x: F.cross_entropy(x, torch.full((2, 13, 11), 3)), IndexError, "out of bounds"),
        (lambda x: F.binary_cross_entropy(x, x, reduction="none"), RuntimeError, "between 0 and 1"),
        (lambda x: x.long() // (x.long() * 0), RuntimeError, "ZeroDivisionError"),
    ],
)
def test_a_mistake_raises_pytorchs_error_at_once(mistake, error, message):
    plain = randn(2, 3, 13, 11)
    with tiled():
        x = plain * 2
        assert is_hollow(x)
        with pytest.raises(error, match=message):
            mistake(x)
        torch.testing.assert_close(x.sum(), plain.sum() * 2, **CLOSE)


def spilled_tensor():
    y = torch.rand(120, 120, dtype=torch.float64)
    y.sum()
    assert engine().pool.spilled
    return y


def test_the_disk_limit_is_named(tmp_path):
    with pytest.raises(fullres.SpillError, match="disk_limit") as caught:  # noqa: SIM117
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


@pytest.mark.parametrize("damage", ["checksum", "cut short"])
def test_a_damaged_block_never_becomes_a_number(damage):
    with tiled(4096, room=0):
        y, disk = spilled_tensor(), engine().backend.disk
        finish_spilling()
        if damage == "checksum":
            for offset in range(0, disk.extents.size, 4096):
                disk._file.seek(offset)
                disk._file.write(b"\x55")
        else:
            disk._file.truncate(0)
        with pytest.raises(fullres.SpillError, match=damage):
            y.amax()
        del y


def test_nothing_stays_in_the_spill_folder(tmp_path):
    with tiled(4096, room=0, spill_dir=tmp_path):
        spilled_tensor()
        if os.name == "posix":  # the file has no name, so not even `kill -9` leaves it behind
            assert os.listdir(tmp_path) == []
            assert os.fstat(engine().backend.disk._file.fileno()).st_mode & 0o077 == 0
    assert os.listdir(tmp_path) == []
    assert not [thread for thread in threading.enumerate() if "fullres" in thread.name]


@pytest.mark.parametrize("fault", ["interrupt", "exception"])
@pytest.mark.parametrize("seed", range(6))
def test_training_goes_on_after_a_failure_at_any_tile(seed, fault, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.GroupNorm(3, 9), nn.ReLU(), nn.Conv2d(9, 4, 3))
    model, x = model.double(), randn(2, 3, 14, 12)
    want = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    weights, methods = [p.detach().clone() for p in model.parameters()], dict(vars(torch.Tensor))
    countdown, run = iter(range(random.Random(seed).randrange(150), -(10**6), -1)), Stage.run

    def failing(stage, steps):
        if next(countdown) == 0:
            _thread.interrupt_main() if fault == "interrupt" else 1 / 0
        return run(stage, steps)

    monkeypatch.setattr(Stage, "run", failing)
    with tiled(1000, room=4000):
        with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
            model(x).square().sum().backward()
        model.zero_grad()
        model(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(want), **CLOSE)
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=0)
    assert dict(vars(torch.Tensor)) == methods


def test_budgets_do_not_nest_but_can_follow_each_other():
    run = fullres.budget("1GiB", device="cpu")
    for _ in range(2):
        with run, pytest.raises(fullres.FullresError, match="do not nest"):  # noqa: SIM117
            with fullres.budget("1GiB"):
                pass


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_loader_workers_read_a_data_set_that_had_spilled():
    data = randn(6, 400)
    with tiled(room=0):
        doubled = data * 2
        doubled.sum()
        assert is_hollow(doubled)
        loader = torch.utils.data.DataLoader(
            doubled, 2, num_workers=1, multiprocessing_context="fork"
        )
        got = torch.cat([batch + 1 for batch in loader])
    torch.testing.assert_close(got, data * 2 + 1, **CLOSE)


def test_a_torch_without_a_needed_function_is_refused_at_entry(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_address")
    with pytest.raises(fullres.FullresError, match="_storage_address"), fullres.budget("1GiB"):
        pass
