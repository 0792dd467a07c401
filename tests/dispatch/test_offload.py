"""Swapping and recomputing whole tensors, as on a GPU, under streams that are as late as may be."""

import copy
import ctypes
import io
import random
from weakref import WeakSet

import pytest
import torch
import torch.nn.functional as F
from dispatch.like_a_gpu import LINKS, SHAPE
from harness import CLOSE, engine, randn
from torch import nn

from fullres.devices.base import HostTimestamp
from fullres.dispatch.policy import gpu, step_cache
from fullres.dispatch.pytorch import torch_private
from fullres.dispatch.pytorch.backend_flags import current_flags
from fullres.dispatch.storage.record import State
from fullres.planner.clock import Lap
from fullres.sizes import KIB, MIB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(8, 4, 1)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.norm(self.first(x)).relu_()
        y = self.second(torch.cat([x, y * y.mean((2, 3), keepdim=True).sigmoid()], 1))
        y += x
        return F.gelu(y)


def network(depth=5):
    return nn.Sequential(*[Block() for _ in range(depth)]).double()


def train(model, inputs):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for x in inputs:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), [p.grad for p in model.parameters()]


def network_with_a_large_middle():
    large = nn.Upsample(scale_factor=3), nn.Conv2d(4, 4, 3).double(), nn.Tanh(), nn.AvgPool2d(3)
    return nn.Sequential(network(2), *large, network(2))


def state_of(tensor):
    return engine().storages.find(tensor).state


def push_out(tensor, state):
    """Fill the budget until the tensor has left, and return what fills it."""
    filling = [randn(*SHAPE) for _ in range(24)]
    assert state_of(tensor) is state
    return filling


@pytest.mark.parametrize("link", LINKS)
def test_training_gives_the_same_bits(offloading, link):
    model, inputs = network(), [randn(2, 4, side, 52) for side in (40, 40, 44)]
    want = train(copy.deepcopy(model), inputs)
    with offloading(link, 1600 * KIB) as evictor:
        got = train(model, inputs)
        assert not engine().executor.timers.computing  # nothing ran in tiles
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert evictor.pool.fetched
    assert bool(evictor.remat.recomputed_bytes) == (link != "swap")


@pytest.mark.parametrize("link", LINKS)
def test_only_tensors_that_are_too_large_are_tiled(offloading, link):
    model, inputs = network_with_a_large_middle(), [randn(*SHAPE)] * 2
    want = train(copy.deepcopy(model), inputs)
    with offloading(link, 1600 * KIB):
        got = train(model, inputs)
        tiled = engine().observer.op_stats.tiled_by_op()
    torch.testing.assert_close(got, want, **CLOSE | {"atol": 1e-6})
    assert tiled["tanh"] == 2
    assert "gelu" not in tiled


@pytest.mark.heavy
def test_a_stalled_step_is_exact_while_more_tiles_are_tried(offloading):
    model, x = network_with_a_large_middle(), randn(2, 4, 52, 52)
    want, gelus = train(copy.deepcopy(model), [x]), []
    with offloading("both", 1600 * KIB) as evictor:
        evictor.clock.lap = lambda: Lap(stalled=1.0)
        for _ in range(5):
            torch.testing.assert_close(
                train(copy.deepcopy(model), [x]), want, **CLOSE | {"atol": 1e-6}
            )
            gelus.append(engine().observer.op_stats.tiled_by_op().get("gelu", 0))
    assert 0 == gelus[1] < gelus[2] < gelus[3] == gelus[4]


def test_no_timestamp_is_left_for_the_garbage_collector_of_a_forked_child(offloading):
    stamps = WeakSet()

    def timestamp():
        stamps.add(stamp := HostTimestamp())
        return stamp

    with offloading("both", 1600 * KIB):
        policy = engine().policy
        policy.autotuner._timestamp = timestamp
        train(network_with_a_large_middle(), [randn(*SHAPE)] * 2)
        assert stamps
    assert not stamps


def test_a_step_that_fits_moves_nothing(offloading):
    with offloading("both", 20 * MIB) as evictor:
        train(network(), [randn(*SHAPE)] * 2)
    assert evictor.pool.spilled == evictor.remat.recomputed_bytes == 0


def test_a_step_pays_for_the_missing_bytes_only(offloading, monkeypatch):
    monkeypatch.setattr(step_cache, "_MARGINS", ())  # which are for a real allocator

    def moved(room):
        with offloading("swap", room) as evictor:
            train(model, [x])
            before, peak = evictor.pool.spilled, engine().observer.plain_peak
            train(model, [x])
            return evictor.pool.spilled - before, peak

    model, x = network(8), randn(*SHAPE)
    _, peak = moved(20 * MIB)
    for share in (0.9, 0.5):
        missing = peak - int(share * peak)
        assert missing - x.nbytes <= moved(int(share * peak))[0] <= missing + 4 * x.nbytes


WRITES = {
    "in place": lambda t: t.mul_(2),
    "through a view": lambda t: t[0].zero_(),
    "through data": lambda t: t.data.add_(1),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 3),
    "numpy": lambda t: t.numpy().fill(7),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("shape", [SHAPE, (52,)], ids=["large", "small"])
def test_a_dropped_tensor_survives_a_write_to_its_source(offloading, write, shape):
    with offloading("recompute"):
        x, source = randn(*SHAPE), randn(*shape)
        want = (x.clone() * source.clone()).tanh().tolist()
        y = (x * source).tanh()
        filling = push_out(y, State.DROPPED)
        WRITES[write](source)
        del x, source, filling
        assert y.tolist() == want


def test_a_dropout_is_recomputed_from_its_mask(offloading):
    with offloading("recompute"):
        x = randn(*SHAPE)
        y, mask = torch.native_dropout(x, 0.3, True)
        filling = push_out(y, State.DROPPED)
        generator = torch.get_rng_state()
        torch.testing.assert_close(y, x * mask / 0.7, **CLOSE)
        assert torch.equal(torch.get_rng_state(), generator)
        del filling


def test_a_random_op_that_is_refused_after_its_draw_does_not_draw_twice(offloading, monkeypatch):
    def refused_once(storages, call):
        result = run_eagerly(storages, call)
        if call.info.is_random and not refusals:
            refusals.append(call)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    refusals, run_eagerly = [], gpu.run_eagerly
    want = randn(*SHAPE)
    monkeypatch.setattr(gpu, "run_eagerly", refused_once)
    torch.manual_seed(0)
    with offloading("swap"):
        assert torch.equal(randn(*SHAPE), want)
    assert refusals


def test_a_download_does_not_outlive_the_memory_that_it_reads(offloading):
    want = randn(*SHAPE)
    torch.manual_seed(0)
    with offloading("swap") as evictor:
        x = randn(*SHAPE)
        with torch_private.below_the_mode():
            evictor.swapper.start_d2h(record := engine().storages.find(x), 0.0)
            engine().storages.make_lazy(record, spill=False)
        x.sum()
        push_out(x, State.SWAPPED)
        assert torch.equal(x, want)


def test_a_tensor_whose_address_is_out_is_copied_for_recomputing(offloading):
    with offloading("recompute"):
        x, gain = randn(*SHAPE), torch.ones(52, dtype=torch.float64)
        address = gain.data_ptr()
        y = x * gain
        push_out(y, State.DROPPED)
        ctypes.memset(address, 0, gain.nbytes)
        assert torch.equal(y, x)


@pytest.mark.parametrize("name", ["amax", "max", "median"])
def test_what_backward_compares_is_never_recomputed(offloading, name):
    with offloading("recompute"):
        x = randn(*SHAPE).requires_grad_()
        y, z = x.sin(), x.cos()
        getattr(y, name)()
        push_out(z, State.DROPPED)
        assert state_of(y) is not State.DROPPED


def test_a_replay_has_the_settings_of_its_call(offloading):
    with offloading("recompute"):
        x, pixels = randn(*SHAPE), torch.arange(1 << 14)
        torch.set_default_dtype(torch.float64)
        try:
            y = pixels / 3
        finally:
            torch.set_default_dtype(torch.float32)
        flags = current_flags()
        filling = push_out(y, State.DROPPED)
        assert torch.equal(y, torch.arange(1 << 14, dtype=x.dtype) / 3)
        assert current_flags() == flags
        del filling


@pytest.mark.parametrize(("link", "state"), [("swap", State.SWAPPED), ("recompute", State.DROPPED)])
def test_an_evicted_tensor_is_saved_and_outlives_the_budget(offloading, link, state):
    file = io.BytesIO()
    with offloading(link):
        x = randn(*SHAPE)
        y, z = x.exp(), x.sin()
        push_out(y, state)
        torch.save(y, file)
    file.seek(0)
    torch.testing.assert_close([torch.load(file), y, z], [x.exp(), x.exp(), x.sin()], **CLOSE)


def random_program(seed):
    """Mixes ops, writes, views, deaths and backward passes, and returns all that is left."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weight, gain = randn(4, 4, 3, 3).requires_grad_(), randn(4, 1, 1).requires_grad_()
    statistics = randn(4), randn(4).abs()
    alive, seen = [randn(*SHAPE), randn(*SHAPE)], []
    makers = [
        lambda a, b: F.conv2d(a, weight, padding=1) / 6,
        lambda a, b: F.batch_norm(a, *statistics, training=True),
        lambda a, b: (a * gain).tanh_(),
        lambda a, b: (a + b).relu_(),
        lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
        lambda a, b: F.interpolate(F.max_pool2d(a, 2), scale_factor=2),
        lambda a, b: F.avg_pool2d(F.interpolate(a, scale_factor=2).sin(), 2),
        lambda a, b: torch.native_dropout(a, 0.1, True)[0] - b.amax(1, keepdim=True) / 2,
        lambda a, b: a.detach().clone(),
    ]
    for _ in range(70):
        a, b, move = rng.choice(alive), rng.choice(alive), rng.random()
        if move < 0.7:
            alive.append(rng.choice(makers)(a, b))
        elif move < 0.8 and len(alive) > 2:
            alive.pop(rng.randrange(len(alive)))
        elif move < 0.93:
            rng.choice([a, a[1], weight, gain]).data.mul_(0.9)
        elif a.requires_grad:
            seen += torch.autograd.grad(
                a.sum(), [weight, gain], retain_graph=True, allow_unused=True
            )
    return [tensor.detach() for tensor in alive], seen, statistics


@pytest.mark.parametrize("seed", range(9))
def test_random_programs_are_exact(offloading, seed):
    want = random_program(seed)
    with offloading([*LINKS][seed % 3], (1200 + 200 * (seed % 4)) * KIB) as evictor:
        got = random_program(seed)
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-7)
    assert evictor.pool.spilled
