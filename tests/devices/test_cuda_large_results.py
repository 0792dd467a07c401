"""Programs whose temporaries exceed a GPU's budget give the plain values, with its own policy."""

import gc
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, assert_tiled, randn

import fullres
from fullres.sizes import MIB

pytestmark = pytest.mark.gpu


def spectrum(x):
    volume = x[:128, None, None, 0] * x[:128, None, 1] + x[:256, 2]
    return torch.fft.ifftn(torch.fft.fftn(volume).square()).real.sum((0, 1))


def matches(x):
    scores = x @ x.roll(1, 1).T
    return (scores.softmax(0) * scores.softmax(1)).max(1)


def windows(x):
    total = x.new_zeros(8, 1024, 1024)
    for i, j in product(range(0, 769, 192), repeat=2):
        total[:, i : i + 256, j : j + 256] += x[i : i + 256].T[:, :, None] * x[j : j + 256, 0]
    return total.argmax(0)


def biased_attention(x):
    q, bias = x[None, None].clone().requires_grad_(), x[:, :1].clone().requires_grad_()
    out = (q @ q.mT + bias.T).softmax(-1) @ q
    return torch.autograd.grad(out.square().sum(), (q, bias))


PROGRAMS = {
    spectrum: "_fft_c2c",
    matches: "_softmax max",
    windows: "argmax",
    biased_attention: "bmm _softmax_backward_data",
    lambda x: torch.cdist(x, x + 1).topk(5, largest=False): "topk",
}


@pytest.mark.parametrize("program", PROGRAMS, ids=PROGRAMS.values())
def test_the_values_are_plain(program):
    x = randn(2800, 8, device="cuda")
    want = program(x)
    gc.collect()
    torch.cuda.empty_cache()
    with fullres.budget(48 * MIB + torch.cuda.memory_reserved(), device="cuda") as run:
        got = program(x)
        torch.testing.assert_close(got, want, **CLOSE | {"rtol": 1e-7})
    assert_tiled(run.report(), PROGRAMS[program])


@pytest.mark.parametrize("mask", ["causal", "padding", "learned"])
def test_fused_attention_in_parts_of_a_head(mask):
    def gradients():
        out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=mask == "causal")
        return out, torch.autograd.grad(out.square().sum(), (q, k, v, bias)[: 3 + learns])

    q, k, v = (torch.randn(1, 2, 101, 16, device="cuda", requires_grad=True) for _ in range(3))
    bias, learns = None, mask == "learned"
    if mask == "padding":
        bias = torch.arange(101, device="cuda").view(1, 1, 1, -1) < 40
    elif learns:
        bias = torch.randn(1, 2, 101, 101, device="cuda", requires_grad=True)
    want = gradients()
    with fullres.budget("1GiB", device="cuda", tile=4096) as run:
        got = gradients()
    assert_tiled(run.report(), "*attention *attention_backward")
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
