"""Trains DeepLabCut 3 by train_network on whole frames, with no cropping or rescaling.

    fullres run --budget 1GiB examples/train_deeplabcut.py
    fullres run --budget 1GiB examples/train_deeplabcut.py --project config.yaml --shuffle 2
        --epochs 200

Without --project it trains on a generated one. See docs/deeplabcut.md.
"""

import argparse
import sys
from pathlib import Path

import deeplabcut
import flags
import yaml
from deeplabcut.core.engine import Engine
from deeplabcut.generate_training_dataset.metadata import get_shuffle_engine
from deeplabcut_project import generate_project
from meter import Meter
from torch.optim.optimizer import register_optimizer_step_post_hook

# By default DeepLabCut trains on 448 x 448 crops of randomly rescaled frames.
WHOLE_FRAMES = {
    "data.train.crop_sampling": None,
    "data.train.affine.scaling": [1.0, 1.0],
    "data.train.resize": None,
    "data.train.collate": None,
}
# The generated project has the network of version 2. Yours keeps the one that it has.
VERSION_2_NETWORK = {
    "model.backbone.model_name": "resnet50",
    "model.backbone.freeze_bn_stats": True,
}


def pytorch_shuffle(config: Path, shuffle: int, convert: bool) -> int:
    """The shuffle to train. Converting adds one with the same split, and keeps the old one."""
    if convert:
        ((_, shuffle, _),) = deeplabcut.create_training_dataset_from_existing_split(
            config, from_shuffle=shuffle, userfeedback=False, engine=Engine.PYTORCH
        )
        print(f"Made shuffle {shuffle} for PyTorch. From now on, pass --shuffle {shuffle} alone.")
    if get_shuffle_engine(config, 0, shuffle) != Engine.PYTORCH:
        sys.exit(f"Shuffle {shuffle} is for TensorFlow. Add --convert to make one for PyTorch.")
    return shuffle


def train(config: Path, shuffle: int, args: argparse.Namespace) -> None:
    network = {} if args.project else VERSION_2_NETWORK
    meter = Meter()
    register_optimizer_step_post_hook(lambda *_: meter.step())
    deeplabcut.train_network(
        config,
        shuffle=shuffle,
        epochs=args.epochs,
        batch_size=args.batch,
        display_iters=1,
        device=args.device,
        pytorch_cfg_updates=WHOLE_FRAMES | network | dict(args.set),
    )
    meter.finish()


def setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, yaml.safe_load(value)


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--project", type=Path, metavar="CONFIG", help="your config.yaml")
    parser.add_argument("--shuffle", type=int, default=1)
    parser.add_argument("--convert", action="store_true", help="copy a version 2 shuffle first")
    parser.add_argument("--size", type=flags.size, default="1984x1120", help="of generated frames")
    parser.add_argument("--epochs", type=flags.count, default=1)
    parser.add_argument("--batch", type=flags.count, default=1)
    parser.add_argument("--device", help="default: DeepLabCut's choice")
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a change to pytorch_config.yaml, such as runner.eval_interval=1",
    )
    args = parser.parse_args()
    if args.project is None:
        with flags.output_folder(args.output, own_data=False) as output:
            train(generate_project(output, args.size, engine=Engine.PYTORCH), 1, args)
    elif args.output:
        parser.error("DeepLabCut keeps snapshots in the project: leave out --output")
    elif not args.project.is_file():
        sys.exit(f"{args.project} is not a file. --project takes a project's config.yaml.")
    else:
        try:
            shuffle = pytorch_shuffle(args.project.resolve(), args.shuffle, args.convert)
        except ValueError as error:
            sys.exit(f"{args.project}: {error}")
        train(args.project.resolve(), shuffle, args)


if __name__ == "__main__":
    main()
