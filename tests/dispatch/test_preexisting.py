"""Threads, pointers and DLPack views from before a budget give plain PyTorch's values."""

import ctypes
from functools import partial
from queue import Queue
from threading import Thread

import numpy as np
import pytest
import torch
from dispatch.like_a_gpu import SHAPE
from harness import CLOSE, engine, finish_spilling, is_virtual, randn, tiled
from torch import nn

import fullres
from fullres.dispatch.storage.record import State


def at_address(address, count):
    return np.ctypeslib.as_array((ctypes.c_double * count).from_address(address))


class OldThread:
    """Runs jobs on a thread that no budget has seen start."""

    def __init__(self):
        self.jobs, self.results = Queue(), Queue()
        Thread(target=lambda: self.results.put(self.jobs.get()()), daemon=True).start()

    def run(self, job):
        self.jobs.put(job)
        return self.results.get(timeout=10)


def by_thread(tensor):
    thread = OldThread()
    return lambda: thread.run(lambda: tensor.data.fill_(7))


WRITERS = {
    "thread": by_thread,
    "pointer": lambda t: partial(at_address(t.data_ptr(), t.numel()).fill, 7),
    "DLPack": lambda t: partial(np.from_dlpack(t.detach()).fill, 7),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_deferred_work_reads_the_values_of_its_call(writer):
    frame = randn(60, 60)
    write, want = WRITERS[writer](frame), frame.sin()
    with tiled(room=0):
        y = frame.sin()
        (randn(60, 60) + 1).sum()
        finish_spilling()
        write()
        assert is_virtual(y)
        torch.testing.assert_close([y, frame + 0], [want, torch.full_like(want, 7)], **CLOSE)


@pytest.mark.parametrize("writer", WRITERS)
def test_deferred_work_reads_the_weights_of_its_call(writer):
    layer, x = nn.Linear(100, 100).double(), randn(30, 100)
    write, want = WRITERS[writer](layer.weight), layer(x)
    with tiled():
        y = layer(x)
        write()
        assert is_virtual(y)
        torch.testing.assert_close(y, want, **CLOSE)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("shape", [SHAPE, (52,)], ids=["large", "small"])
def test_recomputing_reads_the_values_of_the_call(offloading, writer, shape):
    source = randn(*shape).requires_grad_(len(shape) == 1)
    write, before = WRITERS[writer](source), source.detach().clone()
    with offloading("recompute"):
        x = randn(*SHAPE)
        y = x * source
        filling = [randn(*SHAPE) for _ in range(24)]
        assert engine().storages.find(y).state is (State.SWAPPED, State.DROPPED)[len(shape) == 1]
        write()
        del filling
        assert torch.equal(y, x * before)
        assert source.min() == 7


def test_a_weight_that_dlpack_shows_stays_while_the_others_spill():
    layers = [nn.Linear(100, 100).double() for _ in range(2)]
    view = np.from_dlpack(layers[0].weight.detach())
    with tiled(room=0):
        finish_spilling()
        assert [is_virtual(layer.weight) for layer in layers] == [False, True]
        view.fill(3)
        assert layers[0].weight.sum() == 30_000


def test_what_an_older_thread_makes_later_is_copied_too():
    thread, other = OldThread(), OldThread()
    with tiled():
        frame = thread.run(lambda: torch.ones(60, 60))
        y = frame * 2
        other.run(lambda: frame.fill_(7))
        assert is_virtual(y)
        assert y.max() == 2


def test_an_input_beyond_half_of_the_budget_still_spills():
    small, large = torch.ones(1 << 20), torch.ones(12 << 20)
    with fullres.budget("64MiB", device="cpu"):
        assert (large * 2).sum() == 24 << 20
        assert [is_virtual(small), is_virtual(large)] == [False, True]


@pytest.mark.parametrize("shape", [(60, 60), (5,)], ids=["large", "small"])
def test_the_address_of_a_storage_stays_true(shape):
    count = 900 if len(shape) == 1 else 6
    with tiled(room=0):
        frame = randn(*shape) + 1
        before, view = frame.clone(), at_address(frame.untyped_storage().data_ptr(), frame.numel())
        y = (frame + torch.zeros(count, *shape, dtype=frame.dtype)).amax(0)
        z = frame.expand(count, *shape) * 2
        finish_spilling()
        view.fill(7)
        torch.testing.assert_close([y, z[5], frame * 0 + 7], [before, 2 * before, frame], **CLOSE)


def test_no_two_live_storages_show_one_address():
    with tiled(room=0):
        tensors = [randn(60, 60) + 1 for _ in range(20)]
        addresses = set()
        for tensor in tensors:
            addresses.add(tensor.untyped_storage().data_ptr())
            finish_spilling()
        assert addresses == {tensor.data_ptr() for tensor in tensors}
        assert len(addresses) == 20
