"""Trains DANNCE in TensorFlow, by the function behind its dannce-train command.

    python examples/run.py dannce-tf --source dannce

It trains a new AVG network on a generated recording from six cameras. See docs/dannce.md.
"""

import os
import sys
from pathlib import Path

import flags
import imageio
import numpy as np
import scipy.io
import tensorflow as tf
import yaml
from meter import Meter

CAMERAS, KEYPOINTS, MILLIMETRES = [f"Camera{number}" for number in range(1, 7)], 20, 240


def cells(entries: list) -> np.ndarray:
    """Return a column of MATLAB cells, as Label3D writes them."""
    column = np.empty((len(entries), 1), object)
    column[:, 0] = entries
    return column


def generate(side: int, samples: int) -> None:
    """Write volumes of noise with a coloured cube at each keypoint, their labels and videos."""
    rng = np.random.default_rng(0)
    axis = np.linspace(-MILLIMETRES / 2, MILLIMETRES / 2, side, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1).reshape(-1, 3)
    places = rng.integers(1, side - 1, (samples, KEYPOINTS, 3))
    colours = rng.integers(64, 256, (KEYPOINTS, 3 * len(CAMERAS)), np.uint8)
    for number in range(samples):
        views = rng.integers(0, 64, (side, side, side, colours.shape[1]), np.uint8)
        for place, colour in zip(places[number], colours):
            views[tuple(slice(n - 1, n + 2) for n in place)] = colour
        for name, array in (("image_volumes", views), ("grid_volumes", grid)):
            (folder := Path("npy_volumes", name)).mkdir(parents=True, exist_ok=True)
            np.save(folder / f"0_{number}.npy", array)
    for name in CAMERAS:  # DANNCE reads only their size, since it has the volumes
        (folder := Path("videos", name)).mkdir(parents=True, exist_ok=True)
        imageio.mimwrite(folder / "0.mp4", np.zeros((2, 32, 32, 3), np.uint8))
    frames = np.arange(samples)[:, None]
    labels = {
        "data_2d": np.ones((samples, 2 * KEYPOINTS)),
        "data_3d": axis[places].reshape(samples, -1),
        "data_frame": frames,
        "data_sampleID": frames,
    }
    camera = {"K": np.eye(3), "r": np.eye(3), "t": np.zeros(3)}
    per_camera = {"labelData": labels, "sync": labels, "params": camera}
    fields = {key: cells([entry] * len(CAMERAS)) for key, entry in per_camera.items()}
    scipy.io.savemat("label3d_dannce.mat", fields | {"camnames": cells(CAMERAS)})


def write_settings(side: int, batch: int, epochs: int) -> str:
    settings = {
        "io_config": "io.yaml", "net_type": "AVG", "train_mode": "new", "nvox": side,
        "vol_size": MILLIMETRES, "n_channels_out": KEYPOINTS, "new_n_channels_out": KEYPOINTS,
        "batch_size": batch, "epochs": epochs, "num_validation_per_exp": 0, "use_npy": True,
        "com_fromlabels": True, "rotate": False, "n_rand_views": "None", "verbose": 2,
        "num_train_per_exp": batch, "data_split_seed": 0,
    }  # fmt: skip
    files = {"dannce_train_dir": "trained", "exp": [{"label3d_file": "./label3d_dannce.mat"}]}
    Path("io.yaml").write_text(yaml.safe_dump(files))
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    return "config.yaml"


def main() -> None:
    parser = flags.parser_for(__doc__)
    flags.add_source(parser, "spoonsso/dannce", "dannce/cli.py")
    parser.add_argument("--voxels", type=flags.count, default=144, help="along a side")
    parser.add_argument("--batch", type=flags.count, default=1)
    parser.add_argument("--epochs", type=flags.count, default=2, help="of one step each")
    args, start = parser.parse_args(), Path.cwd()
    if args.voxels % 8:
        parser.error("--voxels must be a multiple of 8, since the network halves it three times")
    if args.epochs < 2:
        parser.error("DANNCE needs at least two epochs, to choose the best")
    sys.path.insert(0, str(args.source))
    from dannce.cli import dannce_train_cli

    with flags.output_folder(args.output, own_data=False) as output:
        os.chdir(output)  # DANNCE works in the project's folder
        try:
            generate(args.voxels, 2 * args.batch)
            sys.argv[1:] = [write_settings(args.voxels, args.batch, args.epochs)]
            tf.keras.utils.set_random_seed(0)
            meter = Meter()
            dannce_train_cli()
        finally:
            os.chdir(start)
        meter.lap(f"{args.epochs} steps")
        meter.finish()


if __name__ == "__main__":
    main()
