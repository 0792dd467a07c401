"""Runs the guides' SAM, DINOv2, VAE and upscaler in a small GPU's memory, beside other tools."""

import argparse
import gc
import importlib
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from fullres import budget
from fullres.sizes import GIB, format_size

from . import machine, markdown
from .trial import OutOfTime, Trial, perform

_EXAMPLES = Path(__file__).parents[1] / "examples"
_SETTLING = 2  # steps after the first, in which fullres pins memory and plans


def example(name):
    """Imports a script of examples/."""
    if str(_EXAMPLES) not in sys.path:
        sys.path.append(str(_EXAMPLES))
    return importlib.import_module(name)


def _sam(name, size):
    from transformers import SamConfig, SamModel

    sam = example("finetune_sam")
    model = sam.resized(SamModel(SamConfig.from_pretrained(name)), size).train()
    inputs = sam.batch(*sam.LabelledImages(None, size)[0], size)
    return model, inputs, sam.loss_on


def _dinov2(name, size):
    from transformers import Dinov2Config, Dinov2Model

    dinov2 = example("finetune_dinov2")
    model = dinov2.adapted(Dinov2Model(Dinov2Config.from_pretrained(name)), 2, 8).train()
    pixels, labels = dinov2.LabelledImages(None, size)[0]
    return model, dinov2.batch(pixels, labels.clip(max=1)), dinov2.loss_on


def _vae(size):
    script = example("decode_and_upscale")
    config = script.AutoencoderKL.load_config("stabilityai/sd-vae-ft-mse")
    # Stable Diffusion 1.5's pipeline has this network with tiles of 512 pixels.
    model = script.AutoencoderKL.from_config(config | {"sample_size": 512}).eval()
    return model, [torch.randn(1, 4, size // 8, size // 8)], script.decode


def _upscaler(size):
    model = example("decode_and_upscale").load_upscaler("random")
    return model, [torch.rand(1, 3, size, size)], lambda model, image: model(image)


def _on_gpu(model, device):
    model.to(device)
    return torch.optim.AdamW


def _checkpointing(model, device):
    owner = next(m for m in model.modules() if getattr(m, "supports_gradient_checkpointing", False))
    newer = getattr(owner, "activation_checkpointing_enable", None)
    (newer or owner.gradient_checkpointing_enable)()
    return _on_gpu(model, device)


def _torchao(model, device):
    from torchao.optim import CPUOffloadOptimizer

    _checkpointing(model, device)
    return partial(CPUOffloadOptimizer, offload_gradients=True)


def _accelerate(model, device):
    from accelerate import cpu_offload

    cpu_offload(model, device)


def _group_offload(model, device):
    model.enable_group_offload(device, offload_type="leaf_level", use_stream=True)


def _tiling(model, device):
    model.to(device).enable_tiling()


# Each puts the model in place, and returns the class of the optimiser if it trains.
SIDES = {
    "plain": ("plain", _on_gpu),
    "checkpointing": ("gradient checkpointing", _checkpointing),
    "torchao": ("checkpointing and torchao's `CPUOffloadOptimizer`", _torchao),
    "accelerate": ("accelerate's `cpu_offload`", _accelerate),
    "group-offload": ("diffusers' `enable_group_offload`", _group_offload),
    "tiling": ("diffusers' `enable_tiling` (other pixels)", _tiling),
    "fullres": ("fullres", _on_gpu),
    "fullres-checkpointing": ("fullres and gradient checkpointing", _checkpointing),
}
_TRAINING = "checkpointing", "torchao", "fullres", "fullres-checkpointing"


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable  # takes the size; the weights are random, which changes no time or memory
    size: int
    sides: tuple[str, ...]


WORKLOADS = {
    "sam-b": Workload("SAM ViT-B", partial(_sam, "facebook/sam-vit-base"), 1024, _TRAINING),
    "sam-l": Workload("SAM ViT-L", partial(_sam, "facebook/sam-vit-large"), 1024, _TRAINING),
    "dinov2": Workload("DINOv2 ViT-B", partial(_dinov2, "facebook/dinov2-base"), 2044, _TRAINING),
    "vae": Workload("VAE", _vae, 2048, ("accelerate", "group-offload", "tiling", "fullres")),
    "upscaler": Workload("Real-ESRGAN x4", _upscaler, 1024, ("accelerate", "fullres")),
}


def measure(trial):
    try:
        return _measure(trial, torch.device(trial.device))
    except torch.OutOfMemoryError as error:
        return {"failure": type(error).__name__}
    except ModuleNotFoundError as error:
        return {"failure": f"needs {error.name}"}


def _measure(trial, device):
    if trial.budget:
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, trial.budget / total), device)
    torch.manual_seed(0)
    model, inputs, call = WORKLOADS[trial.workload].build(trial.shape[0])
    run = budget(trial.budget, device=device) if trial.peer.startswith("fullres") else None
    with run or nullcontext():
        optimizer = SIDES[trial.peer][1](model, device)
        if model.training:
            optimizer = optimizer([p for p in model.parameters() if p.requires_grad], lr=1e-5)

        def step():
            began = time.perf_counter()
            with torch.set_grad_enabled(model.training):
                result = call(model, *(each.to(device) for each in inputs))
            if model.training:
                result.backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                (result.clamp(0, 1) * 255).byte().cpu().numpy()
            torch.cuda.synchronize(device)
            return time.perf_counter() - began

        seconds = [step() for _ in range(1 + trial.settling + trial.steps)]
        return {
            "seconds": median(seconds[-trial.steps :]),
            "first_seconds": seconds[0],
            "peak_bytes": torch.cuda.max_memory_reserved(device),
            "host_bytes": (run.report().peak_host_bytes or 0) if run else _host_bytes(inputs),
        }


def _host_bytes(inputs):
    """Returns the bytes of the tensors that live in RAM, without the inputs."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if each.is_cpu]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    for each in inputs:
        sizes.pop(each.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def _perform(trial, seconds):
    try:
        return perform(measure, trial, seconds)
    except OutOfTime:
        return {"failure": f"did not finish in {seconds:.0f} s", "error": True}


def _row(side, fits, result, plain):
    if "failure" in result:
        return markdown.row(SIDES[side][0], result["failure"], *[""] * 5)
    seconds = result["seconds"]
    return markdown.row(
        SIDES[side][0],
        "yes" if fits else "no",
        format_size(result["peak_bytes"]),
        format_size(result["host_bytes"]) if result["host_bytes"] >> 20 else "0",
        f"{result['first_seconds']:.2f} s",
        f"{seconds:.2f} s",
        f"{seconds / plain['seconds']:.2f}" if "seconds" in plain else "",
    )


def main(argv=None):
    args = _parse(argv)
    limit, sound = round(args.limit * GIB), True
    print(f"A limit of {format_size(limit)}. {machine.describe()}.")
    for name in args.workloads:
        workload = WORKLOADS[name]
        size, plain = args.size or workload.size, {}
        print(f"\n### {workload.title}, {size} x {size}\n")
        titles = "fits", "VRAM", "RAM", "first step", "step", "over plain"
        print(markdown.header("", *titles), flush=True)
        for side in (side for side in ("plain", *workload.sides) if side in args.sides):
            is_ours = side.startswith("fullres")
            trial = Trial(name, (size,), side, args.device, 2, _SETTLING * is_ours, limit)
            result = _perform(trial, args.seconds)
            fits = "failure" not in result
            if result.get("failure") == "OutOfMemoryError" and not is_ours:
                result = _perform(replace(trial, budget=None), args.seconds)
            plain = result if side == "plain" else plain
            sound &= not result.get("error") and (fits or not is_ours)
            print(_row(side, fits, result, plain), flush=True)
    return 0 if sound else 1


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.foundation", description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument(
        "--limit", type=float, default=3.4, metavar="GIB", help="default: a 4 GB GPU's"
    )
    parser.add_argument("--size", type=int, help="the image's side, in place of each default")
    parser.add_argument("--seconds", type=float, default=300, help="the most for one row")
    args = parser.parse_args(argv)
    if not torch.cuda.device_count():
        parser.error("PyTorch sees no GPU; devtools/card/run simulates one")
    if args.limit <= 0:
        parser.error("--limit must be above 0")
    return args


if __name__ == "__main__":
    sys.exit(main())
