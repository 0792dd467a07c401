"""Times public architectures in a third of their plain peak."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median

import torch
from torch.utils._pytree import tree_map_only

import fullres

from .. import side
from ..models.catalogue import CATALOGUE, LIBRARIES, group_of
from .steps import judged

_STEPS, _WARMING = 11, 8
MODELS = [
    "torchvision.resnet50",
    "torchvision.densenet121",
    "torchvision.efficientnet_b0",
    "torchvision.convnext_tiny",
    "torchvision.swin_t",
    "torchvision.regnet_y_400mf",
    "torchvision.SwinTransformer3d",
    "timm.hrnet_w18_small",
    "timm.pvt_v2_b0",
    "timm.poolformer_s12",
    "timm.resnest14d",
    "timm.vit_tiny_patch16_224",
    "smp.Unet",
    "monai.SegResNet",
    "monai.DynUNet",
    "transformers.Segformer",
]


@dataclass(frozen=True)
class Timing:
    name: str
    device: str
    spill_dir: str | None
    budget: int | None = None


def records(bench):
    """Yield one record for each model whose library is installed."""
    for name in MODELS:
        if find_spec(LIBRARIES[group_of(name)][0].partition(".")[0]) is None:
            continue
        plain = bench.run(_measure, Timing(name, bench.device, bench.spill_dir))
        if "failure" in plain:
            yield {"name": name, **plain}
            continue
        budget = plain["peak_bytes"] // 3
        result = bench.run(_measure, Timing(name, bench.device, bench.spill_dir, budget))
        yield {"name": name, **judged(result, plain, budget, bench)}


def _measure(timing):
    try:
        return _train(timing, torch.device(timing.device))
    except torch.OutOfMemoryError:
        if timing.budget:
            raise
        return {"failure": "does not fit"}


def _train(timing, device):
    torch.cuda.set_device(device)
    architecture = CATALOGUE[timing.name]
    model, batch = architecture.prepare(architecture.side)
    model, batch = model.cuda(), tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)
    optimizer, seconds = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), []
    run = timing.budget and fullres.budget(timing.budget, device=device, spill_dir=timing.spill_dir)
    with run or nullcontext():
        for _ in range(_STEPS):
            torch.cuda.synchronize()
            began = time.perf_counter()
            optimizer.zero_grad()
            architecture.objective.loss(model, *batch).backward()
            optimizer.step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
        return {
            "first_seconds": seconds[0],
            "seconds": median(seconds[_WARMING:]),
            "peak_bytes": torch.cuda.max_memory_reserved(),
            "host_bytes": side.host_bytes(run, device),
        }
