"""Trains a segmentation head and LoRA adapters on DINOv2, on whole images at their own size.

    pip install transformers peft psutil
    fullres run examples/finetune_dinov2.py --data my_tissue --classes 4 --output tuned

The labels give each pixel's class, from 0. This is ordinary transformers and peft code.
"""

from pathlib import Path

import numpy as np
import torch
from flags import count, output_folder, parser_for
from labelled_images import FOLDER_HELP, LabelledImages, normalised
from meter import Meter
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

# The projections of queries and values, under the names of newer and older transformers.
ADAPTED = ["q_proj", "v_proj", "query", "value"]


class Segmenter(nn.Module):
    def __init__(self, backbone: Dinov2Model, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Conv2d(backbone.config.hidden_size, classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        patch, (height, width) = self.backbone.config.patch_size, image.shape[2:]
        image = functional.pad(image, (0, -width % patch, 0, -height % patch))
        tokens = self.backbone(image).last_hidden_state[:, 1:]
        grid = tokens.mT.unflatten(2, (image.shape[2] // patch, image.shape[3] // patch))
        logits = functional.interpolate(self.head(grid), scale_factor=patch, mode="bilinear")
        return logits[..., :height, :width]


def adapted(backbone: Dinov2Model, classes: int, rank: int) -> PeftModel:
    """Returns a segmenter in which only the adapters and the head learn."""
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=ADAPTED, modules_to_save=["head"])
    return get_peft_model(Segmenter(backbone, classes), config)


def batch(pixels: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(normalised(pixels)), torch.from_numpy(labels)[None]


def loss_on(model: PeftModel, image: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(model(image), labels)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=FOLDER_HELP)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    parser.add_argument("--classes", type=count, default=2)
    parser.add_argument("--rank", type=count, default=8, help="of the adapters")
    parser.add_argument("--size", type=count, default=2044, help="the side of generated images")
    parser.add_argument("--steps", type=count, default=4)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    images = LabelledImages(args.data, args.size)

    with output_folder(args.output, own_data=bool(args.data)) as folder:
        meter = Meter()
        torch.manual_seed(0)
        model = Dinov2Model.from_pretrained(args.model, use_kernels=False)  # PyTorch's own kernels
        model = adapted(model, args.classes, args.rank).to(args.device).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)
        meter.start()
        for step in range(args.steps):
            pixels, labels = images[step]
            labels = labels if args.data else labels.clip(max=args.classes - 1)
            if labels.max() >= args.classes:
                raise SystemExit(f"A pixel has class {labels.max()}. Raise --classes above it.")
            optimizer.zero_grad()
            loss = loss_on(model, *(each.to(args.device) for each in batch(pixels, labels)))
            loss.backward()
            optimizer.step()
            meter.step(f"loss {loss.item():.6f}")
        model.save_pretrained(folder)
        meter.finish()


if __name__ == "__main__":
    main()
