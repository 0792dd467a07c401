"""Four kinds of network that stand for what people train. They need nothing but PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from ..demo.model import Sharpener


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int
    channels: int
    axes: int
    bytes_per_pixel: int  # roughly what a plain float32 step holds
    smallest_side: int  # sides are multiples of this

    def shape(self, nbytes: int) -> tuple[int, ...]:
        """Return the input with which a plain step holds about `nbytes`."""
        side = (nbytes / self.bytes_per_pixel / self.batch) ** (1 / self.axes)
        side = max(1, round(side / self.smallest_side)) * self.smallest_side
        return self.batch, self.channels, *[side] * self.axes


class _Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = width // 4
        self.body = nn.Sequential(
            *_normed(width, inner, 1), nn.ReLU(inplace=True),
            *_normed(inner, inner, 3), nn.ReLU(inplace=True),
            *_normed(inner, width, 1),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.body(x)).relu()


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _resnet() -> nn.Module:
    return nn.Sequential(
        *_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1),
        *_normed(64, 256, 1), _Bottleneck(256), _Bottleneck(256),
        *_normed(256, 512, 1, 2), _Bottleneck(512), _Bottleneck(512),
        nn.AvgPool2d(3, 1, 1), nn.Conv2d(512, 8, 1),
    )  # fmt: skip


def _volume() -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv3d(inputs, outputs, 3, stride, 1)
        return [convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]

    return nn.Sequential(
        *layer(1, 32), *layer(32, 32), *layer(32, 64, 2), *layer(64, 64),
        nn.ConvTranspose3d(64, 32, 2, 2), *layer(32, 32), nn.Conv3d(32, 2, 1),
    )  # fmt: skip


class _WindowTransformer(nn.Module):
    """Attends within runs of 64 patches, as Swin does within its windows."""

    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 8)
        self.layers = nn.Sequential()
        for _ in range(4):
            layer = nn.TransformerEncoderLayer(
                width, 6, 4 * width, dropout=0.0, activation="gelu", batch_first=True
            )
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.embed(x).movedim(1, -1)
        return self.head(self.layers(patches.reshape(-1, 64, patches.shape[-1])))


NETWORKS = {
    "unet": Network(Sharpener, 1, 3, 2, 850, 32),
    "resnet": Network(_resnet, 2, 3, 2, 900, 32),
    "volume": Network(_volume, 1, 1, 3, 1300, 8),
    "transformer": Network(_WindowTransformer, 1, 3, 2, 3300, 32),
}
