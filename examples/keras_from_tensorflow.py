"""Carries weights from tf.keras to Keras 3 on PyTorch, checks them, and goes on training there.

    fullres run --budget 512MiB examples/keras_from_tensorflow.py

A child process trains a small network in TensorFlow, and saves its weights and its predictions.
This process builds the same network on PyTorch, and must predict the same. To move your own model,
replace `build_model`. See docs/tensorflow.md.
"""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import flags
import numpy as np

FILES = {"2": "model.h5", "3": "model.weights.h5"}
TOLERANCE = 1e-4


def build_model(keras: ModuleType):
    """The same lines serve both sides, since they use Keras's layers and nothing from `tf`."""
    layers = keras.layers
    x = image = keras.Input((None, None, 3))
    for width, stride in ((32, 1), (64, 2), (64, 1)):
        x = layers.Conv2D(width, 3, stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(x))
    x = layers.Conv2DTranspose(32, 3, 2, padding="same", activation="relu")(x)
    model = keras.Model(image, layers.Conv2D(1, 1)(x))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def pictures(width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, and its brightness as the target."""
    images = np.random.default_rng(0).random((1, height // 2 * 2, width // 2 * 2, 3), np.float32)
    return images, images.mean(-1, keepdims=True)


def save_in_tensorflow(weights: Path) -> None:
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    model = build_model(tf.keras)
    model.fit(*pictures(64, 64), epochs=5, verbose=0)
    model.save_weights(str(weights))
    np.save(weights.with_name("predicted.npy"), model.predict(pictures(96, 64)[0], verbose=0))


def continue_in_pytorch(weights: Path, size: tuple[int, int], steps: int) -> None:
    os.environ["KERAS_BACKEND"] = "torch"  # read when Keras is imported
    import keras
    from meter import Meter

    meter = Meter()
    model = build_model(keras)
    model.load_weights(weights)
    expected = np.load(weights.with_name("predicted.npy"))
    predicted = model.predict(pictures(96, 64)[0], verbose=0)
    error = np.linalg.norm(predicted - expected) / np.linalg.norm(expected)
    print(f"predictions differ from TensorFlow's by {error:.1e} of their norm")
    if not error < TOLERANCE:
        sys.exit("That is more than rounding: the two models are not the same.")

    lines = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda _, logs: meter.start(),
        on_train_batch_end=lambda _, logs: meter.step(f"loss {logs['loss']:.7g}"),
    )
    model.fit(*pictures(*size), epochs=steps, callbacks=[lines], verbose=0)
    model.save_weights(weights.with_name("continued.weights.h5"))
    meter.finish()


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--keras", choices=FILES, default="2", help="the version behind tf.keras")
    parser.add_argument("--size", type=flags.size, default="1920x1080", help="trained on PyTorch")
    parser.add_argument("--steps", type=flags.count, default=2)
    parser.add_argument("--save", type=Path, metavar="FILE", help="run the TensorFlow side only")
    args = parser.parse_args()
    if args.save:
        return save_in_tensorflow(args.save)

    with flags.output_folder(args.output, own_data=False) as output:
        weights = output / FILES[args.keras]
        settings = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": str(args.keras == "2")}
        command = [sys.executable, __file__, "--save", weights]
        if subprocess.run(command, env=os.environ | settings).returncode:
            sys.exit("The TensorFlow side failed. It needs the packages tensorflow and tf-keras.")
        continue_in_pytorch(weights, args.size, args.steps)


if __name__ == "__main__":
    main()
