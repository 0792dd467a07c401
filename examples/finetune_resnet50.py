"""Fine-tunes a pretrained ResNet-50 with a dense head on photographs at their native size.

    pip install timm scikit-image psutil
    python examples/finetune_resnet50.py [FOLDER]
    fullres run --budget 768MiB examples/finetune_resnet50.py [FOLDER]

The task needs no labels: from a grey copy of each photograph, predict the colour of every pixel.
Batch norm uses batch statistics. This is ordinary PyTorch, and knows nothing of any budget.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MIB = 1 << 20


class Colouriser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet50.a1_in1k", pretrained=True)
        self.backbone.reset_classifier(0)
        self.head = nn.Sequential(
            nn.Conv2d(self.backbone.num_features, 128, 1, bias=False),
            nn.BatchNorm2d(128),
            nn.ReLU(inplace=True),
            nn.Conv2d(128, 2, 3, padding=1),
        )

    def forward(self, grey: Tensor) -> Tensor:
        features = self.backbone.forward_features((grey.expand(-1, 3, -1, -1) - 0.45) / 0.225)
        return functional.interpolate(self.head(features), grey.shape[2:], mode="bilinear")


def photographs(folder: Path | None) -> list[Path]:
    if folder is None:
        import skimage.data

        return [Path(skimage.data.data_dir, "retina.jpg")]
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        sys.exit(f"{folder} is not a folder with photographs ({', '.join(sorted(SUFFIXES))}).")
    return paths


def load(path: Path, device: torch.device) -> tuple[Tensor, Tensor]:
    """The brightness, from 0 to 1, and the two colour channels, from -1 to 1."""
    with Image.open(path) as image:
        pixels = torch.from_numpy(np.array(image.convert("RGB").convert("YCbCr")))
    planes = pixels.permute(2, 0, 1)[None].contiguous().to(device)
    return planes[:, :1] / 255, planes[:, 1:] / 128 - 1


def peak_memory(device: torch.device) -> int:
    """What the CUDA allocator has reserved at most, or the whole process's high-water mark."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's retina")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    paths, device = photographs(args.folder), torch.device(args.device)

    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much of PyTorch
    libraries = psutil.Process().memory_info().rss
    torch.manual_seed(0)
    model = Colouriser().to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.5)

    for step in range(args.steps):
        path = paths[step % len(paths)]
        grey, colour = load(path, device)
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.mse_loss(model(grey), colour)
        loss.backward()
        optimizer.step()
        print(
            f"step {step + 1}  {path.name} {grey.shape[3]}x{grey.shape[2]}  "
            f"loss {loss.item():.6f}  {time.perf_counter() - began:.1f} s",
            flush=True,
        )

    peak = peak_memory(device)
    if device.type == "cuda":
        print(f"peak memory {peak / MIB:.0f} MiB reserved on {device}")
    else:
        print(
            f"peak memory {(peak - libraries) / MIB:.0f} MiB, "
            f"besides {libraries / MIB:.0f} MiB for Python and its libraries"
        )


if __name__ == "__main__":
    main()
