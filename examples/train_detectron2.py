"""Trains Detectron2's Faster R-CNN R50-FPN by DefaultTrainer, on rotated full-size pictures.

    fullres run --budget 1536MiB examples/train_detectron2.py
    fullres run --budget 1536MiB examples/train_detectron2.py --data boxes.json --steps 3000
        --output run1 SOLVER.IMS_PER_BATCH 2

Nothing is resized, and a rotation enlarges the canvas, so every step has a new size. Without --data
it trains on generated pictures. See docs/detectron2.md.
"""

import argparse
import sys
from pathlib import Path

import coco
import flags
import torch
from detectron2 import model_zoo
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_train_loader, transforms
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.utils.env import seed_all_rng
from meter import Meter

MODEL = "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"


class RotatingTrainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg: CfgNode):
        rotation = transforms.RandomRotation(cfg.INPUT.ANGLES, expand=True)
        mapper = DatasetMapper(cfg, is_train=True, augmentations=[rotation])
        return build_detection_train_loader(cfg, mapper=mapper)


class StepLines(HookBase):
    def __init__(self, meter: Meter, model: torch.nn.Module) -> None:
        self.meter, self.sizes = meter, ""
        model.register_forward_pre_hook(self.note_sizes)

    def note_sizes(self, model: torch.nn.Module, inputs: tuple[list[dict]]) -> None:
        self.sizes = " ".join("{2}x{1}".format(*sample["image"].shape) for sample in inputs[0])

    def before_step(self) -> None:
        self.meter.start()

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").latest()
        self.meter.step(self.sizes, f"loss {loss:.7g}")


def configure(args: argparse.Namespace, classes: int, output: Path) -> CfgNode:
    cfg = model_zoo.get_config(MODEL, trained=True)
    if not flags.pretrained(args):
        cfg.MODEL.WEIGHTS = ""
        cfg.MODEL.PIXEL_STD = [58.0, 58.0, 58.0]
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = classes
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("pictures",), ()
    cfg.DATALOADER.NUM_WORKERS = 2
    cfg.INPUT.ANGLES = args.angles
    cfg.SOLVER.IMS_PER_BATCH = 1
    cfg.SOLVER.BASE_LR, cfg.SOLVER.STEPS = 0.001, ()
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS = args.steps, args.steps // 10
    cfg.OUTPUT_DIR, cfg.SEED = str(output), 0
    try:
        cfg.merge_from_list(args.settings)
    except (AssertionError, ValueError) as error:
        sys.exit(f"Detectron2 refused the settings: {error}")
    return cfg


def train(args: argparse.Namespace, output: Path) -> None:
    annotations = args.data or coco.generate(output / "generated", [args.size] * 4)
    images = args.images or annotations.parent
    _, names = coco.read(annotations, images)
    register_coco_instances("pictures", {}, str(annotations), str(images))
    cfg = configure(args, len(names), output)

    meter = Meter()
    seed_all_rng(cfg.SEED)
    trainer = RotatingTrainer(cfg)
    if not cfg.MODEL.WEIGHTS:
        # Frozen norms tame nothing in a random network: each block would double the variance.
        for block in trainer.model.modules():
            if isinstance(block, BottleneckBlock):
                block.conv3.norm.weight.data.fill_(0.2)
    trainer.resume_or_load(resume=args.resume)
    trainer.register_hooks([StepLines(meter, trainer.model)])
    trainer.train()
    meter.finish()


def main() -> None:
    parser = flags.parser_for(__doc__)
    coco.add_flags(parser)
    parser.add_argument("--size", type=flags.size, default="1920x1080", help="of generated data")
    parser.add_argument("--angles", type=float, nargs=2, default=[-90.0, 90.0], metavar="DEGREES")
    parser.add_argument("--steps", type=flags.count, default=3)
    flags.add_pretrained(parser)
    parser.add_argument("--resume", action="store_true", help="from the checkpoint in --output")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="Detectron2's own")
    args = parser.parse_args()
    with flags.output_folder(args.output, own_data=bool(args.data)) as output:
        train(args, output)


if __name__ == "__main__":
    main()
