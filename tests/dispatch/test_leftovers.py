"""However a budget ends, and whatever is alive then, every tensor keeps its values."""

import gc
import io
import random
import signal
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from dispatch.like_a_gpu import SHAPE
from harness import CLOSE, engine, is_virtual, randn, tiled
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import fullres
from fullres.dispatch import leftovers
from fullres.dispatch.session import Session
from fullres.sizes import KIB


@pytest.fixture(autouse=True)
def nothing_is_little(monkeypatch):
    """Treat these small tensors as those of a real step."""
    monkeypatch.setattr(leftovers, "_LITTLE", 0)


class Planted(TorchDispatchMode):
    """Raises at one op, or with `for_good` at every op that allocates from that one on."""

    def __init__(self, fault=None, at=-1, for_good=False):
        super().__init__()
        self.fault, self.at, self.for_good, self.ops, self.is_armed = fault, at, for_good, 0, True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        counts = not self.for_good or not (op.is_view or op._schema.is_mutable)
        if self.is_armed and counts:
            self.ops += 1
            if self.fault and self.ops > self.at and (self.for_good or self.ops == self.at + 1):
                raise self.fault("planted")
        return op(*args, **kwargs or {})


class Training:
    def __init__(self, shape):
        torch.manual_seed(0)
        layers = nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 1, bias=False), nn.GELU()
        self.model, self.shape, self.results = nn.Sequential(*layers).double(), shape, []
        self.gain = nn.Parameter(randn(*shape))  # a weight that is large enough to spill
        self.optimizer = torch.optim.SGD([self.gain, *self.model.parameters()], 0.1, 0.9)

    def step(self):
        self.optimizer.zero_grad()
        self.results = [randn(*self.shape)]
        for layer in (self.gain.mul, *self.model):
            self.results.append(layer(self.results[-1]))
        self.results[-1].square().mean().backward()
        self.optimizer.step()

    def everything(self):
        """Return all tensors, by way of a checkpoint."""
        weights = self.optimizer.param_groups[0]["params"]
        state = self.optimizer.state_dict()["state"]
        torch.save([weights, [w.grad for w in weights], state, self.results], file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))


@pytest.fixture(params=["tiles", "whole tensors"])
def short_of_memory(request, offloading):
    """Return a function that makes a budget, and the shape of tensors that exceed it."""
    if request.param == "tiles":
        return lambda: tiled(4 * KIB, room=0), (1, 4, 14, 12)
    return lambda: offloading("both", 800 * KIB), SHAPE


def failed_run(budget, shape, fault, at):
    """Return what a step leaves if it fails at an op, and whether any of that stayed virtual."""
    run, mode, error = Training(shape), Planted(fault, at), None
    run.step()
    try:
        with budget(), mode:
            run.step()
    except (KeyboardInterrupt, torch.OutOfMemoryError, ValueError) as caught:
        error = caught  # It holds the frames, as a notebook does.
    assert fault is None or str(error) == "planted"
    stayed = Session.current is not None
    left = run.everything()
    with budget() if at % 2 else nullcontext():
        run.step()
    return [left, run.everything()], mode.ops, stayed


@pytest.mark.one_in(4)
@pytest.mark.parametrize("part", range(3))
def test_a_fault_at_every_op_leaves_every_tensor_whole(short_of_memory, part):
    (budget, shape), rng, stayed = short_of_memory, random.Random(part), 0
    for at in range(part, failed_run(nullcontext, shape, None, 0)[1], 3):
        fault = rng.choice([KeyboardInterrupt, torch.OutOfMemoryError])
        want = failed_run(nullcontext, shape, fault, at)[0]
        got, _, has_leftovers = failed_run(budget, shape, fault, at)
        torch.testing.assert_close(got, want, **CLOSE)
        stayed += has_leftovers
        if Session.current is not None:
            Session.current.exit(None, "abandon")
    assert stayed


@pytest.mark.parametrize("seed", range(8))
def test_an_allocator_that_refuses_everything_in_mid_op_loses_nothing(short_of_memory, seed):
    budget, shape = short_of_memory
    run, counted = Training(shape), Planted()
    run.step()
    refusing = Planted(torch.OutOfMemoryError, random.Random(seed).randrange(4, 40), for_good=True)
    refusing.is_armed = False
    with refusing, pytest.raises(torch.OutOfMemoryError), budget(), counted:  # noqa: PT012
        refusing.is_armed = True
        try:
            run.step()
        finally:
            refusing.is_armed = False
    got = run.everything()
    # An op that fails has changed nothing. Gradients may be unfinished, but they can be read.
    want = failed_run(nullcontext, shape, ValueError, counted.ops - 1)[0][0]
    torch.testing.assert_close([got[0], got[2]], [want[0], want[2]], **CLOSE)
    torch.testing.assert_close(got[3][1:], want[3][1 : len(got[3])], **CLOSE)
    assert all(grad is None or grad.isfinite().all() for grad in got[1])


def left_virtual(x, **options):
    """Return `2 * x` from a budget that an error has ended."""
    with pytest.raises(ZeroDivisionError), tiled(room=0, **options):  # noqa: PT012
        y = (x + x).sin().asin()
        raise ZeroDivisionError
    assert is_virtual(y)
    return y


def test_an_error_is_seen_before_any_pending_work_is_done():
    x = randn(40, 40) / 9
    y = left_virtual(x)
    assert engine().storages.find(y).node.data is None
    assert not Session.in_a_budget()
    torch.testing.assert_close(torch.from_numpy(y.numpy()), 2 * x, **CLOSE)


def test_a_forward_pass_is_differentiated_after_its_budget():
    plain, run = Training((1, 4, 14, 12)), Training((1, 4, 14, 12))
    with tiled(room=0):
        loss = run.model(run.gain).square().sum()
    assert engine().storages.virtual_bytes
    loss.backward()
    plain.model(plain.gain).square().sum().backward()
    torch.testing.assert_close(run.gain.grad, plain.gain.grad, **CLOSE)


def test_nothing_stays_patched_once_the_leftovers_are_gone():
    methods = dict(vars(torch.Tensor))
    y = left_virtual(randn(40, 40) / 9)
    nn.Identity()(1)
    assert is_virtual(y)
    del y
    gc.collect()
    nn.Identity()(1)
    assert (Session.current, _get_current_dispatch_mode()) == (None, None)
    assert dict(vars(torch.Tensor)) == methods
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("outer", [torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_leftovers_outlive_a_mode_around_their_budget(outer):
    x = randn(40, 40) / 9
    with outer():
        y = left_virtual(x)
    torch.testing.assert_close(y + 0, 2 * x, **CLOSE)


def test_a_budget_in_inference_mode_ends_the_leftovers_safely():
    x = randn(40, 40) / 9
    y = left_virtual(x)
    with torch.inference_mode(), tiled():
        total = y.sum()
    torch.testing.assert_close(total + 1, 2 * x.sum() + 1, **CLOSE)


def test_the_next_budget_spills_to_its_own_folder(tmp_path):
    x = randn(200, 200) / 9
    with pytest.raises(ZeroDivisionError), tiled(room=0, spill_dir=tmp_path / "a"):  # noqa: PT012
        y = (x @ x).sin()
        y.sum()
        raise ZeroDivisionError
    with tiled(room=0, spill_dir=tmp_path / "b") as run:
        z = y @ y
        z.sum()
        assert engine().backend.disk.folder.path == tmp_path / "b"
    assert run.report().spilled_bytes
    torch.testing.assert_close([y, z], [(x @ x).sin(), (x @ x).sin() @ (x @ x).sin()], **CLOSE)


def test_a_budget_that_cannot_start_keeps_the_leftovers():
    x = randn(40, 40) / 9
    y = left_virtual(x)
    with pytest.raises(fullres.BudgetError, match="at once"), fullres.budget("1MiB"):
        pass
    torch.testing.assert_close(y, 2 * x, **CLOSE)


@contextmanager
def interrupt_at_call(number):
    """Send Ctrl-C at that call of a Python function, and yield the count of calls."""
    calls = [0]

    def count(frame, event, argument):
        if event == "call":
            calls[0] += 1
            if calls[0] == number:
                signal.raise_signal(signal.SIGINT)

    try:
        yield lambda: sys.setprofile(count), calls
    finally:
        sys.setprofile(None)


def test_a_second_interrupt_anywhere_in_the_end_loses_nothing():
    x, rng, number, total = randn(24, 24), random.Random(0), 0, 0
    for attempt in range(16):
        try:
            with interrupt_at_call(number) as (start, calls), fullres.budget("1GiB", tile=512):
                y = (x * 2).sin()
                start()
        except KeyboardInterrupt:
            assert number
        else:
            assert not number
        total = total or calls[0]
        number = attempt + 1 if attempt < 3 else rng.randrange(1, total * 9 // 10)
        assert not Session.in_a_budget()
        torch.testing.assert_close(y, (x * 2).sin(), **CLOSE)
        if Session.current is not None:
            Session.current.exit(None, "abandon")
