"""Trains StarDist or CARE on whole images of generated nuclei, and predicts one without tiles.

    python examples/run.py stardist
    python examples/run.py stardist --tool care

Both are the released packages, called as in their own notebooks. See docs/stardist.md.
"""

import time

import flags
import numpy as np
import tensorflow as tf
from csbdeep.models import CARE, Config
from scipy.ndimage import gaussian_filter
from skimage.draw import disk
from stardist.models import Config2D, StarDist2D


def nuclei(side: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a noisy image of discs, the clean one, and the discs' labels."""
    rng, labels = np.random.default_rng(seed), np.zeros((side, side), np.int32)
    for number in range(1, side * side // 8000 + 2):
        labels[disk(rng.integers(0, side, 2), rng.integers(6, 14), shape=labels.shape)] = number
    clean = gaussian_filter((labels > 0).astype(np.float32), 2)
    return clean + rng.normal(0, 0.2, clean.shape).astype(np.float32), clean, labels


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--tool", choices=["stardist", "care"], default="stardist")
    parser.add_argument("--side", type=flags.count, default=1280, help="a multiple of 16")
    parser.add_argument("--steps", type=int, default=2, help="0 only predicts")
    args = parser.parse_args()
    if args.side % 16:
        parser.error("--side must be a multiple of 16, since the networks halve it several times")
    noisy, clean, labels = map(np.stack, zip(*[nuclei(args.side, seed) for seed in range(2)]))
    options = {"train_batch_size": 1, "train_tensorboard": False}
    schedule = {"epochs": 1, "steps_per_epoch": args.steps}
    tf.keras.utils.set_random_seed(0)
    began = time.process_time()
    with flags.output_folder(args.output, own_data=False) as output:
        if args.tool == "stardist":
            config = Config2D(train_patch_size=(args.side, args.side), **options)
            model = StarDist2D(config, "stardist", str(output))
            data = noisy, labels
        else:
            model = CARE(Config("YXC", **options), "care", str(output))
            data = noisy[..., None], clean[..., None]
        if args.steps:
            history = model.train(*data, validation_data=[each[1:] for each in data], **schedule)
            print(f"loss {history.history['loss'][0]:.6f}")
        result = model.predict(noisy[0], "YX")
    mean = np.mean(result[0] if args.tool == "stardist" else result, dtype=float)
    print(f"mean prediction {mean:.6f}, after {time.process_time() - began:.0f} s of CPU")


if __name__ == "__main__":
    main()
