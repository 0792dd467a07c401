"""Results that must not suffer from rounding in parts, or from a kernel that runs twice."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_tiled, randn, tiled
from torch.utils._python_dispatch import TorchDispatchMode

LAYERS = {
    "conv2d": ((8, 4, 3, 3), lambda x, w: F.conv2d(x, w, padding=1), "convolution_backward"),
    "depthwise": ((4, 1, 3, 3), lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 4), "convolution_b*"),
    "transposed": ((4, 8, 1, 1), F.conv_transpose2d, "convolution_backward"),
    "linear": ((8, 4), lambda x, w: F.linear(x.movedim(1, -1), w).movedim(-1, 1), "mm"),
    "gain": ((4, 1, 1), torch.mul, "sum"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_weight_gradient_is_as_exact_as_plain_where_halves_cancel(layer, dtype, device):
    shape, function, ops = LAYERS[layer]
    x, weight = (1 + randn(1, 4, 64, 48) / 50).to(dtype), randn(*shape).to(dtype)
    signs = torch.ones(64, 1).index_fill(0, torch.arange(32), -1)

    def gradient(dtype):
        w = weight.to(device, dtype).requires_grad_()
        y = function(x.to(device, dtype), w)
        return torch.autograd.grad(y, w, signs.to(y).expand_as(y))[0].double()

    exact, plain = gradient(torch.float64), gradient(dtype)
    with tiled(2048, device=device) as run:
        got = gradient(dtype)
    assert_tiled(run.report(), ops)
    rounding = (exact.to(dtype) - exact).norm()
    assert (got - exact).norm() <= 1.5 * max((plain - exact).norm(), rounding)


class OtherBits(TorchDispatchMode):
    """Gives each convolution other last bits, as cuDNN does once it has changed its plan."""

    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.convolution.default:
            self.calls += 1
            result.mul_(1 + 1e-15 * self.calls)
        return result


SELECTIONS = {
    "max": lambda s: s.max(1, keepdim=True)[0],
    "amin": lambda s: s.amin(1, keepdim=True),
    "topk": lambda s: s.topk(1, 1)[0],
    "peaks": lambda s: F.max_pool2d(s, 3, 1, 1),
}


@pytest.mark.parametrize("select", SELECTIONS)
def test_a_selected_value_is_found_again_in_its_tensor(select):
    x, weight = randn(1, 1, 30, 20), randn(32, 1, 1, 1)
    scores = F.conv2d(x, weight).sigmoid()
    want = scores == SELECTIONS[select](scores)
    with OtherBits() as kernels, tiled(4096, room=0):
        scores = F.conv2d(x, weight).sigmoid()
        selected = SELECTIONS[select](scores)
        selected.sum().item()
        assert torch.equal(scores == selected, want)
    assert kernels.calls > 1


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.half, torch.int64, torch.bool])
def test_the_first_of_equal_extremes_and_the_first_nan_win(name, dtype):
    x = torch.randint(0, 3, (6, 900)).to(dtype)
    if dtype.is_floating_point:
        x[0, 500] = x[0, 800] = x[1, 899] = torch.nan
    elif dtype == torch.int64:
        x += 1 << 60
    with tiled(256) as run:
        got = getattr(x, name)(1)
    assert_tiled(run.report(), name)
    torch.testing.assert_close(
        tuple(got), tuple(getattr(x, name)(1)), equal_nan=True, rtol=0, atol=0
    )
