"""Trains a small U-Net to find the nuclei of an H&E slide, and writes its mask for the whole slide.

The labels come from a threshold on the haematoxylin stain of one part of the slide, so the example
needs no annotations. Put your own network in its place.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import fullres

# Takes the optical density of red, green and blue to the amount of haematoxylin.
HAEMATOXYLIN = torch.tensor([1.88, -0.07, -0.60]).view(1, 3, 1, 1)


def layers(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = layers(3, 8), layers(8, 16), layers(24, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.bottom(functional.max_pool2d(skip, 2))
        low = functional.interpolate(low, skip.shape[2:], mode="bilinear")
        return self.head(self.up(torch.cat([skip, low], dim=1)))


def as_input(pixels):
    return pixels.permute(2, 0, 1)[None].float() / 255


def train(model, x, steps):
    stain = (-x.clamp(min=0.01).log() * HAEMATOXYLIN.to(x.device)).sum(1, keepdim=True)
    nuclei = (functional.avg_pool2d(stain, 3, 1, 1) > 1.1).float()
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(steps):
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(model(x), nuclei).backward()
        optimiser.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide")
    parser.add_argument("mask", help="such as mask.ome.tif")
    parser.add_argument("--pixel-size", type=float, help="in micrometres, if the slide has none")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, slide = UNet().to(device), fullres.imread(args.slide).to(device)
    top, left = (max(0, n // 2 - 128) for n in slide.shape[:2])
    train(model, as_input(slide[top : top + 256, left : left + 256]), args.steps)

    with torch.no_grad():
        mask = model.eval()(as_input(slide))[0, 0] > 0
        fullres.imwrite(args.mask, mask, like=args.slide, pixel_size=args.pixel_size)


if __name__ == "__main__":
    main()
