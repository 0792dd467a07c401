"""Trains segmentation_models_pytorch's PSPNet-50 on ADE20K's colour masks, with batch statistics.

    fullres run --budget 1GiB examples/train_pspnet.py
    fullres run --budget 1GiB examples/train_pspnet.py --data ADE20K/images/training
        --table classes.csv --epochs 30 --output run1

Without --data it trains on generated scenes. See docs/pspnet.md.
"""

import argparse
import itertools
import sys
from pathlib import Path

import ade20k
import flags
import numpy as np
import segmentation_models_pytorch as smp
import torch
from meter import Meter
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Scenes(Dataset):
    """PSPNet's usual samples: a random square of each scene, padded if the scene is smaller."""

    def __init__(self, pairs: list[tuple[Path, Path]], table: np.ndarray, side: int) -> None:
        self.pairs, self.table, self.side = pairs, table, side

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        image_path, mask_path = self.pairs[number]
        with Image.open(image_path) as image, Image.open(mask_path) as mask:
            if image.size != mask.size:
                raise ValueError(f"{mask_path} is {mask.size}, but its image is {image.size}")
            left, top = (int(torch.randint(max(n - self.side, 0) + 1, ())) for n in image.size)
            square = (left, top, left + self.side, top + self.side)
            pixels = np.array(image.convert("RGB").crop(square))
            # Pillow pads with black, which is index 0: unlabelled.
            labels = ade20k.labels_of(mask.convert("RGB").crop(square), self.table)
        normalised = (torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
        return normalised.permute(2, 0, 1), torch.from_numpy(labels).long()


def build_model(pretrained: bool) -> nn.Module:
    """As in the paper: all of a dilated ResNet-50, where the library stops after a third of it."""
    model = smp.PSPNet(
        "tu-resnet50",
        encoder_weights=pretrained or None,
        encoder_depth=5,
        output_stride=8,
        classes=ade20k.CLASSES,
        upsampling=1,
    )
    model.requires_divisible_input_shape = False  # 473 is 8 * 59 + 1, and loss_of upsamples
    return model


def loss_of(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    logits = functional.interpolate(
        model(images), labels.shape[1:], mode="bilinear", align_corners=True
    )
    total = functional.cross_entropy(logits, labels, ignore_index=ade20k.IGNORE, reduction="sum")
    return total / (labels != ade20k.IGNORE).sum().clamp(min=1)  # a batch may have no label


def train(args: argparse.Namespace, output: Path) -> None:
    try:
        folder = args.data or output / "generated"
        table = args.table or ade20k.generate(folder, 2 * args.batch, args.side)
        scenes = Scenes(ade20k.find_pairs(folder), ade20k.read_table(table), args.side)
        with Image.open(scenes.pairs[0][1]) as mask:
            ade20k.object_indices(mask)
        epoch = ade20k.Epoch(len(scenes), args.batch)
        steps = args.steps or epoch.steps_for(args.epochs)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(
        f"{epoch.images} images in batches of {epoch.batch}: an epoch is {epoch.steps} steps, "
        f"and {steps} steps are {epoch.epochs_for(steps):.3g} epochs"
    )

    meter = Meter()
    torch.manual_seed(0)
    model = build_model(flags.pretrained(args)).to(args.device).train()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, power=0.9)
    loader = DataLoader(scenes, args.batch, shuffle=True, drop_last=True, num_workers=args.workers)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    meter.start()
    for step, (images, labels) in zip(range(1, steps + 1), batches):
        optimizer.zero_grad()
        loss = loss_of(model, images.to(args.device), labels.to(args.device))
        loss.backward()
        optimizer.step()
        schedule.step()
        meter.step(f"epoch {epoch.epochs_for(step):.2f}", f"loss {loss.item():.12g}")
        if step % epoch.steps == 0 or step == steps:
            torch.save(model.state_dict(), output / "pspnet.pt")
    meter.finish()


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--data", type=Path, help="a folder of NAME.jpg and NAME_seg.png")
    parser.add_argument("--table", type=Path, help="a CSV file of index,class")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, default=1)
    length.add_argument("--steps", type=flags.count)
    parser.add_argument("--side", type=flags.count, default=473)
    parser.add_argument("--batch", type=flags.count, default=8)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--workers", type=int, default=0)
    flags.add_pretrained(parser)
    parser.add_argument("--float64", action="store_true", help="to compare two runs closely")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if bool(args.data) != bool(args.table):
        parser.error("--data and --table go together: the table maps the masks to 150 classes")
    if args.float64:
        torch.set_default_dtype(torch.float64)
    with flags.output_folder(args.output, own_data=bool(args.data)) as output:
        train(args, output)


if __name__ == "__main__":
    main()
