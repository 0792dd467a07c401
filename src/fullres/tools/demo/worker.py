"""Trains and measures one run of the demo. `job.perform` starts this as a program."""

import os
import pickle
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from ...api import budget, show_progress
from ...devices.registry import parse_device
from ...errors import CLOSED_PIPE, FullresError
from ...launch.progress import progress_line
from ...sizes import format_size
from .job import CROP, Crash, DemoJob, DemoResult, relative_difference
from .model import BYTES_PER_PIXEL, Sharpener, loss_on, new_model
from .peak import Peak


def measure(job: DemoJob) -> DemoResult | Crash:
    # TF32 keeps 10 bits of each product, which would drown the comparison.
    torch.backends.cudnn.allow_tf32 = False
    try:
        device = parse_device(job.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return _plain(job, device) if job.budget is None else _budgeted(job, job.budget, device)
    except FullresError as error:
        return Crash(str(error), is_bad_input=True)
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator raises a bare RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error):
            return Crash("it ran out of memory")
        raise


def _plain(job: DemoJob, device: torch.device) -> DemoResult | Crash:
    height, width, _ = np.load(job.pixels, mmap_mode="r").shape
    need, free = height * width * BYTES_PER_PIXEL, psutil.virtual_memory().available
    if device.type == "cpu" and need > free:  # trying would send the whole machine into swap
        return Crash(
            f"not tried, as it needs about {format_size(need)} and {format_size(free)} is free"
        )
    _warm_up(job, device)
    peak = Peak(device)
    image = _load(job)
    result = _train(image, device, job.steps, peak)
    rounding = _difference(_transposed_gradient(image, device), torch.tensor(result.gradient))
    return replace(result, rounding=rounding)


def _budgeted(job: DemoJob, limit: str, device: torch.device) -> DemoResult:
    _warm_up(job, device)
    peak = Peak(device)
    image = _load(job)
    run = budget(limit, device=device, spill_dir=job.spill_dir)
    with progress_line() as line:
        show_progress(run, line)
        with run:
            result = _train(image, device, job.steps, peak)
    report = run.report()
    return replace(
        result,
        float64_difference=_float64_difference(image[..., :CROP, :CROP].clone(), device, job),
        budget_bytes=report.budget_bytes,
        spilled_bytes=report.spilled_bytes,
        recomputed_bytes=report.recomputed_bytes or 0,
        ops_tiled=sum(report.ops_tiled.values()),
    )


def _load(job: DemoJob) -> Tensor:
    return torch.from_numpy(np.load(job.pixels)).permute(2, 0, 1)[None].contiguous()


def _warm_up(job: DemoJob, device: torch.device) -> None:
    """Load the libraries that a step needs, which belong to neither its memory nor its time."""
    image = torch.zeros(1, 3, 32, 32, dtype=torch.uint8)
    with budget(device=device, spill_dir=job.spill_dir) if job.budget else nullcontext():
        model = new_model(device)
        loss_on(model, image).backward()
        torch.optim.SGD(model.parameters()).step()


def _train(image: Tensor, device: torch.device, steps: int, peak: Peak) -> DemoResult:
    model = new_model(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    seconds: list[float] = []
    losses: list[float] = []
    gradient: list[float] = []
    for step in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_on(model, image)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # waits for a GPU
        seconds.append(time.perf_counter() - began)
        gradient = gradient or _gradient_of(model).tolist()
        print(f"  step {step + 1}  loss {losses[-1]:.6f}  {seconds[-1]:5.1f} s", flush=True)
    return DemoResult(str(device), peak.read(), seconds, losses, gradient)


def _transposed_gradient(image: Tensor, device: torch.device) -> Tensor:
    """Return the gradient with image and kernels transposed, which only reorders the sums."""
    model = new_model(device)
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]
    for kernel in kernels:
        kernel.data = kernel.data.mT.contiguous()
    loss_on(model, image.mT.contiguous()).backward()
    for kernel in kernels:
        assert kernel.grad is not None
        kernel.grad = kernel.grad.mT.contiguous()
    return _gradient_of(model)


def _float64_difference(image: Tensor, device: torch.device, job: DemoJob) -> float:
    plain, tiled = new_model(device, torch.float64), new_model(device, torch.float64)
    loss_on(plain, image).backward()
    one_activation = image[0, 0].numel() * 16 * torch.float64.itemsize
    with budget(device=device, spill_dir=job.spill_dir, tile=one_activation // 8):
        loss_on(tiled, image).backward()
    return _difference(_gradient_of(tiled), _gradient_of(plain))


def _gradient_of(model: Sharpener) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu()


def _difference(gradient: Tensor, reference: Tensor) -> float:
    return relative_difference(gradient.tolist(), reference.tolist())


if __name__ == "__main__":
    order, answer = map(Path, sys.argv[1:])
    try:
        answer.write_bytes(pickle.dumps(measure(pickle.loads(order.read_bytes()))))
    except KeyboardInterrupt:  # the parent has it too
        sys.exit(1)
    except BrokenPipeError:
        os._exit(CLOSED_PIPE)  # without a last flush, which would complain
