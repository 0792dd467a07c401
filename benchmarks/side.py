"""Trains and measures one side, in the process that `trial.perform` made for it."""

import gc
import math
import time
from contextlib import nullcontext
from statistics import median

import torch
from torch import nn

from fullres import budget
from fullres.tools.demo.peak import Peak

from . import heap, peers
from .throttle import throttle_store
from .workloads import WORKLOADS

_SAME_GRADIENT = 0.02  # a check on how a peer was set up; exactness is judged in float64 elsewhere


def measure(trial):
    try:
        return _train(trial, torch.device(trial.device))
    except peers.Unsuitable as reason:
        return {"failure": str(reason)}
    except Exception as error:
        if "out of memory" in str(error) and not trial.budget:  # on the GPU, or in pinned memory
            return {"failure": "does not fit"}
        raise


def same_gradient(result, plain):
    return math.isclose(result["gradient_norm"], plain["gradient_norm"], rel_tol=_SAME_GRADIENT)


def _train(trial, device):
    workload = WORKLOADS[trial.workload]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if trial.budget:  # the imitated GPU gives no more, whatever fullres does
            total = torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, trial.budget / total), device)
    if trial.disk_rate:
        throttle_store(trial.disk_rate)
    _load_libraries(device)
    peak, uncounted = Peak(device), 0
    torch.manual_seed(0)
    model, batch = workload.network().to(device), _batch(workload, trial.shape, device)
    peer = (peers.PEERS | peers.GPU_PEERS)[trial.peer](model, workload.loss, trial)
    batch = [peer.arrange(tensor) for tensor in batch]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        _synchronise(device)
        began = time.perf_counter()
        optimizer.zero_grad()
        peer.backward(*[tensor.to(device) for tensor in batch])
        optimizer.step()
        _synchronise(device)
        return time.perf_counter() - began

    run = budget(trial.budget, device=device, spill_dir=trial.spill_dir) if trial.budget else None
    with run or nullcontext():
        result = {"first_seconds": step()}
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        result["gradient_norm"] = math.hypot(*[gradient.norm().item() for gradient in gradients])
        del gradients
        if peer.has_costly_setup:
            optimizer.zero_grad()
            gc.collect()
            if heap.forget_peak():
                peak = Peak(device)
                uncounted = sum(tensor.nbytes for tensor in (*model.parameters(), *batch))
        for _ in range(trial.settling):
            step()
        moved = _moved(run)
        result["seconds"] = median(step() for _ in range(trial.steps - 1))
        result["moved_bytes"] = (_moved(run) - moved) // (trial.steps - 1)
        if trial.new_size:
            shape = list(trial.shape)
            shape[2] -= workload.stride
            batch.clear()
            batch += _batch(workload, shape, device)
            result["new_size_seconds"] = step() * trial.shape[2] / shape[2]
        result["peak_bytes"] = peak.read() + uncounted
        result["host_bytes"] = host_bytes(run, device)
    return result


def _batch(workload, shape, device):
    """For a GPU it is pinned, as a data loader's would be."""
    return [t.pin_memory() if device.type == "cuda" else t for t in workload.batch(shape)]


def _load_libraries(device):
    """They belong to neither a step's memory nor its time. fullres is not warmed up."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).to(device)
    model(torch.rand(2, 3, 96, 96, device=device)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def _synchronise(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # every stream, so the copies too


def _moved(run):
    if run is None:
        return 0
    report = run.report()
    return report.spilled_bytes + report.fetched_bytes


def host_bytes(run, device):
    """Return the most RAM that held tensors for the device. The peers take theirs pinned."""
    if run is not None:
        return run.report().peak_host_bytes or 0
    return torch.cuda.host_memory_stats()["allocated_bytes.peak"] if device.type == "cuda" else 0
