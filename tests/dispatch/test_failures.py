"""Errors arrive at the user's line, say what to do, and leave the process usable."""

import _thread
import io
import os
import random
import re
import signal
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from importlib.machinery import ExtensionFileLoader

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, assert_tiled, is_virtual, randn, tiled
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

import fullres
from fullres.runtime import pipeline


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
        assert is_virtual(x)
        with pytest.raises(error, match=message):
            mistake(x)
        torch.testing.assert_close(x.sum(), plain.sum() * 2, **CLOSE)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("fault", ["interrupt", "exception"])
@pytest.mark.parametrize("seed", range(6))
def test_training_goes_on_after_a_failure_at_any_tile(seed, fault, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.GroupNorm(3, 9), nn.ReLU(), nn.Conv2d(9, 4, 3))
    model, x = model.double(), randn(2, 3, 14, 12)
    want = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    weights, methods = [p.detach().clone() for p in model.parameters()], dict(vars(torch.Tensor))
    countdown, run = (
        iter(range(random.Random(seed).randrange(150), -(10**6), -1)),
        pipeline.run_tile,
    )

    def failing(group, steps, *rest):
        if next(countdown) == 0:
            _thread.interrupt_main() if fault == "interrupt" else 1 / 0
        return run(group, steps, *rest)

    monkeypatch.setattr(pipeline, "run_tile", failing)
    with tiled(1000, room=4000):
        with pytest.raises((KeyboardInterrupt, ZeroDivisionError)) as caught:
            model(x).square().sum().backward()
        names = [entry.path.name for entry in caught.traceback]
        assert ("executor.py" in names) == (fault == "exception")
        model.zero_grad()
        model(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(want), **CLOSE)
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=0)
    assert dict(vars(torch.Tensor)) == methods


class FailingAt(TorchDispatchMode):
    """Sits above the budget's mode, so it counts the same ops with and without one."""

    def __init__(self, countdown, fault):
        super().__init__()
        self.countdown, self.fault = countdown, fault

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.countdown -= 1
        if self.countdown == -1:
            raise self.fault("planted")
        return op(*args, **kwargs or {})


def interrupted_training(budget, countdown, fault):
    """A checkpoint from the handler and one after two more batches, and a step's count of ops."""

    def step():
        optimiser.zero_grad()
        model(randn(2, 3, 14, 12)).square().mean().backward()
        optimiser.step()

    def checkpoint():
        torch.save([model.state_dict(), optimiser.state_dict()["state"]], file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 9, 3, bias=False), nn.BatchNorm2d(9), nn.ReLU(), nn.Conv2d(9, 4, 3)
    model = nn.Sequential(*layers).double()
    optimiser = torch.optim.Adam(model.parameters(), eps=1e-3)
    with budget:
        step()
        with suppress(fault), FailingAt(countdown, fault) as mode:
            step()
        saved = checkpoint()
        step()
        step()
    return [saved, checkpoint()], countdown - mode.countdown


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.heavy] * (n % 2)) for n in range(12)]
)
def test_a_failure_at_any_op_leaves_what_it_leaves_plainly(seed):
    fault = (KeyboardInterrupt, ValueError, fullres.BudgetError)[seed % 3]
    _, ops = interrupted_training(nullcontext(), 10**6, fault)
    countdown = random.Random(seed).randrange(seed * ops // 12, (seed + 1) * ops // 12)
    want, _ = interrupted_training(nullcontext(), countdown, fault)
    runs = []
    got, ran = interrupted_training(noting(tiled(1000, room=0), runs), countdown, fault)
    assert countdown < ran < countdown + 10
    assert_tiled(runs[0].report(), "convolution convolution_backward")
    torch.testing.assert_close(got, want, **CLOSE)


@contextmanager
def noting(budget, runs):
    with budget as run:
        runs.append(run)
        yield


def patchable():
    owners = torch, torch.Tensor, torch.serialization, nn.DataParallel, threading.Thread
    attributes = [dict(vars(owner)) for owner in (*owners, ExtensionFileLoader)]
    return (
        attributes,
        signal.getsignal(signal.SIGINT),
        sys.meta_path[:],
        _get_current_dispatch_mode(),
    )


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_a_failure_that_leaves_the_budget_restores_everything(fault):
    x, kept = randn(40, 40), []
    with tiled(room=0):  # so that lazy imports are done
        x.sin().sum()
    before = patchable()
    with pytest.raises(fault), tiled(room=0):  # noqa: PT012
        kept.append(x * 2)
        assert is_virtual(kept[0])
        raise fault
    assert patchable() == before
    assert torch.equal(kept[0], x * 2)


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
        assert is_virtual(doubled)
        loader = torch.utils.data.DataLoader(
            doubled, 2, num_workers=1, multiprocessing_context="fork"
        )
        got = torch.cat([batch + 1 for batch in loader])
    torch.testing.assert_close(got, data * 2 + 1, **CLOSE)


def test_a_torch_without_a_needed_function_is_refused_at_entry(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_address")
    with pytest.raises(fullres.FullresError, match="_storage_address"), fullres.budget("1GiB"):
        pass
