"""Compares a training step that must tile and spill with a plain one, in float64."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ...api import budget
from ...diagnostics.report import Report
from ...sizes import MIB, format_size
from ..demo.job import EXACT, relative_difference
from ..demo.model import loss_on, new_model
from .finding import Finding

# Width, height and budget. The convolutions' outputs alone, 544 bytes a pixel, exceed the budget.
# A GPU needs more of both, because its allocator reserves 20 MiB at a time.
_SIZES = {"cpu": (512, 384, 80 * MIB), "cuda": (1024, 640, 256 * MIB)}
_HOST_LIMIT = 64 * MIB  # low, so that a GPU's blocks go on to the disk

StepValues = dict[str, list[float]]


def examine(device: torch.device, spill_dir: Path) -> Iterator[Finding]:
    width, height, limit = _SIZES[device.type]
    random = torch.Generator().manual_seed(0)
    image = torch.randint(256, (1, 3, height, width), dtype=torch.uint8, generator=random)
    yield Finding("training step", f"a small U-Net with batch norm, {width} x {height}, float64")
    _step(image[..., :64, :64], device)  # libraries take their own buffers on first use
    with budget(limit, device=device, host_limit=_HOST_LIMIT, spill_dir=spill_dir) as run:
        budgeted = _step(image, device)
    yield from judge_report(run.report())
    yield from judge_values(budgeted, _step(image, device))


def judge_report(report: Report) -> Iterator[Finding]:
    """Require tiles and spills. A step that fitted would agree and prove nothing."""
    tiled = sum(report.ops_tiled.values())
    yield Finding("  tiled", f"{tiled} ops", is_problem=not tiled, facts={"ops_tiled": tiled})
    yield Finding(
        "  spilled",
        f"{format_size(report.spilled_bytes)}, read back {format_size(report.fetched_bytes)}",
        is_problem=not (report.spilled_bytes and report.fetched_bytes),
        facts={"spilled_bytes": report.spilled_bytes},
    )
    yield Finding(
        "  peak",
        f"{format_size(report.peak_bytes)} of a {format_size(report.budget_bytes)} budget",
        is_problem=report.peak_bytes > report.budget_bytes,
        facts={"peak_bytes": report.peak_bytes, "budget_bytes": report.budget_bytes},
    )


def judge_values(budgeted: StepValues, plain: StepValues) -> Iterator[Finding]:
    for name, reference in plain.items():
        difference = relative_difference(budgeted[name], reference)
        yield Finding(
            f"  {name}",
            f"{difference:.1e} from plain PyTorch, relatively (at most {EXACT:.0e})",
            is_problem=not difference <= EXACT,  # so that NaN is one
            facts={f"{name}_difference": difference},
        )


def _step(image: Tensor, device: torch.device) -> StepValues:
    model = new_model(device, torch.float64)
    loss = loss_on(model, image)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    parts: dict[str, list[Tensor]] = {
        "loss": [loss],
        "gradients": [weight.grad for weight in model.parameters() if weight.grad is not None],
        "weights": list(model.parameters()),
        "statistics": [buffer for buffer in model.buffers() if buffer.is_floating_point()],
    }
    return {
        name: torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()
        for name, tensors in parts.items()
    }
