"""Trains DANNCE's kind of network, a 3D U-Net over voxels seen by six cameras, by Keras 3's fit.

    fullres run --budget 2GiB examples/train_dannce.py
    fullres run --budget 2GiB examples/train_dannce.py --data volumes --weights old.hdf5
        --epochs 100 --output run1

Keras runs on PyTorch here. Without --data it trains on generated volumes. See docs/dannce.md.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"  # read when Keras is imported

import flags
import keras
import numpy as np
from keras import layers, ops
from meter import Meter

FOLDERS = ("image_volumes", "grid_volumes", "targets")
WIDTHS = (64, 128, 256, 512)


class SampleNorm(layers.Layer):
    """Normalises each sample over its voxels and channels together, with one gain and shift."""

    def build(self, input_shape: tuple) -> None:
        self.gain = self.add_weight(shape=(1,), initializer="ones")
        self.shift = self.add_weight(shape=(1,), initializer="zeros")

    def call(self, x):
        centred = x - ops.mean(x, axis=(1, 2, 3, 4), keepdims=True)
        spread = ops.sqrt(ops.mean(ops.square(centred), axis=(1, 2, 3, 4), keepdims=True))
        return centred * (self.gain / (spread + 1e-3)) + self.shift


class ExpectedPosition(layers.Layer):
    """Each keypoint's mean position under a softmax over all voxels: (batch, 3, keypoints)."""

    def call(self, scores, grid):
        belief = ops.softmax(ops.reshape(scores, (-1, grid.shape[1], scores.shape[-1])), axis=1)
        return ops.matmul(ops.swapaxes(grid, 1, 2), belief)


def two_convolutions(x, width: int):
    for _ in range(2):
        x = layers.ReLU()(SampleNorm()(layers.Conv3D(width, 3, padding="same")(x)))
    return x


def build_model(volume_shape: tuple[int, ...], keypoints: int) -> keras.Model:
    views = keras.Input(volume_shape, dtype="uint8")  # a quarter of float32's bytes to load
    grid = keras.Input((int(np.prod(volume_shape[:3])), 3))
    x = layers.Rescaling(1 / 127.5, -1)(views)
    skips = []
    for width in WIDTHS[:-1]:
        skips.append(two_convolutions(x, width))
        x = layers.MaxPooling3D(2)(skips[-1])
    x = two_convolutions(x, WIDTHS[-1])
    for width in reversed(WIDTHS[:-1]):
        x = layers.Conv3DTranspose(width, 2, strides=2)(x)
        x = two_convolutions(layers.Concatenate()([x, skips.pop()]), width)
    return keras.Model([views, grid], ExpectedPosition()(layers.Conv3D(keypoints, 1)(x), grid))


def labelled_error(target, predicted):
    """The mean squared error over the coordinates that are not NaN."""
    labelled = ops.logical_not(ops.isnan(target))
    error = ops.where(labelled, predicted - ops.nan_to_num(target), 0)
    return ops.sum(ops.square(error)) / ops.maximum(ops.sum(ops.cast(labelled, error.dtype)), 1)


class Volumes(keras.utils.PyDataset):
    """One .npy file per sample in each of FOLDERS, under the same name."""

    def __init__(self, folder: Path, batch: int) -> None:
        super().__init__()
        self.folder, self.batch = folder, batch
        self.names = sorted(path.name for path in (folder / FOLDERS[0]).glob("*.npy"))
        if len(self.names) < batch:
            raise ValueError(f"{folder / FOLDERS[0]} has too few .npy files for a batch of {batch}")
        self.shape = np.load(folder / FOLDERS[0] / self.names[0], mmap_mode="r").shape
        self.keypoints = np.load(folder / FOLDERS[2] / self.names[0]).shape[-1]
        if len(self.shape) != 4 or any(n % 8 for n in self.shape[:3]) or self.shape[3] % 3:
            raise ValueError(
                f"{self.names[0]} has shape {self.shape}. A volume needs three sides that are "
                "multiples of 8, then three channels per camera."
            )
        shapes = (self.shape, (int(np.prod(self.shape[:3])), 3), (3, self.keypoints))
        for name in self.names:
            for part, shape in zip(FOLDERS, shapes):
                if (found := np.load(folder / part / name, mmap_mode="r").shape) != shape:
                    raise ValueError(f"{folder / part / name} has shape {found}, not {shape}")

    def __len__(self) -> int:
        return len(self.names) // self.batch

    def __getitem__(self, number: int):
        names = self.names[number * self.batch : (number + 1) * self.batch]
        views, grids, targets = (
            np.stack([np.load(self.folder / part / name) for name in names]) for part in FOLDERS
        )
        if views.dtype != np.uint8:
            raise ValueError(f"{names[0]} holds {views.dtype}, not raw colours in uint8")
        return (views, grids.astype("float32")), targets.astype("float32")


def generate(folder: Path, samples: int, side: int, cameras: int = 6, keypoints: int = 22) -> Path:
    """Noise with a coloured cube at each keypoint, in a box of 240 mm."""
    rng = np.random.default_rng(0)
    axis = np.linspace(-120, 120, side, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1).reshape(-1, 3)
    colours = rng.integers(64, 256, (keypoints, 3 * cameras), np.uint8)
    for number in range(samples):
        views = rng.integers(0, 64, (side, side, side, 3 * cameras), np.uint8)
        places = rng.integers(1, side - 1, (keypoints, 3))
        for place, colour in zip(places, colours):
            views[tuple(slice(n - 1, n + 2) for n in place)] = colour
        target = axis[places.T]
        target[:, number % keypoints] = np.nan  # one keypoint is hidden
        for part, array in zip(FOLDERS, (views, grid, target)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            np.save(folder / part / f"0_{number}.npy", array)
    return folder


def train(args: argparse.Namespace, output: Path) -> None:
    meter = Meter()
    keras.utils.set_random_seed(0)
    try:
        folder = args.data or generate(output / "generated", args.batch, args.voxels)
        volumes = Volumes(folder, args.batch)
        model = build_model(volumes.shape, volumes.keypoints)
        if args.weights:
            model.load_weights(args.weights)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    model.compile(keras.optimizers.Adam(args.lr), labelled_error)
    lines = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda _, logs: meter.start(),
        on_train_batch_end=lambda _, logs: meter.step(f"epoch's mean loss {logs['loss']:.7g}"),
    )
    save = keras.callbacks.ModelCheckpoint(output / "dannce.weights.h5", save_weights_only=True)
    model.fit(volumes, epochs=args.epochs, callbacks=[lines, save], verbose=0)
    meter.finish()


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(FOLDERS)}")
    parser.add_argument("--weights", type=Path, help="DANNCE's .hdf5, or this script's .weights.h5")
    parser.add_argument("--voxels", type=flags.count, default=144, help="a side of generated data")
    parser.add_argument("--epochs", type=flags.count, default=1)
    parser.add_argument("--batch", type=flags.count, default=1)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    if args.voxels % 8:
        parser.error("--voxels must be a multiple of 8, since the network halves it three times")
    with flags.output_folder(args.output, own_data=bool(args.data)) as output:
        train(args, output)


if __name__ == "__main__":
    main()
