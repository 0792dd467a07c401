"""Each case runs on seeded shapes of 1, 2 and 3 spatial dimensions, in several layouts."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import (
    any_layout,
    assert_tiled,
    check,
    engine,
    honours_conjugates,
    in_layout,
    is_virtual,
    randn,
    seeds,
    tiled,
)
from torchvision.ops import deform_conv2d, roi_align


def labels(x):
    count = x[:, 0].numel()
    return (torch.arange(count, device=x.device) * 7 % (x.shape[1] + 1) - 1).view(x[:, 0].shape)


def places(x, axis, count=9):
    return torch.arange(count, device=x.device) * 5 % x.shape[axis]


def row(x):
    return x[0].flatten(1)[:, 0]


def batch_norm(training):
    def case(x, y):
        mean, var = row(y).detach().clone(), row(y).detach().abs() + 1
        return F.batch_norm(x + 1e3, mean, var, row(y), row(x), training), mean, var

    return case


def assigned(x, y):
    z = x * 2
    z[:, places(x, 1, 2)] = y[:, :2]
    z[z > 2] = 0.5
    return z


def assigned_by_mask(x, y):
    z = x * 2
    z[y > 0] = y[y > 0].sin()
    z[:, y[0] > 1] = x.flatten(1)[:, :1]
    z[:, y[1] < -1] = 3
    z[y > 9] = x[y > 9]
    return z


def planes(x):
    return x.flatten(3) if x.dim() > 3 else x[..., :30].unflatten(2, (5, 6))


def refolded(x, y):
    window = {"kernel_size": (3, 2), "padding": 1, "stride": (2, 1)}
    return F.fold(F.unfold(planes(x), **window).sin(), planes(x).shape[2:], **window)


def unpooled(x, y):
    pooled, indices = F.max_pool2d(planes(x), 2, return_indices=True)
    return F.max_unpool2d(pooled.sin(), indices, 2, output_size=planes(x).shape[2:])


def points(x):
    return x.flatten(2).mT[:, :30]


def attention(x, y):
    q, k = (t.flatten(2).unsqueeze(3) * torch.arange(4, device=x.device) for t in (x, y))
    return F.scaled_dot_product_attention(q[:, :, :40], k[:, :, :30], k[:, :, :30].cos())


def pad(mode):
    return lambda x, y: F.pad(x, (2, 1, 0, 2, 1, 1)[: 2 * x.dim() - 4], mode)


def scattered(reductions, include_self):
    def case(x, y):
        rows = places(x, 2, x.shape[2]).view(-1, *[1] * (x.dim() - 3)) // 2
        indices = rows.expand(x.shape), (rows + labels(x).unsqueeze(1) + 1).expand(x.shape) // 2
        return [
            x.scatter_reduce(2, indices[i % 2], y, reduction, include_self=include_self)
            for i, reduction in enumerate(reductions)
        ]

    return case


def imaginary_part_assigned(x, y):
    z = torch.complex(x, y)
    z.imag[:, 1:] = x[:, :-1]
    z.conj()[:, :1] = torch.complex(y, x)[:, 1:2]
    return torch.view_as_real(z * z), z.conj().imag * 2


def last(x):
    return x.dim() - 1


# The ops that must be tiled, and a function of two tensors of one shape.
CASES = {
    "pointwise": {
        "add mul relu threshold_backward": lambda x, y: (x + 2 * y).relu() * x,
        "div sub": lambda x, y: (x - y[:1, :, :1]) / (y[..., :1].abs() + 1),
        "hardtanh hardtanh_backward": lambda x, y: F.relu6(x * 4, inplace=True),
        "leaky_relu_backward hardswish": lambda x, y: F.leaky_relu(x) * F.hardswish(y),
        "gelu_backward silu_backward": lambda x, y: F.gelu(x) + F.silu(y),
        "_prelu_kernel _prelu_kernel_backward": lambda x, y: F.prelu(x, row(y)),
        "masked_fill where": lambda x, y: (x * 1).masked_fill_(y > 0, 3).where(x > 0, y),
        "_to_copy": lambda x, y: (x * 9).long().double() * y,
        "copy zeros_like": lambda x, y: torch.zeros_like(x).copy_(y[:1]) * x,
        "log_sigmoid_backward": lambda x, y: F.logsigmoid(x),
        "huber_loss huber_loss_backward": lambda x, y: F.huber_loss(x, y, reduction="none"),
        "mse_loss mse_loss_backward": lambda x, y: F.mse_loss(x, y),
        "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(
            x, y.sigmoid(), reduction="sum"
        ),
    },
    "reduce": {
        "sum": lambda x, y: (x.sum(), x.sum(1), x.sum((0, last(x)), keepdim=True)),
        "mean": lambda x, y: (x.mean(), x.mean(tuple(range(2, x.dim())))),
        "amax amin max": lambda x, y: (x.amax(-1), x.round().amin((0, 1)), x.max()),
        "max argmin": lambda x, y: (*x.round().max(1), y.round().argmin(), y.round().argmin(-1)),
        "var std_mean": lambda x, y: ((x + 1e4).var((0, 2)), *torch.std_mean(y, correction=0)),
        "linalg_vector_norm": lambda x, y: (x.norm(), x.norm(1, dim=1), y.norm(torch.inf)),
        "any all": lambda x, y: (x.round().any(1), (x + 9).all()),
        "aminmax count_nonzero": lambda x, y: (
            *x.detach().aminmax(dim=1),
            y.round().count_nonzero((0, 2)),
        ),
        "prod nansum": lambda x, y: (
            x.prod(1),
            (y / 99 + 1).prod(),
            y.where(x > 0, torch.nan).nansum(2),
        ),
        "logsumexp cumsum": lambda x, y: (x.logsumexp((1, 2)), y.cumsum(-1)),
        "_log_softmax nll_loss*_forward": lambda x, y: F.cross_entropy(
            x, labels(x), ignore_index=-1
        ),
        "_log_softmax_backward_data nll_loss*_backward": lambda x, y: F.cross_entropy(
            x, labels(x), row(y).detach().abs(), ignore_index=-1, reduction="none"
        ),
    },
    "normalise": {
        "*_batch_norm *_batch_norm_backward": batch_norm(training=True),
        "*_batch_norm native_batch_norm_backward": batch_norm(training=False),
        "native_group_norm native_group_norm_backward": lambda x, y: F.group_norm(
            x, 2, row(y), row(x)
        ),
        "*_batch_norm_backward": lambda x, y: F.instance_norm(x, weight=row(y)),
        "native_layer_norm native_layer_norm_backward": lambda x, y: F.layer_norm(
            x, x.shape[2:], y[0, 0], y[1, 1]
        ),
        "_softmax _softmax_backward_data": lambda x, y: (x.softmax(1), y.flatten(1).softmax(1)),
    },
    "layout": {
        "cat": lambda x, y: (torch.cat([x, y[:, :1], x], 1), torch.cat([x, y], -1)),
        "stack": lambda x, y: torch.stack([x, y], 2),
        "constant_pad_nd": lambda x, y: F.pad(x, (2, -1, 0, 3), value=1.5),
        "reflection_pad?d reflection_pad?d_backward": pad("reflect"),
        "replication_pad?d replication_pad?d_backward": pad("replicate"),
        "copy": pad("circular"),
        "flip roll": lambda x, y: (x.flip(1, -1), y.roll((2, -3), (1, -1)), x.roll(5)),
        "rot90": lambda x, y: [x.rot90(turns, (-1, 1)) for turns in range(-1, 4)],
        "slice_backward select_backward": lambda x, y: (x * y)[1, 1:, ::2] * 2,
        "repeat": lambda x, y: x.repeat(2, 1, *[2] * (x.dim() - 2)),
        "clone": lambda x, y: (x * y).transpose(1, -1).reshape(2, -1)[:, 3:] + 1,
        "sin": lambda x, y: ((x * y).unfold(-1, 3, 2).sin(), (x + y).diagonal(0, 1, 2).sin()),
        "unfold_backward": lambda x, y: (
            x.unfold(-1, 3, 2) * 2,
            y.unfold(2, 2, 3).unfold(1, 3, 1) * 2,
        ),
        "im2col col2im": refolded,
        "pixel_shuffle pixel_unshuffle": lambda x, y: F.pixel_shuffle(x.flatten(2)[..., None], 2),
    },
    "contract": {
        "mm": lambda x, y: x.flatten(1).t() @ y.flatten(1)[:, :9],
        "addmm": lambda x, y: F.linear(x.flatten(0, -2), y.flatten(0, -2)[:4], row(y)),
        "bmm": lambda x, y: x.flatten(2) @ y.flatten(2).mT,
        "*softmax|*attention*": attention,
        "_cdist_forward _cdist_backward": lambda x, y: torch.cdist(
            points(x), points(y)[:1, 22:], 1
        ),
        "_euclidean_dist": lambda x, y: torch.cdist(points(x), points(y)[:, 22:]),
    },
    "gather": {
        "index index_put": lambda x, y: (x[:, places(x, 1)], y[places(y, 0), :, places(y, 2) - 1]),
        "index_put": assigned,
        "max_unpool2d": unpooled,
        "sort scatter": lambda x, y: (*x.round().sort(-1), *y.round().sort(dim=2, stable=True)),
        "index_select index_add": lambda x, y: x.index_select(2, places(x, 2)),
        "gather scatter_add": lambda x, y: x.gather(1, labels(x).clamp(min=0).unsqueeze(1)),
        "embedding embedding_dense_backward": lambda x, y: F.embedding(
            labels(x) + 1, y.flatten(0, 1).flatten(1)[:, :5], padding_idx=1
        ),
    },
}
CASES["scatter"] = {
    "scatter_reduce": scattered(["sum", "mean", "amax", "amin", "prod"], include_self=True),
    "scatter_reduce gather": scattered(["mean", "amax", "prod"], include_self=False),
    "scatter_add scatter": lambda x, y: (
        x.scatter_add(2, places(x, 2, 4).view(1, 1, 4, *[1] * (x.dim() - 3)), y.detach()),
        x.scatter(1, labels(x).clamp(min=0).unsqueeze(1)[1:], 2.5),
    ),
    "index_reduce": lambda x, y: x.index_reduce(2, places(x, 2, x.shape[2]) // 2, y, "amax"),
    "index_copy index_fill take": lambda x, y: (
        x.index_copy(1, places(x, 1, 2), y[:, :2]).index_fill(2, places(x, 2, 2) - 1, 3),
        y.detach().take(labels(y) * 9),
    ),
}
CASES["complex"] = {
    "complex mul abs": lambda x, y: (torch.complex(x, y) * torch.complex(y, x).conj()).abs(),
    "exp sum": lambda x, y: torch.view_as_real(torch.complex(x, y).exp()).sum(1),
    "angle": lambda x, y: torch.view_as_complex(torch.stack([x, y], -1)).angle(),
    "linalg_vector_norm": lambda x, y: torch.polar(x, y).norm(dim=1),
    "bmm": lambda x, y: (points(torch.complex(x, y)).mH @ points(torch.complex(y, x))).imag,
    "copy": imaginary_part_assigned,
    "_fft_c2c": lambda x, y: torch.fft.ifft2(torch.complex(x, y), norm="ortho").real,
    "_fft_r2c _fft_c2r": lambda x, y: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(y)),
}
CASES["masks"] = {
    "index index_put": lambda x, y: (x[y > 0], x[y[:, :, 1:].flatten(2).amax(2) > 1], x[y > 9]),
    "index": lambda x, y: (x[:, y[0] > 1], x[:, :, y[0, 0] > 0], x.movedim(1, -1)[y[:, 0] > 0]),
    "index_put": assigned_by_mask,
    "masked_select masked_scatter": lambda x, y: (
        x.masked_select(y[:1] > 0),
        x.masked_scatter(y[0] > 0, y),
    ),
    "nonzero": lambda x, y: (x.round().nonzero(), *torch.where(y > 2), (y > 9).nonzero()),
}
WITHOUT_A_RULE = {"arange", "diagonal_backward"}
EVERY_CASE = [
    pytest.param(ops, function, id=f"{family}-{ops.replace(' ', '+')}")
    for family, cases in CASES.items()
    for ops, function in cases.items()
]


@pytest.mark.parametrize("seed", seeds(4, quick=[1, 3]))
@pytest.mark.parametrize(("ops", "function"), EVERY_CASE)
def test_against_the_whole_op(ops, function, seed, device):
    if function in CASES["complex"].values() and not honours_conjugates(device):
        pytest.skip("this device is no reference for complex gradients")
    seed += len(ops) % 3 if seed == 3 else 0  # the last one spills, in any of the three ranks
    rng, rank = random.Random(f"{ops}{seed}"), seed % 3 + 1
    shape = [
        rng.randint(2, 3),
        4,
        *[rng.randint(*((31, 60), (6, 11), (4, 5))[rank - 1]) for _ in range(rank)],
    ]
    x, y = (any_layout(rng, randn(*shape)) for _ in range(2))
    spill = {"room": x.nbytes // 2} if seed > 2 else {}
    tile = x.nbytes // rng.choice([5, 12, 30])
    report = check(function, x, y, ops=ops, tile=tile, device=device, rtol=1e-7, atol=1e-8, **spill)
    assert {entry.op for entry in report.ops_whole} <= WITHOUT_A_RULE


@pytest.mark.parametrize("op", [F.softmax, F.log_softmax, torch.ops.aten._safe_softmax])
def test_softmax_in_two_passes(op, device, monkeypatch):
    monkeypatch.setattr("fullres.ops.aten.softmax._LONGEST_ROW", 30)
    monkeypatch.setattr("fullres.ops.aten.softmax._LONGEST_COLUMN", 8)
    hidden = torch.zeros(20, 40, dtype=torch.float64, device=device)
    hidden[:15, 3] = hidden[:, 7] = hidden[5, :33] = hidden[9] = -torch.inf

    def lines(x):
        x = x * 300 + hidden
        return op(x, 0), op(x, 1), op(x.T, 1)

    ops = "*softmax *softmax_backward_data"
    check(lines, randn(20, 40), ops=ops, tile=800, device=device)
    check(lambda x: op(x, 0) * op(x, 1), randn(20, 24), ops=ops, tile=800, device=device)


@pytest.mark.parametrize("seed", range(4))
def test_roi_align(seed, device):
    rng = random.Random(seed)
    corners = torch.rand(7, 2, dtype=torch.float64) * 30 - 4
    boxes = torch.cat([torch.randint(2, (7, 1)), corners, corners + rng.uniform(3, 20)], 1)
    options = {"sampling_ratio": rng.choice([-1, 2]), "aligned": bool(seed % 2)}
    check(
        lambda t: roi_align(t, boxes.to(device), 3, 0.5, **options),
        any_layout(rng, randn(2, 6, 13, 15)),
        ops="roi_align _roi_align_backward", tile=700, device=device,
    )  # fmt: skip


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(rank, padding, device):
    x, grid = randn(2, 4, *[6] * rank), randn(2, *[5] * rank, rank)
    check(
        lambda t, g: F.grid_sample(t, g, padding_mode=padding, align_corners=False), x, grid,
        ops=f"grid_sampler_{rank}d grid_sampler_{rank}d_backward", tile=600, device=device,
    )  # fmt: skip


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_affine_grid(rank, aligned, device):
    size = (3, 2, *[9, 7, 5][:rank])
    check(
        lambda theta: F.affine_grid(theta, size, aligned), randn(3, rank, rank + 1),
        ops="affine_grid_generator bmm", tile=600, device=device,
    )  # fmt: skip


@pytest.mark.parametrize("seed", seeds(8, quick=range(4)))
def test_deformable_convolution(seed, device):
    rng = random.Random(seed)
    kernel, groups, offset_groups = (
        (rng.randint(1, 3), rng.randint(2, 3)),
        *rng.sample([1, 2, 1], 2),
    )
    bounds = {"stride": (1, 2), "padding": (0, 2), "dilation": (1, 2)}
    options = {name: [rng.randint(*ends) for _ in "yx"] for name, ends in bounds.items()}
    x, weight = any_layout(rng, randn(2, 4, 17, 13)), randn(6, 4 // groups, *kernel)
    space = F.conv2d(x, weight, groups=groups, **options).shape[2:]
    count = offset_groups * kernel[0] * kernel[1]
    offsets = randn(2, 2 * count, *space) * [0, 0.4, 2, 30][seed % 4]  # zero is how training starts
    masks = [randn(2, count, *space)] * (seed % 3 > 0)
    check(
        lambda x, offsets, weight, bias, mask=None: deform_conv2d(
            x, offsets, weight, bias, mask=mask, **options
        ),
        x, offsets, weight, randn(6), *masks,
        ops="deform_conv2d _deform_conv2d_backward", tile=3000, device=device,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_a_large_signal_is_transformed_in_passes(name, monkeypatch):
    monkeypatch.setattr("fullres.ops.aten.fft._LARGEST_SIGNAL", 20)

    def transform(x, y):
        signal = x if name == "rfftn" else torch.complex(x, y)
        return getattr(torch.fft, name)(signal, dim=(2, 0, 1), norm="ortho").abs()

    check(transform, randn(6, 7, 8), randn(6, 7, 8), ops="_fft_*")


@pytest.mark.slow
def test_roi_align_on_many_masks_of_one_channel(device):
    corners = torch.rand(9, 2, dtype=torch.float64) * 8
    boxes = torch.cat([torch.randint(30, (9, 1)), corners, corners + 6], 1).to(device)
    x = randn(30, 1, 256, 256, device=device)  # more than the largest tile of this budget
    options = {"tile": 1 << 20, "limit": "256MiB", "device": device}
    check(lambda t: roi_align(t, boxes, 2), x, ops="roi_align _roi_align_backward", **options)
    with tiled(**options) as run:
        masks = torch.ones(300, 1, 512, 512, device=device)  # a broadcast larger than the budget
        assert roi_align(masks, boxes.float(), 2).eq(1).all()
    assert run.report().peak_bytes <= run.report().budget_bytes


def test_an_image_without_objects_materializes_nothing(device):
    def nothing(x):
        y, none = x * 2, torch.zeros(0, dtype=torch.int64, device=x.device)
        y[none] = x[none]
        return y, y[none], roi_align(y, x.new_zeros(0, 5), 3)

    report = check(nothing, randn(2, 6, 13, 15), ops="index _roi_align_backward", device=device)
    assert {entry.op for entry in report.ops_whole} <= WITHOUT_A_RULE


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_topk_gives_the_very_elements(dtype, device):
    x = torch.stack([torch.randperm(60) for _ in range(50)]).to(device, dtype)
    x = x * -(1 << 55) if dtype == torch.int64 else x
    with tiled(2000, device=device) as run:
        got = x.topk(7, largest=False), x.T.topk(3, 0)
    assert_tiled(run.report(), "topk")
    torch.testing.assert_close(got, (x.topk(7, largest=False), x.T.topk(3, 0)), rtol=0, atol=0)


def test_a_product_ignores_a_bias_whose_factor_is_zero(device):
    def scaled(a, b):
        return torch.baddbmm(a.new_full((2, 9, 11), torch.nan), a, b, beta=0, alpha=0.3)

    check(scaled, randn(2, 9, 20), randn(2, 20, 11), ops="baddbmm", device=device)


def test_topk_breaks_ties_as_the_whole_op_does():
    check(
        lambda t: (*t.round().topk(3, 0), *t.round().topk(40)),
        randn(70, 300),
        ops="topk",
        tile=4000,
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed"])
def test_a_read_through_a_mask_has_the_plain_strides(layout):
    x = in_layout(randn(3, 4, 9, 8), layout)

    def strides():
        y = x * 2
        reads = y[:, y[0] > 0], y[y[:, :, 0, 0] > 0], y[:, y[0, :, :, 0] > 0], y.nonzero()
        return [read.stride() for read in reads], reads

    want, _ = strides()
    with tiled(256):
        got, reads = strides()
        assert all(map(is_virtual, reads))
    assert got == want


def test_too_few_values_for_a_mask_raise_and_change_nothing():
    with tiled(256):
        x = torch.ones(20, 30) * 2
        with pytest.raises(RuntimeError, match=r"shape \[7\] cannot be broadcast .* \[600\]"):
            x[x > 0] = torch.zeros(7)
        with pytest.raises(RuntimeError, match="selects 600 elements, but the source has only 7"):
            x.masked_scatter_(x > 0, torch.zeros(7))
    assert x.eq(2).all()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed"])
def test_dropout_on_a_cpu(layout):
    def twice(x):
        return F.dropout(x * 2, 0.1), F.dropout(x + 1, 0.7), torch.rand(3)

    x = in_layout(randn(3, 5, 41, 37), layout)
    assert check(twice, x, ops="bernoulli", tile=30_000, room=90_000).ops_tiled["bernoulli"] == 2


def test_a_dropout_mask_is_kept_as_bits():
    with tiled(1 << 14):
        x = (randn(1 << 16) + 1).requires_grad_()
        before = engine().pool.resident
        dropped = F.dropout(x, 0.5)
        assert engine().pool.resident - before == x.numel() // 8
        assert 0.45 < (dropped == 0).double().mean() < 0.55
