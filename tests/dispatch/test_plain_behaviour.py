"""Small programs that must give PyTorch's own values or errors, although their ops are deferred."""

import copy
import io
from itertools import count
from math import inf

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, assert_tiled, check, in_layout, is_virtual, randn, tiled
from torch import nn

import fullres
from fullres.dispatch.pytorch import torch_private
from fullres.ops.aten import convolution
from fullres.planner.cost_model import CostModel
from fullres.runtime import pipeline

needs_sized_storages = pytest.mark.skipif(
    not torch_private.CAN_SWAP, reason="a virtual storage has no size on this PyTorch"
)


def assert_same(program, ops, device="cpu", tile=256, **tolerances):
    torch.manual_seed(0)
    want = program()
    torch.manual_seed(0)
    with tiled(tile, device=device) as run:
        got = program()
    assert_tiled(run.report(), ops)
    torch.testing.assert_close(got, want, **CLOSE | tolerances)


@pytest.mark.parametrize("shared", [16, 256], ids=["short sums", "long sums"])
def test_a_product_is_scaled_before_it_is_rounded_to_half_precision(shared, device):
    a = torch.full((2, 24, shared), 100.0, dtype=torch.half, device=device)
    bias = a.new_ones(24)
    assert_same(lambda: torch.baddbmm(bias, a, a.mT, beta=64, alpha=1 / 64), "baddbmm", device)


def test_the_gradient_of_a_mean_over_many_half_precision_numbers_is_not_zero():
    with fullres.budget("128MiB", device="cpu") as run:
        x = torch.full((1 << 26,), 1024.0, dtype=torch.half).requires_grad_()
        scale = torch.ones((), dtype=torch.half)
        grad = torch.ops.aten.mse_loss_backward(scale, x, torch.zeros_like(x), 1).detach()
        assert grad[-1] == 2048 / x.numel()
        del x, grad
    assert_tiled(run.report(), "mse_loss_backward")


@pytest.mark.one_in(3)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("factors", [(4, 4, 2), (1.5, 3, 1), (1, 2, 2), (0.5, 0.7, 2)])
@pytest.mark.parametrize("mode", ["linear", "bilinear", "bicubic", "trilinear"])
def test_an_infinity_spreads_through_interpolation_as_in_the_kernel(mode, factors, aligned):
    rank = {"linear": 1, "trilinear": 3}.get(mode, 2)
    x = in_layout(randn(2, 4, *[9, 7, 5][:rank]), "channels_last" if aligned else "contiguous")
    for channel, place in enumerate([0, 1, x[0, 0].numel() // 2, -1]):
        x[0, channel][torch.unravel_index(torch.tensor(place) % x[0, 0].numel(), x.shape[2:])] = inf

    def resized(t):
        return F.interpolate(t, scale_factor=factors[:rank], mode=mode, align_corners=aligned)

    check(resized, x, ops=f"upsample_{mode}{rank}d", tile=x.nbytes // 12)


def test_indexing_keeps_the_sign_of_zero(device):
    def program():
        x, rows = -torch.zeros(300, device=device), torch.arange(0, 300, 7, device=device)
        return 1 / x[rows], 1 / x.gather(0, rows), 1 / x.index_add(0, rows, x[: len(rows)])

    assert_same(program, "index gather index_add", device)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn])
def test_types_without_arithmetic_can_be_indexed(dtype):
    x, rows = torch.randint(16, (300, 3)), torch.arange(0, 300, 7)
    try:
        x.to(dtype)[rows]
    except RuntimeError:
        pytest.skip("this PyTorch cannot index that type")
    assert_same(lambda: x.to(dtype)[rows].float(), "index", tile=64)


@needs_sized_storages
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.complex128])
def test_a_view_as_another_type_is_read_and_written_in_tiles(dtype, device):
    def program():
        x = randn(20, 3, 6, device=device).round() * 2
        other = x.view(dtype)
        other[3:5] = other[10:12]
        return x + 1, other[1::2].clone()

    assert_same(program, "copy clone", device)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("tile", [None, 256])
def test_kernels_that_conjugate_lazily_inside(inference, tile):
    z = torch.complex(randn(9, 6), randn(9, 6))

    def program():
        with torch.inference_mode(inference):
            return torch.linalg.pinv(z * 2), torch.linalg.vecdot(z * 2, z), torch.cov(z * 2)

    want = program()
    with fullres.budget("1GiB", tile=tile, device="cpu"):
        got = program()
    torch.testing.assert_close(got, want, **CLOSE)


REFUSED = {
    "overlap": lambda x: x[1:].add_(x[:-1]),
    "broadcast overlap": lambda x: x.sub_(x[0]),
    "transposed overlap": lambda x: x.copy_(x.t()),
    "padding too large": lambda x: F.pad(x.half(), (1, 1), value=-1e9),
    "filling too large": lambda x: x.fill_(1.0).half().fill_(1.0).fill_(1e9),
    "mask value too large": lambda x: x.half().masked_fill(x > 0, 1.0).masked_fill(x > 0, -1e9),
    "complex mask value": lambda x: x.masked_fill(x > 0, torch.tensor(1j)),
    "no dilation": lambda x: F.conv2d(x[None], x[None, None, :2, :2], dilation=0),
    "pooling integers": lambda x: F.avg_pool2d(x.int()[None], 2),
    "multiplying truth values": lambda x: (x > 0) @ (x > 0),
    "gathering out of range": lambda x: x.gather(0, torch.full((20, 20), 20)),
    "selecting rows out of range": lambda x: x.index_select(0, torch.tensor([20])),
    "selecting columns out of range": lambda x: x.index_select(1, torch.tensor([20])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_pytorch_refuses_is_refused_at_the_call(name):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        REFUSED[name](torch.ones(20, 20))
    with tiled(256):
        x = torch.ones(20, 20) * 1
        assert is_virtual(x)
        with pytest.raises(plain.type) as ours:
            REFUSED[name](x)
    assert ours.type is plain.type
    assert x.eq(1).all()


def test_a_refused_fill_leaves_the_values():
    with tiled(256):
        x = torch.ones(20, 20, dtype=torch.int16) * 2
        with pytest.raises(RuntimeError, match="overflow"):
            x.fill_(1e9)
    assert x.eq(2).all()


def test_an_overlap_that_pytorch_misses_gives_its_values():
    def program():
        x = randn(20, 20) * 2
        x[:, 1:] += x[:, :-1]
        return x

    assert_same(program, "mul")


def test_interleaved_views_are_no_overlap(device):
    with tiled(256, device=device):
        x = torch.ones(20, 20, device=device) * 2
        x[:, ::2] += x[:, 1::2]
        assert is_virtual(x)
    assert x[3, :2].tolist() == [4, 2]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("room", [None, 0])
def test_deferred_work_does_not_see_a_later_write_to_a_sparse_tensor(layout, room):
    dense = randn(20, 20)
    sparse = dense.to_sparse(layout=layout)
    with tiled(256, room=room):
        doubled = sparse.values() * 2
        assert is_virtual(doubled)
        randn(40, 40).mul(2).sum().item()  # without room, this spills the values
        sparse.neg_()
    torch.testing.assert_close([doubled, sparse.to_dense()], [dense.flatten() * 2, -dense])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_a_tensor_is_made_from_elements_of_a_virtual_one(dtype, device):
    with tiled(256, device=device):
        x = torch.arange(1200, device=device).view(30, 40).to(dtype).clone()
        made = torch.tensor([x[0, 0], x[1, 1]])
        assert is_virtual(x)
    assert made.tolist() == torch.tensor([0, 41]).to(dtype).tolist()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("traced", [False, True], ids=["a weight", "a constant"])
def test_torchscript_saves_virtual_tensors(traced):
    file, x = io.BytesIO(), torch.ones(30)
    with tiled(256):
        layer, constant = nn.Linear(30, 30, bias=False), torch.ones(30, 30).cumsum(0)
        layer.weight = nn.Parameter(constant.clone())
        script = torch.jit.trace(lambda t: constant @ t, x) if traced else torch.jit.script(layer)
        assert is_virtual(constant if traced else layer.weight)
        torch.jit.save(script, file)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), constant @ x)


@needs_sized_storages
def test_a_deep_copy_stays_virtual_and_keeps_its_views(device):
    with tiled(256, device=device):
        x = torch.ones(20, 20, device=device) * 2
        assert x.untyped_storage().nbytes() == 1600
        whole, row = copy.deepcopy([x, x[3]])
        row += 1
        assert is_virtual(x)
        assert is_virtual(whole)
    assert (x.sum(), whole.sum()) == (800, 820)


def test_a_storage_that_python_holds_can_be_read_and_written():
    with tiled(256):
        x = torch.ones(40, 40, dtype=torch.uint8) * 2
        storage = x.untyped_storage()
        before = x + 1
        assert storage[5] == 2
        storage.fill_(7)
    assert (before.unique(), x.unique()) == (3, 7)


def test_a_later_demand_for_determinism_refuses_no_earlier_op():
    x, places = randn(1, 4, 8, 8), torch.arange(64).view(8, 8).expand(1, 4, 8, 8)

    def program():
        y = F.max_unpool2d(x, places, 2)
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(RuntimeError, match="deterministic"):
                F.max_unpool2d(x, places, 2)
            return y.sum(1).tolist()
        finally:
            torch.use_deterministic_algorithms(False)

    assert_same(program, "max_unpool2d")


TRANSFORMS = {
    "grad": torch.func.grad,
    "hessian": torch.func.hessian,
    "jvp": lambda f: lambda w: torch.func.jvp(f, (w,), (w,)),
    "per sample": lambda f: lambda w: torch.func.vmap(torch.func.grad(f))(torch.stack([w, -w])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("room", [None, 0])
def test_function_transforms(name, room, device):
    x, weights = randn(1, 1, 12, 12, device=device), randn(3, device=device)

    def loss(w):
        return (F.conv2d(x * w[0], w.view(1, 1, 1, 3)).tanh() * w[2]).square().mean()

    want = TRANSFORMS[name](loss)(weights)
    with tiled(512, room=room, device=device) as run:
        got = TRANSFORMS[name](loss)(weights)
    assert_tiled(run.report(), "convolution tanh")
    torch.testing.assert_close(got, want, **CLOSE)


def add_patches(steps):
    x = torch.zeros(2, 16 * steps // 8 + 16, 144)
    for step in range(steps):
        i, j = 16 * (step // 8), 16 * (step % 8)
        x[:, i : i + 32, j : j + 32] += step
    return x


def add_at_indices(steps):
    x = torch.zeros(20 * steps, 144)
    for step in range(steps):
        x[torch.arange(20 * step, 20 * step + 20)[:, None], torch.arange(0, 144, 2)] += step
    return x


def sample_rows(steps):
    x = torch.ones(8 * steps, 512).cumsum(0) + 1
    return [x[[step, -step]].sum().item() for step in range(steps)]


def diffuse(steps):
    x = torch.arange(64.0).view(8, 8).repeat(8, 8)
    for _ in range(steps // 8):
        x = (x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1)) / 4
    return x


@pytest.mark.parametrize("loop", [add_patches, add_at_indices, sample_rows, diffuse])
def test_the_work_of_a_loop_grows_with_its_length_and_no_faster(loop, monkeypatch):
    work, run_steps = [], pipeline.run_tile

    def counted(group, steps, *rest):
        work[-1] += sum(step.nbytes for step in steps if not step.arguments)
        return run_steps(group, steps, *rest)

    monkeypatch.setattr(pipeline, "run_tile", counted)
    monkeypatch.setattr("fullres.ops.primitives.subscript._BYTES_PER_READ", 1 << 14)
    for steps in (16, 64):
        work.append(0)
        assert_same(lambda steps=steps: loop(steps), "add|index", tile=8192)
    assert 0 < work[1] < 7 * work[0]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_gradient_penalty_tiles_its_weight_gradients(stride, device, monkeypatch):
    def penalty(x, weight):
        y = F.conv2d(x, weight, None, stride, 1, (1, 2)).tanh()
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square()

    kernels, build = [], convolution.Problem.correlate

    def noted(problem, *args):
        kernels.append(problem.weight.shape[2:])
        return build(problem, *args)

    monkeypatch.setattr(convolution.Problem, "correlate", noted)
    inputs = randn(2, 2, 22, 25), randn(3, 2, 3, 3)
    check(penalty, *inputs, ops="convolution", tile=4000, device=device)
    assert set(kernels) == {(3, 3)}


@pytest.mark.parametrize(
    "extreme",
    [
        lambda y: y.amax((2, 3)),
        lambda y: y[:, 1:].min(),
        lambda y: torch.linalg.vector_norm(y, inf, 3),
        lambda y: y.scatter_reduce(2, torch.zeros_like(y).long(), y, "amax", include_self=False),
    ],
)
def test_an_extreme_is_found_again_when_a_convolution_does_not_repeat_its_bits(
    extreme, monkeypatch, device
):
    compute, noise = convolution.ConvFprop.compute, count()
    monkeypatch.setattr(
        convolution.ConvFprop, "compute", lambda *args: compute(*args) * (1 + 1e-15 * next(noise))
    )
    monkeypatch.setattr(CostModel, "flops", lambda costs, dtype: 1e18)  # so that it is recomputed
    check(
        lambda x, w: extreme(F.conv2d(x, w)), randn(1, 1, 16, 16), randn(8, 1, 1, 1),
        ops="convolution", tile=2048, room=0, device=device,
    )  # fmt: skip


@pytest.mark.gpu
def test_subscripts_and_scalars_may_stay_on_the_host():
    def program():
        x, rows = randn(20, 30, device="cuda") * 2, torch.tensor([1, 5, 19])
        x[rows, rows.cuda()] = 1
        x[0, [1, 2]] = 7.0
        x[torch.arange(20) % 7 == 3] = torch.tensor(2.0, dtype=x.dtype)
        return x[:, rows], x.index_fill(1, rows.cuda(), torch.tensor(3.0))

    assert_same(program, "index index_put|_index_put_impl index_fill", "cuda")


@pytest.mark.gpu
def test_numpy_takes_a_copy_and_leaves_the_tensor_virtual():
    with tiled(256, device="cuda"):
        x = torch.ones(20, 30, device="cuda") * 2
        assert x.numpy(force=True).sum() == 1200
        with pytest.raises(TypeError, match="cuda"):
            x.numpy()
        assert is_virtual(x)
