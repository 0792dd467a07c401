"""The networks. Each lists its `blocks()`: where one would place checkpoints by hand."""

import itertools

import torch
from torch import nn
from torchvision.models import resnet50

HEATMAPS = 16
CLASSES = 3


class HeatmapResNet(nn.Module):
    """ResNet-50 with frozen batch norms, and a head that draws heatmaps at stride 16."""

    def __init__(self):
        super().__init__()
        net = resnet50()
        for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
            # Statistics that were never fitted would let each block double the variance.
            nn.init.constant_(block.bn3.weight, 0.2)
        stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
        self.early = nn.Sequential(stem, *net.layer1, *net.layer2)
        self.late = nn.Sequential(*net.layer3, *net.layer4)
        self.head = nn.Sequential(
            nn.Conv2d(2048, 128, 1), nn.ReLU(), nn.ConvTranspose2d(128, HEATMAPS, 4, 2, 1)
        )
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)

    def blocks(self):
        return [*self.early, *self.late]

    def forward(self, frame):
        return self.head(self.late(self.early(frame)))


class UNet(nn.Module):
    """With batch norm in two dimensions, and instance norm in three, as is the custom."""

    def __init__(self, dimensions, channels, widths):
        super().__init__()
        pool = nn.MaxPool2d if dimensions == 2 else nn.MaxPool3d
        last = nn.Conv2d if dimensions == 2 else nn.Conv3d
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(
            [_two_layers(dimensions, channels, widths[0])]
            + [nn.Sequential(pool(2), _two_layers(dimensions, *pair)) for pair in pairs]
        )
        self.up = nn.ModuleList(_Up(dimensions, wide, narrow) for narrow, wide in reversed(pairs))
        self.head = last(widths[0], CLASSES, 1)

    def blocks(self):
        return [*self.down, *self.up]

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(x, skips.pop())
        return self.head(x)


class _Up(nn.Module):
    def __init__(self, dimensions, wide, narrow):
        super().__init__()
        transposed = nn.ConvTranspose2d if dimensions == 2 else nn.ConvTranspose3d
        self.enlarge = transposed(wide, narrow, 2, 2)
        self.merge = _two_layers(dimensions, 2 * narrow, narrow)

    def forward(self, x, skip):
        return self.merge(torch.cat([skip, self.enlarge(x)], dim=1))


def _two_layers(dimensions, inputs, outputs):
    convolution, norm = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.InstanceNorm3d)}[
        dimensions
    ]
    layers = []
    for width in (inputs, outputs):
        layers += [
            convolution(width, outputs, 3, padding=1, bias=False),
            norm(outputs, affine=True),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)
