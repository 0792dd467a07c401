"""What the demo trains: a small U-Net that learns to sharpen. Plain PyTorch throughout."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES_PER_PIXEL = 1000
"""Roughly what a plain float32 step takes."""


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Sharpener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(3, 16), _layer(16, 16))
        self.coarse = nn.Sequential(_layer(16, 32, stride=2), _layer(32, 32), _layer(32, 16))
        self.head = nn.Sequential(_layer(32, 16), nn.Conv2d(16, 3, 1))

    def forward(self, blurred: Tensor) -> Tensor:
        fine = self.fine(blurred)
        coarse = functional.interpolate(self.coarse(fine), fine.shape[2:], mode="bilinear")
        return blurred + self.head(torch.cat([fine, coarse], dim=1))


def new_model(device: torch.device, dtype: torch.dtype = torch.float32) -> Sharpener:
    """Return the network, with the same weights every time."""
    torch.manual_seed(0)
    return Sharpener().to(device, dtype)


def loss_on(model: Sharpener, image: Tensor) -> Tensor:
    """Return the loss for an image of 1 x 3 x height x width bytes."""
    weight = next(model.parameters())
    sharp = image.to(weight.device).to(weight.dtype) / 255
    blurred = functional.avg_pool2d(sharp, 5, stride=1, padding=2)
    return functional.mse_loss(model(blurred), sharp)
