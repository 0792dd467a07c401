"""Fine-tunes all of Segment Anything (SAM), image encoder included, on boxes around objects.

    pip install transformers psutil
    fullres run examples/finetune_sam.py --data my_cells --output tuned --steps 1000

The labels number the objects of an image from 1. This is ordinary transformers code.
"""

from pathlib import Path

import numpy as np
import torch
from flags import count, output_folder, parser_for
from labelled_images import FOLDER_HELP, LabelledImages, normalised
from meter import Meter
from torch import Tensor
from torch.nn import functional
from transformers import SamModel

PATCH = 16
MOST_OBJECTS = 8  # in one step


def resized(model: SamModel, size: int) -> SamModel:
    """Returns the model for another size of input, with its position tables interpolated."""
    config, weights = model.config, model.state_dict()
    if size == config.vision_config.image_size:
        return model
    config.vision_config.image_size = config.prompt_encoder_config.image_size = size
    config.prompt_encoder_config.image_embedding_size = size // PATCH
    model = SamModel(config)
    for name, wanted in model.state_dict().items():
        table = weights[name]
        if table.shape != wanted.shape:
            table = table.movedim(-1, 1) if table.ndim == 4 else table.T[None]
            mode = "bicubic" if table.ndim == 4 else "linear"
            sides = wanted.shape[1:3] if table.ndim == 4 else wanted.shape[:1]
            table = functional.interpolate(table, sides, mode=mode)
            weights[name] = table.movedim(1, -1).reshape(wanted.shape)
    model.load_state_dict(weights)
    return model


def batch(pixels: np.ndarray, labels: np.ndarray, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the image as SAM wants it, some objects' boxes, and their masks."""
    height, width = (max(1, side * size // max(labels.shape)) for side in labels.shape)
    padding = 0, size - width, 0, size - height
    image = torch.from_numpy(normalised(pixels))
    image = functional.interpolate(image, (height, width), mode="bilinear", antialias=True)
    drawn = torch.from_numpy(labels)[None, None].float()
    drawn = functional.pad(functional.interpolate(drawn, (height, width)), padding)[0, 0]
    numbers = drawn[drawn > 0].unique()
    if not len(numbers):
        raise SystemExit("An image has no labelled object. Remove it, or label one.")
    masks = drawn == numbers[torch.randperm(len(numbers))[:MOST_OBJECTS], None, None]
    points = [mask.nonzero().flip(1) for mask in masks]
    boxes = torch.stack([torch.cat([each.amin(0), each.amax(0)]) for each in points])
    return functional.pad(image, padding), boxes[None].float(), masks[None].float()


def loss_on(model: SamModel, image: Tensor, boxes: Tensor, masks: Tensor) -> Tensor:
    logits = model(pixel_values=image, input_boxes=boxes, multimask_output=False).pred_masks
    logits = functional.interpolate(logits[:, :, 0], masks.shape[2:], mode="bilinear")
    found = logits.sigmoid()
    dice = 1 - 2 * (found * masks).sum((2, 3)) / (found + masks).sum((2, 3))
    return dice.mean() + functional.binary_cross_entropy_with_logits(logits, masks)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=FOLDER_HELP)
    parser.add_argument("--model", default="facebook/sam-vit-base", help="a name or a folder")
    parser.add_argument("--size", type=count, default=1024, help="the longer side, in pixels")
    parser.add_argument("--steps", type=count, default=4)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.size % PATCH:
        parser.error(f"--size must be a multiple of {PATCH}")
    images = LabelledImages(args.data, args.size)

    with output_folder(args.output, own_data=bool(args.data)) as folder:
        meter = Meter()
        torch.manual_seed(0)
        model = SamModel.from_pretrained(args.model, use_kernels=False)  # PyTorch's own kernels
        model = resized(model, args.size).to(args.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
        meter.start()
        for step in range(args.steps):
            inputs = [each.to(args.device) for each in batch(*images[step], args.size)]
            optimizer.zero_grad()
            loss = loss_on(model, *inputs)
            loss.backward()
            optimizer.step()
            meter.step(f"loss {loss.item():.6f}")
        model.save_pretrained(folder)
        meter.finish()


if __name__ == "__main__":
    main()
