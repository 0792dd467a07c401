"""What is trained, and at which sizes and budgets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import resnet18

from .networks import CLASSES, HEATMAPS, HeatmapResNet, UNet


@dataclass(frozen=True)
class Workload:
    title: str
    network: Callable[[], nn.Module]
    target: Callable[[tuple[int, ...]], Tensor]
    """A random one, for an input of that shape."""
    loss: Callable[[Tensor, Tensor], Tensor]
    stride: int
    """Each side of an input is a multiple of it."""
    shapes: dict[str, tuple[int, ...]]
    budgets_mib: dict[str, tuple[int, int]]
    """A tight one and a loose one."""

    def batch(self, shape):
        return torch.rand(shape), self.target(shape)


def spelled(shape):
    return "×".join(map(str, shape))


def _heatmaps(shape):
    return torch.rand(shape[0], HEATMAPS, shape[2] // 16, shape[3] // 16)


def _masks(shape):
    return torch.randint(CLASSES, (shape[0], *shape[2:]))


def _labels(shape):
    return torch.randint(1000, shape[:1])


# A plain step takes 2 to 2.5 GiB at a "standard" size, and about eight times that at a "card" size.
LARGE = {
    "resnet": Workload(
        "ResNet-50, frozen statistics, dense head",
        HeatmapResNet,
        _heatmaps,
        functional.mse_loss,
        stride=32,
        shapes={
            "quick": (1, 3, 320, 384),
            "standard": (1, 3, 960, 1280),
            "card": (1, 3, 2880, 3840),
        },
        budgets_mib={"quick": (352, 448), "standard": (512, 1024)},
    ),
    "unet": Workload(
        "Narrow U-Net, batch statistics",
        partial(UNet, 2, 3, (16, 32, 64, 128)),
        _masks,
        functional.cross_entropy,
        stride=8,
        shapes={
            "quick": (1, 3, 384, 384),
            "standard": (1, 3, 1280, 1280),
            "card": (1, 3, 3584, 3584),
        },
        budgets_mib={"quick": (96, 160), "standard": (384, 1024)},
    ),
    "unet3d": Workload(
        "3D U-Net, instance norm",
        partial(UNet, 3, 1, (16, 32, 64)),
        _masks,
        functional.cross_entropy,
        stride=4,
        shapes={
            "quick": (1, 1, 64, 48, 48),
            "standard": (1, 1, 128, 128, 128),
            "card": (1, 1, 256, 256, 256),
        },
        budgets_mib={"quick": (96, 160), "standard": (384, 1024)},
    ),
}
SMALL_OPS = "small-ops"
WORKLOADS = {
    **LARGE,
    SMALL_OPS: Workload(
        "ResNet-18, many small ops",
        resnet18,
        _labels,
        functional.cross_entropy,
        stride=32,
        shapes={"quick": (8, 3, 64, 64), "standard": (8, 3, 64, 64)},
        budgets_mib={},
    ),
}
