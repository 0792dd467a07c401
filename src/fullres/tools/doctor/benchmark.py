"""Checks each network's gradients, and times it without fullres and in budgets that it exceeds."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...api import budget
from ...devices.registry import is_host
from ...diagnostics.report import Report
from ...sizes import GIB, MIB, format_size
from ..verify.api import verify
from .finding import CHECK_ERRORS, Finding
from .networks import NETWORKS, Network

_ON_CPU, _ON_GPU = 256 * MIB, 2 * GIB  # what a plain step should hold
_SHARES = 0.9, 0.5  # of that, as budgets
_STEPS = 4  # the first is not timed
_FLOAT32_LIMIT = 0.1  # rounding flips some ReLUs, which moves gradients by up to a few percent
_REPORTED = (
    "budget_bytes", "peak_bytes", "kept_bytes", "swapped_bytes", "recomputed_bytes", "tiled_bytes",
    "bottleneck", "peak_host_bytes", "peak_disk_bytes", "times",
)  # fmt: skip


class _Timing(NamedTuple):
    first: float
    later: float
    gradient: Tensor


def examine(device: torch.device, spill_dir: Path) -> Iterator[Finding]:
    size = _ON_CPU if is_host(device) else min(_ON_GPU, torch.cuda.mem_get_info(device)[0] // 3)
    for name, network in NETWORKS.items():
        # Each finding adds to these, so an error keeps the figures from before it.
        facts: dict[str, Any] = {"shape": network.shape(size)}
        yield Finding(name, " x ".join(map(str, facts["shape"])), facts={name: facts})
        try:
            yield _exactness(network, device, facts)
            yield from _speed(network, device, spill_dir, facts)
        except CHECK_ERRORS as error:
            yield Finding.of_error(f"  {name}", error)


def _exactness(network: Network, device: torch.device, facts: dict[str, Any]) -> Finding:
    model, x = _prepare(network, network.shape(8 * MIB), device)
    found = verify(model, lambda: _loss(model, x, device), tile="256KiB")
    worst = found.differences[0].difference
    facts["verify"] = {"verdict": found.verdict, "dtype": found.dtype, "difference": worst}
    text = f"{found.verdict}: {worst:.1e} from plain PyTorch, in tiles on a small input"
    return Finding(f"  {found.dtype}", text, is_problem=not found)


def _speed(
    network: Network, device: torch.device, spill_dir: Path, facts: dict[str, Any]
) -> Iterator[Finding]:
    model, x = _prepare(network, facts["shape"], device)
    plain = _time(model, x, device)

    def within(limit: int | str) -> tuple[Report, _Timing]:
        with budget(limit, device=device, spill_dir=spill_dir) as run:
            timing = _time(model, x, device)
        return run.report(), timing

    report, timing = within("auto")
    held = report.plain_peak_bytes
    facts.update(plain_peak_bytes=held, plain_seconds=round(plain.later, 4), budgets=[])
    yield Finding("  no budget", f"{format_size(held)} of tensors, {plain.later:.3f} s a step")
    yield _judge(report, timing, plain, facts["budgets"])
    for share in _SHARES:
        yield _judge(*within(int(share * held)), plain, facts["budgets"])


def _judge(report: Report, timing: _Timing, plain: _Timing, rows: list[Any]) -> Finding:
    difference = float((timing.gradient - plain.gradient).norm() / plain.gradient.norm())
    ratio, data = timing.later / plain.later, report.to_json()
    rows.append(
        {
            "ratio_to_plain": round(ratio, 3),
            "first_step_ratio_to_plain": round(timing.first / plain.later, 3),
            "float32_difference": difference,
            "ops_tiled": sum(report.ops_tiled.values()),
            **{key: data[key] for key in _REPORTED},
        }
    )
    return Finding(
        f"  in {format_size(report.budget_bytes)}",
        f"{ratio:.2f} times as long, peak {format_size(report.peak_bytes)}, "
        f"float32 gradients {difference:.1e} from plain",
        is_problem=report.peak_bytes > report.budget_bytes or not difference <= _FLOAT32_LIMIT,
    )


def _prepare(
    network: Network, shape: tuple[int, ...], device: torch.device
) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    return network.build().to(device), torch.randn(shape)


def _loss(model: nn.Module, x: Tensor, device: torch.device) -> Tensor:
    return (model(x.to(device)) - 1).square().mean()


def _time(model: nn.Module, x: Tensor, device: torch.device) -> _Timing:
    """Run the same step several times. No optimiser steps, so all gradients are comparable."""
    seconds = []
    for _ in range(_STEPS):
        began = time.perf_counter()
        model.zero_grad()
        _loss(model, x, device).backward()
        torch.get_device_module(device).synchronize(device)
        seconds.append(time.perf_counter() - began)
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    gradient = torch.cat([each.flatten().cpu() for each in gradients])
    return _Timing(seconds[0], median(seconds[1:]), gradient)
