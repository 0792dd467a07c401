"""Trains torchvision's Faster R-CNN on Inception-ResNet-v2, on batches of mixed image sizes.

    fullres run --budget 2GiB examples/train_faster_rcnn.py
    fullres run --budget 2GiB examples/train_faster_rcnn.py --data boxes.json --steps 20000
        --output run1

The network follows the "atrous" model of TensorFlow's detection API. Without --data it trains on
generated pictures. See docs/faster-rcnn.md.
"""

import argparse
import itertools
from pathlib import Path

import coco
import flags
import numpy as np
import timm
import torch
from meter import Meter
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

GENERATED_SIZES = [(640, 480), (625, 500), (500, 500), (600, 480)]
ANCHOR_SIDES, ANCHOR_RATIOS = (64, 128, 256, 512), (0.5, 1.0, 2.0)
SAVE_EVERY = 500


def keep_size(part: nn.Module, dilation: int = 1) -> None:
    """Pads every window, so that only strides shrink the map and boxes line up with it."""
    for layer in part.modules():
        if isinstance(layer, nn.MaxPool2d):
            layer.padding = layer.kernel_size // 2
        elif isinstance(layer, nn.Conv2d):
            layer.dilation = (dilation, dilation)
            layer.padding = tuple(dilation * (side // 2) for side in layer.kernel_size)


def build_model(classes: int, args: argparse.Namespace) -> FasterRCNN:
    net = timm.create_model("inception_resnet_v2", pretrained=flags.pretrained(args))
    stages = [*net.children()]
    first_stage = nn.Sequential(*stages[: stages.index(net.mixed_7a)])
    second_stage = nn.Sequential(net.mixed_7a, net.repeat_2, net.block8, net.conv2d_7b)
    second_stage.append(net.global_pool)

    # Stride 8, not 16: the last reduction keeps the size, and what follows it is dilated.
    keep_size(first_stage)
    keep_size(net.repeat_1, dilation=2)
    for layer in net.mixed_6a.modules():
        if hasattr(layer, "stride"):
            layer.stride = (1, 1)
    first_stage.out_channels = 1088

    # torchvision pads the images of a batch to one size, and clips boxes to each one's own.
    model = FasterRCNN(
        first_stage,
        min_size=args.short_side,
        max_size=args.long_side,
        size_divisible=8,
        image_mean=net.pretrained_cfg["mean"],
        image_std=net.pretrained_cfg["std"],
        rpn_anchor_generator=AnchorGenerator((ANCHOR_SIDES,), (ANCHOR_RATIOS,)),
        rpn_post_nms_top_n_train=300,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=17, sampling_ratio=1),
        box_head=second_stage,
        box_predictor=FastRCNNPredictor(net.num_features, classes + 1),
        box_batch_size_per_image=args.regions,
    ).train()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()  # frozen statistics, as in TensorFlow's configuration
    return model


def load(pictures: list[coco.Picture]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """A batch is a list, never one stacked tensor, so its images may differ in size."""
    images, targets = [], []
    for picture in pictures:
        with Image.open(picture.path) as image:
            images.append(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255)
        boxes = torch.tensor(picture.boxes, dtype=images[-1].dtype).reshape(-1, 4)
        labels = torch.tensor(picture.classes, dtype=torch.int64) + 1  # 0 is the background
        targets.append({"boxes": boxes, "labels": labels})
    return images, targets


def train(args: argparse.Namespace, output: Path) -> None:
    annotations = args.data or coco.generate(output / "generated", GENERATED_SIZES * args.batch)
    pictures, names = coco.read(annotations, args.images or annotations.parent)

    meter = Meter()
    torch.manual_seed(0)
    model = build_model(len(names), args).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    loader = DataLoader(
        pictures, args.batch, shuffle=bool(args.data), collate_fn=load, num_workers=args.workers
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    meter.start()
    for step, (images, targets) in zip(range(1, args.steps + 1), batches):
        images = [image.to(args.device) for image in images]
        targets = [{key: value.to(args.device) for key, value in t.items()} for t in targets]
        optimizer.zero_grad()
        loss = sum(model(images, targets).values())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        sizes = " ".join(f"{image.shape[2]}x{image.shape[1]}" for image in images)
        meter.step(sizes, f"loss {loss.item():.12g}")
        if step % SAVE_EVERY == 0 or step == args.steps:
            torch.save(model.state_dict(), output / "faster_rcnn.pt")
    meter.finish()


def main() -> None:
    parser = flags.parser_for(__doc__)
    coco.add_flags(parser)
    parser.add_argument("--steps", type=flags.count, default=2)
    parser.add_argument("--batch", type=flags.count, default=4)
    parser.add_argument("--short-side", type=flags.count, default=600, help="images get this size")
    parser.add_argument("--long-side", type=flags.count, default=1024, help="up to this one")
    parser.add_argument("--regions", type=flags.count, default=64, help="trained on per image")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--workers", type=int, default=0)
    flags.add_pretrained(parser)
    parser.add_argument("--float64", action="store_true", help="to compare two runs closely")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.float64:
        torch.set_default_dtype(torch.float64)
    with flags.output_folder(args.output, own_data=bool(args.data)) as output:
        train(args, output)


if __name__ == "__main__":
    main()
