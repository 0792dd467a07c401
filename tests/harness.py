"""Compares code under a budget with plain PyTorch."""

import fnmatch
from contextlib import contextmanager
from functools import cache
from math import prod

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fullres
from fullres.dispatch.calls.meta import predict
from fullres.dispatch.calls.op_info import OpCall, OpInfo
from fullres.dispatch.pytorch import torch_private
from fullres.dispatch.session import Session

CLOSE = {"rtol": 1e-9, "atol": 1e-10, "equal_nan": True}


def engine():
    return Session.current.engine


@contextmanager
def tiled(tile=512, *, room=None, device="cpu", limit="2GiB", **options):
    """Enter a budget that forces tiles. With `room`, all but that many bytes spill."""
    with fullres.budget(limit, tile=tile, device=device, **options) as run:
        pool = engine().pool
        slack = pool._slack
        if room is not None:
            pool._slack += pool.room + pool.user_tensors.nbytes - room
        try:
            yield run
        finally:
            pool._slack = slack


def finish_spilling():
    with torch_private.below_the_mode():
        engine().pool.make_room(0)


def is_virtual(tensor):
    record = engine().storages.find(tensor)
    return record is not None and record.is_virtual


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


@cache
def honours_conjugates(device):
    """Return whether the device's own kernels heed the conjugate bit. An emulator's may not."""
    z = torch.tensor([1j, 2j], device=device)
    return z.conj().clone().tolist() == [-1j, -2j]


def lays_out_as_declared(device):
    """Return whether float64 convolutions have the layout that PyTorch's own tables say.

    cuDNN never answers those in channels-last. An emulator with a CPU's kernels does.
    """
    x = torch.ones(1, 2, 3, 3, dtype=torch.float64, device=device)
    x = x.contiguous(memory_format=torch.channels_last)
    return x.is_cpu or torch.conv2d(x, x.new_ones(2, 2, 1, 1)).is_contiguous()


def seeds(count, quick):
    """Return the first `count` seeds as parameters, of which all but `quick` are marked heavy."""
    return [pytest.param(n, marks=() if n in quick else pytest.mark.heavy) for n in range(count)]


def in_layout(tensor, layout):
    if layout == "channels_last" and tensor.dim() > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided" and tensor.dim():
        return tensor.repeat_interleave(2, -1)[..., ::2]
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(-1, -2).contiguous().transpose(-1, -2)
    return tensor


def any_layout(rng, tensor):
    return in_layout(tensor, rng.choice(["contiguous", "channels_last", "strided", "transposed"]))


def outputs_and_gradients(function, inputs):
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    terms = [(y * weights_like(y)).sum() for y in outputs if y.requires_grad]
    if terms:
        sum(terms).backward()
    return [y.detach() for y in outputs] + [t.grad for t in inputs]


def weights_like(y):
    return torch.arange(y.numel(), dtype=y.dtype, device=y.device).cos().view(y.shape)


def significant(shape, strides):
    """Return what later ops can tell from strides."""
    twin = torch.empty_strided(shape, strides, device="meta")
    spaced = [stride for n, stride in zip(shape, strides) if n > 1]
    return spaced, prod(shape[2:]) > 1 and torch_private.suggests_channels_last(twin)


class CheckedLayouts(TorchDispatchMode):
    """A virtual result needs the real one's strides: `view` and random ops depend on them."""

    info_of = staticmethod(cache(OpInfo))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = OpCall(self.info_of(op), args, kwargs or {})
        returned = op(*args, **call.kwargs)
        undeclared = "convolution" in call.info.name and not lays_out_as_declared(call.device)
        if call.info.rule and not call.info.in_place and not undeclared:
            predicted = predict(call, exact=True)
            first = returned[0] if isinstance(returned, tuple) else returned
            dense = first is not None and first.layout == torch.strided
            if predicted.results and dense and first.numel():
                want, got = first.stride(), predicted.results[0].strides
                assert significant(first.shape, got) == significant(first.shape, want), op
        return returned


def assert_tiled(report, ops):
    """`ops` has a pattern per op, such as "cat *_batch_norm mm|addmm"."""
    for patterns in ops.split():
        assert any(fnmatch.filter(report.ops_tiled, p) for p in patterns.split("|")), patterns


def check(function, *inputs, ops, tile=256, room=None, device="cpu", limit="2GiB", **tolerances):
    """Outputs and gradients equal plain PyTorch's, and each of `ops` went through its rule."""
    inputs = [tensor.to(device) for tensor in inputs]
    torch.manual_seed(1)
    with CheckedLayouts():
        want = outputs_and_gradients(function, inputs)
    torch.manual_seed(1)
    with tiled(tile, room=room, device=device, limit=limit) as run:
        got = outputs_and_gradients(function, inputs)
    report = run.report()
    assert_tiled(report, ops)
    torch.testing.assert_close(got, want, **CLOSE | tolerances)
    return report
