"""Lowers a GPU's budget from a program's plain peak to a tenth of it, and marks each cliff.

A cliff is a step that takes far longer than in the next larger budget, and than PCIe explains.
"""

import argparse
import gc
import sys
import time
from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
from torch.nn import functional

import fullres
from fullres.sizes import format_size

from . import markdown
from .workloads import LARGE

SHARES = 1, 0.7, 0.5, 0.33, 0.2, 0.14, 0.1
_CLIFF = 2  # times the step in the budget before
_STEPS = 3


def training(name):
    workload = LARGE[name]
    model, (x, target) = workload.network(), workload.batch(workload.shapes["card"])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step():
        workload.loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def attention(attend, shape, dtype):
    inputs = [torch.ones(shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    return lambda: sum(g.sum() for g in torch.autograd.grad(attend(*inputs).sum(), inputs))


def as_products(q, k, v):
    return (q @ k.mT * 0.1).softmax(-1) @ v


def chunked_attention():
    q, k, v = (torch.ones(1, 40, 50_400, 128, dtype=torch.half) for _ in range(3))
    return lambda: torch.cat([as_products(part, k, v) for part in q.split(256, 2)[:8]], 2).sum()


def neighbours():
    points = torch.ones(30_000, 64)
    return lambda: torch.cdist(points, points).topk(20, largest=False).indices.sum()


def dual_softmax():
    features = torch.ones(20_000, 256)

    def step():
        scores = features @ features.T
        return (scores.softmax(0) * scores.softmax(1)).max(1).values.sum()

    return step


def spectrum():
    volume = torch.ones(512, 768, 768)
    return lambda: torch.fft.irfftn(torch.fft.rfftn(volume) * 0.5).sum()


def windows():
    patch = torch.ones(14, 96, 96, 96)

    def step():
        total = patch.new_zeros(14, 384, 384, 384)
        for z, y, x in product(range(0, 289, 72), repeat=3):
            total[:, z : z + 96, y : y + 96, x : x + 96] += patch
        return total.argmax(0).sum()

    return step


PROGRAMS = {
    **{name: partial(training, name) for name in LARGE},
    "fused-attention": partial(
        attention, functional.scaled_dot_product_attention, (1, 8, 65_536, 128), torch.half
    ),
    "attention-as-products": partial(attention, as_products, (1, 4, 10_000, 64), torch.float32),
    "chunked-attention": chunked_attention,
    "neighbours": neighbours,
    "dual-softmax": dual_softmax,
    "spectrum": spectrum,
    "windows": windows,
}


def measure(build, limit=None):
    """Return the last step's seconds, the peak, and on the simulated card that step's counts."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    counters = getattr(sys.modules.get("card_kernels"), "counters", dict)
    with fullres.budget(limit, device="cuda") if limit else nullcontext():
        with torch.device("cuda"):
            step = build()
        for _ in range(_STEPS):
            torch.cuda.synchronize()
            began, before = time.perf_counter(), counters()
            step()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - began
        counts = {name: count - before[name] for name, count in counters().items()}
        peak = torch.cuda.max_memory_reserved()
        del step
    return seconds, peak, counts


def pcie_rate():
    """Return the bytes per second from pinned memory to the GPU."""
    source = torch.empty(1 << 26, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    began = time.perf_counter()
    target.copy_(source)
    torch.cuda.synchronize()
    return source.nbytes / (time.perf_counter() - began)


def sweep(name, shares, rate):
    """Print one program's table, and return how many cliffs it has."""
    plain, peak, _ = measure(PROGRAMS[name])
    print(f"\n### {name}: {plain:.3f} s in {format_size(peak)} without fullres\n")
    print(markdown.header("budget", "step", "over plain", "kernels", "moved", "verdict"))
    before, cliffs = plain, 0
    for share in sorted(shares, reverse=True):
        limit = int(share * peak)
        try:
            seconds, _, counts = measure(PROGRAMS[name], limit)
        except fullres.BudgetError:
            print(markdown.row(format_size(limit), *[""] * 4, "BudgetError"), flush=True)
            cliffs += 1
            continue
        moved = int(counts.get("up_bytes", 0) + counts.get("down_bytes", 0))
        is_cliff = seconds > _CLIFF * max(before, moved / rate)
        cells = format_size(limit), f"{seconds:.3f} s", f"{seconds / plain:.2f}"
        cells += (f"{counts['kernels']:.0f}", format_size(moved)) if counts else ("", "")
        print(markdown.row(*cells, "cliff" * is_cliff), flush=True)
        before, cliffs = seconds, cliffs + is_cliff
    return cliffs


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES, help="of the plain peak")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, or the simulated one: devtools/card/run --dry --gib 100 ...")
    rate = pcie_rate()
    return int(sum(sweep(name, args.shares, rate) for name in args.programs) > 0)


if __name__ == "__main__":
    sys.exit(main())
