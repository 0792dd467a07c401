"""A functional collective goes on writing after it returns, until `wait_tensor`."""

import pytest
import torch
import torch.distributed as dist
from harness import CLOSE, finish_spilling, is_virtual, randn, tiled

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD.group_name
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["all_reduce", "all_gather_into_tensor", "all_reduce_"])
def test_its_tensors_stay_until_the_wait_and_no_longer(group, name):
    x, ops = randn(60, 60), torch.ops._c10d_functional
    with tiled(room=0):
        source = x * 2
        result = getattr(ops, name)(source, 1 if "gather" in name else "sum", group)
        finish_spilling()
        assert [is_virtual(source), is_virtual(result)] == [False, False]
        result = ops.wait_tensor(result)
        finish_spilling()
        assert [is_virtual(source), is_virtual(result)] == [True, True]
        torch.testing.assert_close(result, x * 2, **CLOSE)
