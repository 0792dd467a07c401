"""Kernels and PCIe traffic of ops whose results exceed the budget, on the simulated card."""

import gc
import sys
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import fullres
from fullres.devices.cuda import CudaBackend
from fullres.sizes import GIB, MIB

card = sys.modules.get("card_kernels")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (card and card.DRY), reason="needs the simulated card, with --dry"),
]


def chunked_attention():
    q, k, v = (torch.ones(1, 16, 32_768, 128).half() for _ in range(3))
    return torch.cat([(part @ k.mT).softmax(-1) @ v for part in q.split(256, 2)[:4]], 2)


def attention_as_products():
    q, k, v = (torch.ones(1, 4, 8000, 64, requires_grad=True) for _ in range(3))
    ((q @ k.mT * 0.1).softmax(-1) @ v).square().sum().backward()
    return q.grad


def one_long_head():
    q, k, v = (torch.ones(1, 1, 131_072, 256, dtype=torch.half).requires_grad_() for _ in range(3))
    F.scaled_dot_product_attention(q, k, v).sum().backward()
    return q.grad + k.grad + v.grad


def neighbours():
    x = torch.ones(20_000, 64)
    return torch.cdist(x, x).topk(20, largest=False).indices


def dual_softmax():
    x = torch.ones(16_000, 64)
    scores = x @ x.T
    return (scores.softmax(0) * scores.T.softmax(0).T).max(1).values


def spectrum():
    return torch.fft.irfftn(torch.fft.rfftn(torch.ones(512, 512, 510)) * 2)


def windows():
    total = torch.zeros(8, 8192, 4096)
    for y, x in product(range(0, 7169, 896), range(0, 3073, 896)):
        total[:, y : y + 1024, x : x + 1024] += torch.ones(8, 1024, 1024)
    return total.argmax(0)


@pytest.mark.parametrize(
    ("program", "limit", "kernels", "gib"),
    [
        (chunked_attention, 800, 400, 0.2),
        (attention_as_products, 800, 900, 0.2),
        (one_long_head, 200, 22000, 12),
        (neighbours, 500, 900, 0.1),
        (dual_softmax, 800, 1500, 1.2),
        (spectrum, 500, 2000, 2.4),
        (windows, 400, 4000, 3),
    ],
)
def test_kernels_and_traffic(program, limit, kernels, gib, monkeypatch):
    monkeypatch.setattr(CudaBackend, "launch_seconds", lambda backend: 10e-6)
    gc.collect()
    torch.cuda.empty_cache()
    with fullres.budget(limit * MIB, device="cuda", host_limit="8GiB"), torch.device("cuda"):
        before = card.counters()
        program().sum().item()
        spent = {name: n - before[name] for name, n in card.counters().items()}
    assert spent["kernels"] <= kernels
    assert spent["up_bytes"] + spent["down_bytes"] <= gib * GIB
