"""A program may free a storage and allocate it again, as FSDP does with each layer's weights."""

import socket

import pytest
import torch
import torch.distributed as dist
from dispatch.like_a_gpu import offloading  # noqa: F401
from harness import CLOSE, assert_tiled, engine, finish_spilling, is_virtual, randn, tiled
from trainers import fsdp_program

from fullres.sizes import KIB


@pytest.fixture(scope="module")
def one_rank():
    """FSDP frees and gathers the same with one rank. `trainers/test_ranks.py` runs two."""
    with pytest.MonkeyPatch.context() as patch:
        if "lo" in dict(map(reversed, socket.if_nameindex())):
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize("size", [0, 8 * 500, 8 * 3000])
def test_resizing_keeps_the_values_that_fit_and_those_of_pending_work(device, spilled, size):
    x = randn(1000, device=device)
    with tiled(room=0 if spilled else None, device=device):
        resized = x * 1
        resized.tolist()
        pending = resized + 1
        finish_spilling()
        assert [is_virtual(resized), is_virtual(pending)] == [spilled, True]
        resized.untyped_storage().resize_(size)
        finish_spilling()
        assert resized.untyped_storage().nbytes() == size
        kept = min(size // 8, 1000)
        torch.testing.assert_close(resized.as_strided([kept], [1]), x[:kept], **CLOSE)
        resized.untyped_storage().resize_(x.nbytes)
        resized.copy_(2 * x)
        finish_spilling()
        assert is_virtual(resized) == spilled
        torch.testing.assert_close([pending, resized], [x + 1, 2 * x], **CLOSE)


def test_a_freed_storage_is_not_charged_to_the_budget():
    with tiled():
        x = randn(1000)
        x.tolist()
        before = engine().storages.nbytes
        x.untyped_storage().resize_(0)
        assert engine().storages.nbytes == before - 8000


@pytest.mark.parametrize("policy", ["tiles", "swap", "recompute"])
def test_fsdp_equals_plain_pytorch(one_rank, offloading, policy):  # noqa: F811
    want = fsdp_program.train(fsdp_program.network(), slice(None), 10)
    budget = tiled(64 * KIB, room=0) if policy == "tiles" else offloading(policy, 1800 * KIB)
    with budget as run:
        model = fsdp_program.sharded(fsdp_program.network(), reshard_after_forward=True)
        got = fsdp_program.train(model, slice(None), 10, foreach=True)
        assert engine().pool.spilled
    if policy == "tiles":
        assert_tiled(run.report(), "convolution convolution_backward")
    torch.testing.assert_close(got, want, **CLOSE)
