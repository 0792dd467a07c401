"""The three tiers of a GPU, run on a CPU under streams that are as late as they may be."""

import ast
import copy
import inspect
import os
import random
import sys
import warnings

import pytest
import torch
from harness import CLOSE, engine, randn, tiled
from memory.late_streams import LateStreams, make_late
from torch import nn

import fullres
from fullres.devices.cpu import CpuBackend
from fullres.memory.tiers import host as host_module
from fullres.memory.tiers.disk import Disk
from fullres.memory.tiers.host import Host
from fullres.memory.tiers.spill_dir import SpillDir
from fullres.ops.aten.convolution import ConvFprop, ConvWgrad
from fullres.sizes import KIB, MIB, Size

WAITS = {"_after_kernels", "_after_d2h", "_until_copied", "wait", "synchronize"}
HOST_TREE = ast.parse(inspect.getsource(host_module))


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that small blocks span several."""
    monkeypatch.setattr(host_module, "SMALLEST_SLAB", 4 * KIB)


@pytest.fixture
def new_host(tmp_path):
    hosts = []

    def new(streams, limit, kind=Host, disk_limit=None, pinned_limit=1 << 30):
        disk = Disk(SpillDir(tmp_path, Size(disk_limit)))
        hosts.append(make_late(kind(streams, disk, limit, pinned_limit)))
        return hosts[-1]

    yield new
    for host in hosts:
        host.disk.close()


@pytest.fixture
def three_tiers(monkeypatch):
    """Put a host tier between the next budget's pool and its disk."""
    two_tiers = CpuBackend.open

    def install(streams, limit, kind=Host):
        def cpu(*args):
            backend = two_tiers(*args)
            backend.backing_store = make_late(kind(streams, backend.disk, limit, 1 << 30))
            backend.flops_per_second = lambda dtype: 1.0  # so that recomputing never pays
            return backend

        monkeypatch.setattr(CpuBackend, "open", cpu)

    return install


def noise(nbytes):
    return torch.randint(0, 255, (nbytes,), dtype=torch.uint8)


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.Tanh(), nn.Upsample(scale_factor=2),
        nn.Conv2d(6, 2, 1),
    ).double()  # fmt: skip


def train(model, x, steps=1):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), [p.grad for p in model.parameters()]


def check_training(room=None, steps=1, side=32, prepare=lambda: None, **options):
    """Returns the budget's pool."""
    model, x = network(), randn(2, 2, side, 36)
    want = train(copy.deepcopy(model), x, steps)
    with tiled(16 * KIB, room=room, **options):
        pool = engine().pool
        prepare()
        got = train(model, x, steps)
    torch.testing.assert_close(got, want, **CLOSE)
    return pool


def check_traffic(host, seed, moves=60):
    """Random calls that keep to the contract of a tier, and to no more than that."""
    rng, truth, under_way = random.Random(seed), {}, []

    def land(place):
        _, transfer, buffer, want = under_way.pop(place)
        transfer.wait()
        assert torch.equal(buffer, want)

    assert host.bytes_per_second > 0
    for _ in range(moves):
        move = rng.choice(["write", "write", "read", "read", "land", "free"]) if truth else "write"
        if move == "write":
            buffer = noise(rng.randint(1, 20 * KIB))
            handle, transfer = host.write(buffer)
            truth[handle] = buffer.clone()
            under_way.append((handle, transfer, buffer, truth[handle]))
        elif move == "read":
            handle = rng.choice(list(truth)[-6:])
            buffer = torch.empty_like(truth[handle])
            if handle.nbytes % 5 == 0:
                host.read_to_host(handle, copy := torch.empty_like(buffer))
                assert torch.equal(copy, truth[handle])
            under_way.append((handle, host.read(handle, buffer), buffer, truth[handle]))
        elif move == "land" and under_way:
            land(rng.randrange(len(under_way)))
        elif move == "free":
            host.free(handle := rng.choice(list(truth)))
            del truth[handle]
    while under_way:
        land(0)
    host.close()
    assert host.streams.idle
    assert not host.streams.faults


def check_all_traffic(new_host, kind):
    for seed, limit in enumerate([0, 48 * KIB, 128 * KIB, MIB] * 3):
        check_traffic(new_host(LateStreams(seed, haste=seed // 4 * 0.2), limit, kind), seed)


def wait_sites(tree):
    return [
        (function.name, node)
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS
    ]


def host_without_wait(place):
    """`Host` compiled anew, with one call `receiver.wait(...)` cut down to `receiver`."""
    tree = copy.deepcopy(HOST_TREE)
    site = None if place is None else wait_sites(tree)[place][1]

    class Cut(ast.NodeTransformer):
        def visit_Call(self, node):
            return node.func.value if node is site else self.generic_visit(node)

    names = {"__name__": host_module.__name__, "__package__": host_module.__package__}
    exec(compile(Cut().visit(tree), host_module.__file__, "exec"), names)
    names["SMALLEST_SLAB"] = host_module.SMALLEST_SLAB
    return names["Host"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("limit", [0, 64 * KIB, 16 * MIB])
def test_training_is_exact(three_tiers, limit, seed):
    rng = random.Random(limit + seed)
    streams = LateStreams(seed, haste=[0, 0.1, 0.7][seed])
    three_tiers(streams, limit)
    pool = check_training(rng.choice([0, 20, 60]) * KIB, 1 + (seed == 1), rng.choice([28, 32, 38]))
    assert pool.fetched
    assert pool.backing_store.disk.written or limit > MIB
    assert streams.idle
    assert not streams.faults


def test_slabs_pinned_during_inference_serve_training(three_tiers):
    def validate():
        with torch.inference_mode():
            network()(randn(2, 2, 32, 36)).sum().item()
        assert streams.pins

    three_tiers(streams := LateStreams(), 16 * MIB)
    check_training(0, prepare=validate)
    assert not streams.faults


def test_random_traffic_is_exact(new_host):
    check_all_traffic(new_host, host_without_wait(None))


@pytest.mark.parametrize(
    "place",
    range(len(wait_sites(HOST_TREE))),
    ids=[f"{name}-{node.func.attr}" for name, node in wait_sites(HOST_TREE)],
)
def test_every_wait_is_needed(new_host, place):
    with pytest.raises((AssertionError, fullres.SpillError)):
        check_all_traffic(new_host, host_without_wait(place))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_the_pool_must_wait_for_both_directions(three_tiers, direction):
    class Unwaited(Host):
        def write(self, data):
            handle, transfer = super().write(data)
            if direction == "down":
                transfer.wait = lambda: None
            return handle, transfer

        def read(self, handle, into):
            transfer = super().read(handle, into)
            if direction == "up":
                transfer.wait = lambda: None
            return transfer

    three_tiers(LateStreams(), 16 * MIB, Unwaited)
    with pytest.raises(AssertionError, match="not close"):
        check_training(0)


def test_slabs_are_reused_and_stay_within_the_limit(new_host):
    streams = LateStreams()
    check_traffic(host := new_host(streams, 100 * KIB), seed=0, moves=200)
    assert host.disk.written > 100 * KIB >= sum(streams.pins) > 50 * KIB
    assert all(size & (size - 1) == 0 for size in streams.pins)  # or PyTorch would round them up


def test_a_limit_of_zero_does_not_shred_blocks(new_host, monkeypatch):
    monkeypatch.undo()
    streams, block = LateStreams(), noise(8 * MIB)
    new_host(streams, 0).write(block)
    assert len(streams.down.copies) <= 4


def test_failed_pinning_warns_once(new_host):
    streams = LateStreams(pinnable=32 * KIB)
    with pytest.warns(UserWarning, match="would not pin more than 32 KiB") as caught:
        check_traffic(host := new_host(streams, 128 * KIB), seed=0)
    assert len([w for w in caught if "pin" in str(w.message)]) == 1
    assert len(streams.pins) == 2
    assert host.extents.size == 128 * KIB


def test_memory_beyond_the_pinned_share_is_pageable_without_a_warning(new_host):
    streams = LateStreams(pinnable=32 * KIB)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*would not pin")
        check_traffic(host := new_host(streams, 128 * KIB, pinned_limit=32 * KIB), seed=0)
    assert (sum(streams.pins), host.extents.size) == (32 * KIB, 128 * KIB)


def test_unpinning_keeps_what_the_slabs_hold(new_host):
    host, blocks = new_host(LateStreams(), 128 * KIB), [noise(24 * KIB) for _ in range(4)]
    handles = [host.write(block)[0] for block in blocks]
    pinned = [slab.data_ptr() for slab in host.slabs]
    assert host.unpin()
    assert [slab.data_ptr() == was for slab, was in zip(host.slabs, pinned)] == [True, False, False]
    for handle, block in zip(handles, blocks):
        host.read(handle, back := torch.empty_like(block)).wait()
        assert torch.equal(back, block)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory from a child")
def test_a_forked_worker_does_not_inherit_pageable_slabs(new_host):
    host = new_host(LateStreams(), 64 * KIB, pinned_limit=0)
    host.write(block := noise(16 * KIB))[0].last_copy.synchronize()
    seen = host.slabs[0].numpy()
    if not (child := os.fork()):
        os._exit(int(seen.any()))
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(host.slabs[0], block)


def test_without_a_disk_all_of_the_host_limit_is_usable(new_host):
    host = new_host(LateStreams(), 64 * KIB, disk_limit=0)
    blocks = [noise(16 * KIB) for _ in range(4)]
    tickets = [host.write(block)[0] for block in blocks]
    with pytest.raises(fullres.SpillError, match="disk_limit"):
        host.write(blocks[0])
    for handle, block in zip(tickets, blocks):
        host.read(handle, back := torch.empty_like(block)).wait()
        assert torch.equal(back, block)


@pytest.mark.filterwarnings("ignore:fullres. some tensors are lost")
def test_a_step_beyond_host_and_disk_limits_is_a_spill_error(three_tiers):
    three_tiers(LateStreams(), 32 * KIB)
    with pytest.raises(fullres.SpillError, match="disk_limit"):
        check_training(0, disk_limit="32KiB")


def refuse(monkeypatch, tile_op, when):
    """Make a recipe's kernel run out of memory if `when(bytes of its first tile, call number)`."""
    compute, calls = tile_op.compute, []

    def refusing(self, box, *tiles):
        calls.append(refused := when(tiles[0].nbytes, len(calls)))
        if refused:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute(self, box, *tiles)

    monkeypatch.setattr(tile_op, "compute", refusing)
    return calls


def test_a_refused_tile_is_tried_again_after_spilling(three_tiers, monkeypatch):
    three_tiers(streams := LateStreams(), 16 * MIB)
    unrefused = refuse(monkeypatch, ConvFprop, lambda nbytes, number: False)
    assert not check_training().spilled
    tiles = len(unrefused)
    calls = refuse(monkeypatch, ConvFprop, lambda nbytes, number: number == tiles // 2)
    pool = check_training()
    assert sum(calls) == 1
    assert len(calls) == tiles + 1
    assert pool.spilled
    assert not streams.faults


@pytest.mark.parametrize("tile_op", [ConvFprop, ConvWgrad], ids=["joined", "added up"])
def test_a_tile_that_is_always_refused_is_halved(three_tiers, monkeypatch, tile_op):
    three_tiers(streams := LateStreams(), 16 * MIB)
    calls = refuse(monkeypatch, tile_op, lambda nbytes, number: nbytes > 8 * KIB)
    check_training()
    assert any(calls)
    assert not streams.faults


@pytest.mark.filterwarnings("ignore:fullres. some tensors are lost")
def test_an_allocator_that_refuses_everything_is_a_budget_error(monkeypatch):
    refuse(monkeypatch, ConvFprop, lambda nbytes, number: True)
    with pytest.raises(fullres.BudgetError, match=r"`convolution` at .* smallest tile"):
        check_training()
