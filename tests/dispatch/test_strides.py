"""A virtual result has the strides that the real kernel would have given it."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import CheckedLayouts, assert_tiled, randn, tiled

from fullres.dispatch.pytorch import torch_private

PLACES = torch.tensor([0, 3])
OPS = {
    "batch norm": lambda x, y: F.batch_norm(x, None, None, training=True),
    "frozen batch norm": lambda x, y: F.batch_norm(
        x, y[0, :, 0, 0].detach(), randn(x.size(1)) ** 2
    ),
    "group norm": lambda x, y: F.group_norm(x, 1),
    "layer norm": lambda x, y: F.layer_norm(x, x.shape[-1:]),
    "bilinear": lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "nearest": lambda x, y: F.interpolate(x, scale_factor=2),
    "conv1d": lambda x, y: F.conv1d(x[0], y[0]),
    "pad": lambda x, y: F.pad(x, (1, 0, 0, 1), "replicate"),
    "unfold": lambda x, y: F.unfold(x, 1),
    "softmax": lambda x, y: x.softmax(2),
    "log softmax": lambda x, y: x.log_softmax(1),
    "log sigmoid": lambda x, y: F.logsigmoid(x),
    "squared error": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "cross entropy": lambda x, y: F.binary_cross_entropy(
        x.sigmoid(), y.sigmoid(), reduction="none"
    ),
    "flip": lambda x, y: x.flip(2),
    "roll": lambda x, y: x.roll((2, 3), (1, 3)),
    "sort": lambda x, y: x.sort(2).values,
    "triangle": lambda x, y: x.triu(),
    "index": lambda x, y: x[:, [0, 0]],
    "index fill": lambda x, y: x.index_fill(2, PLACES, 1),
    "index fill with a tensor": lambda x, y: x.index_fill(2, PLACES, y[0, 0, 0, 0]),
    "index add": lambda x, y: x.index_add(2, PLACES, y[:, :, :2]),
    "index copy": lambda x, y: x.index_copy(2, PLACES, y[:, :, :2]),
    "index put": lambda x, y: x.index_put([PLACES[:1]], y[:1]),
    "index select": lambda x, y: x.index_select(2, PLACES),
    "scatter": lambda x, y: x.scatter(2, (y > 0).long(), 1),
    "scatter add": lambda x, y: x.scatter_add(2, (y > 0).long(), y),
    "scatter reduce": lambda x, y: x.scatter_reduce(2, (y > 0).long(), y, "amax"),
    "gather": lambda x, y: x.gather(2, (y > 0).long()),
    "masked fill": lambda x, y: x.masked_fill(y > 0, 1),
    "cumsum": lambda x, y: x.cumsum(2),
    "constant pad": lambda x, y: F.pad(x, (1, 0, 0, 1)),
    "cat": lambda x, y: torch.cat([x, y], 2),
    "max pool": lambda x, y: F.max_pool2d(x, 1),
    "average pool": lambda x, y: F.avg_pool2d(x, 1),
    "full like": lambda x, y: torch.full_like(x, 2).mul(x),
}


def shuffled(rng, shape):
    rank = len(shape)
    order = rng.choice([[*range(rank)], [0, *range(2, rank), 1], rng.sample(range(rank), rank)])
    return torch.empty_permuted(shape, order, dtype=torch.float64).normal_()


@pytest.mark.parametrize("name", OPS)
def test_any_order_of_axes_and_axes_of_length_one(name):
    rng = random.Random(name)
    for _ in range(12):
        shape = [rng.choice([1, 3]), rng.choice([1, 4]), 5, rng.choice([1, 3])]
        x, y = shuffled(rng, shape).requires_grad_(), shuffled(rng, shape)
        with CheckedLayouts():
            z = OPS[name](x, y)
            z.backward(shuffled(rng, z.shape))


@pytest.mark.parametrize("name", OPS)
def test_views_with_gaps_or_repeats(name):
    rng = random.Random(name)
    for _ in range(12):
        shape = [rng.choice([1, 3]), rng.choice([2, 4]), 5, rng.choice([2, 3])]
        larger = shuffled(rng, [n + 1 for n in shape])[1:, 1:, 1:, 1:]
        x = rng.choice([larger, shuffled(rng, [1, *shape[1:]]).expand(shape)])
        with CheckedLayouts():
            OPS[name](x, shuffled(rng, shape))


def test_one_channel_stays_channels_last_so_dropout_draws_the_same_mask():
    x, weight = randn(1, 8, 9, 1).movedim(3, 1), randn(4, 1, 1, 1)

    def step():
        torch.manual_seed(0)
        return F.dropout(F.conv2d(F.interpolate(x, (9, 12), mode="bilinear"), weight))

    want = step()
    with tiled(256) as run:
        got = step()
    assert_tiled(run.report(), "upsample_bilinear2d convolution")
    torch.testing.assert_close(got, want)


def test_a_flattened_batch_norm_is_still_a_view():
    x = randn(6, 10, 10).transpose(1, 2).unsqueeze(3)

    def step():
        y = F.batch_norm(x, None, None, training=True)
        y.flatten(0, 1).mul_(0.5)
        return y

    want = step()
    with tiled(256) as run:
        got = step()
    assert_tiled(run.report(), "native_batch_norm")
    torch.testing.assert_close(got, want)


@pytest.mark.slow
def test_channels_last_in_a_program_that_has_not_imported_the_compiler():
    program = """
import fullres, torch
x, weight = torch.ones(1, 64, 64, 4).permute(0, 3, 1, 2), torch.ones(4, 4, 3, 3)
with fullres.budget("1GiB", tile="4KiB", device="cpu") as run:
    y = torch.conv2d(x, weight)
print(y.stride() == torch.conv2d(x, weight).stride(), run.report().ops_tiled["convolution"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True 1\n"


@pytest.mark.heavy
@pytest.mark.slow
def test_a_meta_kernel_written_in_python_in_such_a_program():
    program = """
import fullres, torch
x = torch.ones(64, 64)
with fullres.budget("1GiB", tile="4KiB", device="cpu") as run:
    y = torch.stack([x, x])
print(y.sum().item(), run.report().ops_tiled["stack"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "8192.0 1\n"


def test_fake_tensors_take_no_memory_below_the_mode():
    with tiled(), torch_private.below_the_mode(), torch_private.fake_tensors():
        x = torch.empty(1, 1 << 20, 1 << 20, 4).permute(0, 3, 1, 2)
        assert torch.conv2d(x, torch.empty(8, 4, 1, 1)).stride(1) == 1
