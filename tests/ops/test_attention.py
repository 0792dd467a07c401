"""Fused attention in tiles of queries and keys, with each kernel's masks and conventions."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_tiled, check, randn, tiled

from fullres.ops.aten.attention import _Attention

aten = torch.ops.aten
QUERIES, KEYS = 23, 19
LOWEST = torch.finfo(torch.float64).min


def operands(queries=QUERIES, keys=KEYS, heads=2, key_heads=2):
    return randn(2, heads, queries, 8), randn(2, key_heads, keys, 8), randn(2, key_heads, keys, 8)


def padding(fill):
    """The first sample has no key in its first tiles, and the second none in its last."""
    mask = torch.zeros(2, 1, 1, KEYS, dtype=torch.float64)
    mask[0, ..., :12] = mask[1, ..., 5:] = fill
    return mask


def with_hidden_queries(fill):
    mask = randn(1, 2, QUERIES, KEYS).masked_fill(torch.rand(QUERIES, KEYS) < 0.7, fill)
    return mask.index_fill(2, torch.tensor([0, 11]), fill)


MASKS = {
    "none": lambda: None,
    "padding": lambda: padding(-torch.inf),
    "padding by the lowest number": lambda: padding(LOWEST),
    "hidden queries": lambda: with_hidden_queries(-torch.inf),
    "hidden queries by the lowest number": lambda: with_hidden_queries(LOWEST),
    "matrix": lambda: randn(QUERIES, KEYS),
    "per query": lambda: randn(2, 2, QUERIES, 1),
}


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks_on_a_cpu(mask, causal):
    bias = MASKS[mask]()

    def attention(q, k, v):
        op = aten._scaled_dot_product_flash_attention_for_cpu
        return op(q, k, v, is_causal=causal, attn_mask=bias, scale=0.3)

    check(attention, *operands(), ops="*for_cpu *for_cpu_backward", tile=1100)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the CPU's fused kernel groups no heads")
@pytest.mark.parametrize("tile", [1100, 5000])
@pytest.mark.parametrize(("queries", "keys", "key_heads"), [(9, 30, 2), (30, 9, 1), (1, 40, 2)])
def test_grouped_heads_with_unequal_lengths(queries, keys, key_heads, tile):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    inputs = operands(queries, keys, 4, key_heads)
    check(attention, *inputs, ops="*for_cpu *for_cpu_backward", tile=tile, room=4 * tile)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_each_pair_is_visited_once_for_all_three_gradients(causal, monkeypatch):
    arguments, pairs = _Attention._arguments, ([], [])

    def counting(self, *args):
        named, mask = arguments(self, *args)
        pairs["out" in named].append(named["query"].shape[2] * named["key"].shape[2])
        return named, mask

    monkeypatch.setattr(_Attention, "_arguments", counting)
    q, k, v = (randn(1, 1, 64, 8).requires_grad_() for _ in range(3))
    with tiled(1500):
        F.scaled_dot_product_attention(q.sin(), k.sin(), v, is_causal=causal).sum().backward()
    for calls in pairs:
        assert max(calls) <= 16 * 16
        assert sum(calls) <= 64 * 64 * (5 / 8 if causal else 1)


def test_half_precision_is_as_exact_as_the_whole_kernel():
    def error(inputs):
        inputs = [t.bfloat16().requires_grad_() for t in inputs]
        out = F.scaled_dot_product_attention(*inputs)
        got = out, *torch.autograd.grad(out, inputs, slope.bfloat16())
        return torch.stack([(a.double() - b).norm() for a, b in zip(got, want)]).detach()

    inputs = [randn(1, 1, 128, 8).bfloat16().double().requires_grad_() for _ in range(3)]
    slope, out = randn(1, 1, 128, 8).bfloat16().double(), F.scaled_dot_product_attention(*inputs)
    want = out, *torch.autograd.grad(out, inputs, slope)
    plain = error(inputs)
    with tiled(1024) as run:
        ours = error(inputs)
    assert_tiled(run.report(), "*for_cpu *for_cpu_backward")
    assert (ours < 1.5 * plain).all()


def weights(q, k, bias, diagonal):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q @ k.mT / q.shape[3] ** 0.5 + (0 if bias is None else bias)
    if diagonal is not None:
        scores = scores.masked_fill(torch.ones_like(scores).triu(diagonal + 1) > 0, -torch.inf)
    return scores


def by_token(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def forward(q, k, v, bias, diagonal):
    scores, group = weights(q, k, bias, diagonal), q.shape[1] // k.shape[1]
    out = scores.softmax(3).nan_to_num(0) @ v.repeat_interleave(group, 1)
    return torch.empty_like(q).copy_(out), scores.logsumexp(3).nan_to_num(neginf=0).float()


def backward(grad, q, k, v, bias, diagonal, out, sums):
    shares, group = (weights(q, k, bias, diagonal) - sums[..., None]).exp(), len(q[0]) // len(k[0])
    slopes = shares * (grad @ v.repeat_interleave(group, 1).mT - (grad * out).sum(3, keepdim=True))
    scaled = slopes / q.shape[3] ** 0.5
    per_key = [t.unflatten(1, (-1, group)).sum(2) for t in (scaled.mT @ q, shares.mT @ grad)]
    return scaled @ k.repeat_interleave(group, 1), *per_key, slopes


@pytest.fixture
def cuda_kernels():
    """CPU kernels with the results of CUDA's, and with their demands on layout."""

    def seeds():
        return torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)

    def flash(q, k, v, dropout=0, causal=False):
        state = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
        results = forward(q, k, v, None, k.shape[2] - q.shape[2] if causal else None)
        return *results, None, None, q.shape[2], k.shape[2], *state, q.new_empty(0)

    def flash_backward(grad, q, k, v, out, sums, _, __, queries, keys, dropout, causal, *seeds):
        assert (queries, keys) == (q.shape[2], k.shape[2])
        return backward(grad, q, k, v, None, keys - queries if causal else None, out, sums)[:3]

    def efficient(q, k, v, bias, wants_sums, dropout=0, causal=False):
        if bias is not None:
            assert bias.shape == (*q.shape[:3], k.shape[2])
            assert not any(n % 8 for n in (*bias.stride()[:3], bias.storage_offset()))
        out, sums = forward(q, k, v, bias, 0 if causal else None)
        sums = F.pad(sums, (0, -q.shape[2] % 32), value=torch.inf)
        return by_token(out), sums if wants_sums else sums[..., :0], *seeds()

    def efficient_backward(grad, q, k, v, bias, out, sums, _, __, dropout, wanted, causal=False):
        _, heads, length, width = out.shape
        assert sums.shape[2] == length + -length % 32
        out = out.as_strided(out.shape, (*out.stride()[:2], heads * width, 1))
        diagonal = 0 if causal else None
        *grads, slopes = backward(grad, q, k, v, bias, diagonal, out, sums[..., :length])
        return *map(by_token, grads), slopes if wanted[3] else None

    def cudnn(q, k, v, bias, wants_sums, dropout=0, causal=False):
        out, sums = forward(q, k, v, bias, 0 if causal else None)
        twins = [tensor.to("meta") for tensor in (q, k, v)]
        declared = aten._scaled_dot_product_cudnn_attention(*twins, None, True)[1]
        sums = sums.view(declared.shape) if wants_sums else None  # versions differ in its last axis
        return out, sums, None, None, q.shape[2], k.shape[2], *seeds(), None

    def cudnn_backward(grad, q, k, v, out, sums, seed, offset, bias, *rest):
        assert rest[2:4] == (q.shape[2], k.shape[2])
        return backward(grad, q, k, v, bias, 0 if rest[5] else None, out, sums.flatten(2))[:3]

    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (flash, flash_backward, efficient, efficient_backward, cudnn, cudnn_backward):
            name, gap, end = kernel.__name__.partition("_")
            library.impl(f"_scaled_dot_product_{name}_attention{gap}{end}", kernel, "CPU")
        yield


def attend(kernel, q, k, v, bias=None, causal=False, sums=True):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return op(q, k, v, *(() if kernel == "flash" else (bias, sums)), 0.0, causal)[0]


SINGLE = {"rtol": 1e-5, "atol": 1e-5}  # These kernels return their log-sum-exps in float32.


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("tile", [1100, 2900], ids=["part of a head", "several heads"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_kernels_of_a_gpu(kernel, causal, tile):
    ops = f"*{kernel}_attention *{kernel}_attention_backward"
    inputs = operands(13, 21, key_heads=2 if kernel == "efficient" else 1)
    check(lambda *t: attend(kernel, *t, causal=causal), *inputs, ops=ops, tile=tile, **SINGLE)


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("shape", [(1, 2, QUERIES, 32), (2, 1, 1, 32)])
def test_a_learned_mask(shape, causal):
    def attention(q, k, v, bias):
        bias = bias[..., :KEYS].expand(2, 2, QUERIES, KEYS)
        return attend("efficient", q, k, v, bias, causal)

    ops = "*efficient_attention *efficient_attention_backward"
    check(attention, *operands(), randn(*shape), ops=ops, tile=1100, **SINGLE)


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_inference_asks_for_no_log_sum_exp(kernel):
    inputs = operands()
    with tiled(1100) as run:
        got = attend(kernel, *inputs, sums=False)
    assert_tiled(run.report(), f"*{kernel}_attention")
    torch.testing.assert_close(got, F.scaled_dot_product_attention(*inputs), **SINGLE)
