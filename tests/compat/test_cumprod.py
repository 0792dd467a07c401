import pytest
import torch
from harness import CLOSE, check, randn, tiled
from torch.utils._python_dispatch import TorchDispatchMode


def with_zeros(dtype=torch.float64):
    """Return rows with no zero, with one at either end or inside, and with several."""
    x = torch.randn(6, 40, dtype=dtype)
    x[1, 0] = x[2, -1] = x[3, 7] = x[4, 3] = x[4, 4] = x[5, 9] = x[5, 30] = 0
    return x


def gradient(x, dim, create_graph):
    y = x.cumprod(dim)
    weights = torch.arange(y.numel(), dtype=torch.float64).cos().view(y.shape).to(y.dtype)
    return torch.autograd.grad(y, x, weights, create_graph=create_graph)[0]


class Counted(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_longer_axis_takes_no_more_ops(create_graph):
    counts = []
    for length in 8, 64:
        with tiled("1MiB"), Counted() as counted:
            gradient(randn(3, length).requires_grad_(), 1, create_graph)
        counts.append(counted.ops)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dim", [0, -1])
def test_gradients_equal_plain_ones_around_zeros(dim, device):
    check(lambda x: x.cumprod(dim), with_zeros(), ops="cumprod", device=device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("offset", [0, 2], ids=["zeros", "no zeros"])
def test_first_and_second_derivatives_equal_plain_ones(dtype, offset):
    x = (with_zeros(dtype)[:, :12] + offset).requires_grad_()

    def derivatives():
        penalty = gradient(x, 1, create_graph=True).abs().square().sum()
        return gradient(x, 1, create_graph=False), *torch.autograd.grad(penalty, x)

    want = derivatives()
    with tiled(128) as run:
        got = derivatives()
    assert run.report().ops_tiled
    torch.testing.assert_close(got, want, **CLOSE)


def test_function_transforms_keep_working():
    x, per_row = with_zeros(), torch.func.vmap(torch.func.grad(lambda row: row.cumprod(0).sum()))
    want = per_row(x)
    with tiled():
        got = per_row(x)
    torch.testing.assert_close(got, want, **CLOSE)
