"""Trains hellochick/PSPNet-tensorflow, a TensorFlow 1 program, by its own train.py.

    python examples/run.py pspnet-tf --source PSPNet-tensorflow

It runs a copy in which only TensorFlow's import is changed, on generated scenes. See
docs/pspnet.md.
"""

import os
import re
import runpy
import sys
from pathlib import Path

import flags
import numpy as np
from meter import Meter
from PIL import Image

IMPORT = "import tensorflow.compat.v1 as tf; tf.disable_v2_behavior()"
# Each network's pools are made for one size. train.py names the second, and has no flag for it.
NETWORKS = {473: "PSPNet50", 713: "PSPNet101"}
CLASSES, IGNORED = 150, 255


def generate(folder: Path, side: int) -> Path:
    """Write one scene of coloured squares, of which a tenth have no label, and return its list."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, CLASSES, (12, 12), np.uint8)
    labels[rng.random(labels.shape) < 0.1] = IGNORED
    labels = Image.fromarray(labels).resize((side + 20, side + 20), Image.Resampling.NEAREST)
    labels.save(folder / "labels.png")
    colours = rng.integers(0, 192, (256, 3), np.uint8)[np.asarray(labels)]
    Image.fromarray(colours + rng.integers(0, 64, colours.shape, np.uint8)).save(folder / "a.jpg")
    (folder / "list.txt").write_text("a.jpg labels.png\n")
    return folder / "list.txt"


def main() -> None:
    parser = flags.parser_for(__doc__)
    flags.add_source(parser, "hellochick/PSPNet-tensorflow", "image_reader.py")
    parser.add_argument("--side", type=int, choices=NETWORKS, default=473)
    parser.add_argument("--batch", type=flags.count, default=8)
    parser.add_argument("--steps", type=flags.count, default=2)
    args, start = parser.parse_args(), Path.cwd()
    with flags.output_folder(args.output, own_data=False) as output:
        output = output.resolve()
        (code := output / "with-new-import").mkdir(exist_ok=True)
        for file in args.source.glob("*.py"):
            text = re.sub(r"(?m)^import tensorflow as tf", IMPORT, file.read_text("utf-8"))
            (code / file.name).write_text(text, "utf-8")
        sys.path.insert(0, str(code))
        import model

        model.PSPNet101 = getattr(model, NETWORKS[args.side])
        sys.argv[1:] = [
            f"--data-dir={output}", f"--data-list={generate(output, args.side)}",
            f"--input-size={args.side},{args.side}", f"--num-classes={CLASSES}",
            f"--batch-size={args.batch}", f"--num-steps={args.steps}",
            "--update-mean-var", "--train-beta-gamma",
        ]  # fmt: skip
        meter = Meter()
        os.chdir(output)  # it keeps its checkpoints in ./model
        try:
            runpy.run_path(str(code / "train.py"), run_name="__main__")
        finally:
            os.chdir(start)
        meter.lap(f"{args.steps} steps")
        meter.finish()


if __name__ == "__main__":
    main()
