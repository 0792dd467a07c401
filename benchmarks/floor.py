"""The arithmetic floor: a step's FLOPs at the best convolution rate that this processor shows."""

import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from .workloads import WORKLOADS


def measure(trial):
    flops, rate = _flops(WORKLOADS[trial.workload], trial.shape), _best_rate()
    return {"seconds": flops / rate, "flops": flops, "flops_per_second": rate}


def _flops(workload, shape):
    with torch.device("meta"):
        model, (inputs, target) = workload.network(), workload.batch(shape)
    with FlopCounterMode(display=False) as counter:
        workload.loss(model(inputs), target).backward()
    return counter.get_total_flops()


def _best_rate():
    rates = []
    for channels, side in ((64, 128), (128, 96), (256, 64)):
        for layout in (torch.contiguous_format, torch.channels_last):
            x = torch.rand(1, channels, side, side).to(memory_format=layout)
            weight = torch.rand(channels, channels, 3, 3).to(memory_format=layout)
            for _ in range(5):
                began = time.perf_counter()
                torch.conv2d(x, weight, padding=1)
                rates.append(2 * weight.numel() * side**2 / (time.perf_counter() - began))
    return max(rates)
