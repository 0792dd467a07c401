"""Times Keras training steps on a GPU: `python -m benchmarks.keras_steps NAME`. Needs Keras 3."""

import argparse
import time

import numpy as np
import torch

import fullres

_WARM_UP, _TIMED = 4, 4  # steps


def _stack(keras, rate):
    layers = [keras.Input((512, 512, 3))]
    for _ in range(4):
        layers.append(keras.layers.Conv2D(32, 3, padding="same"))
        layers += [keras.layers.Dropout(rate)] if rate else []
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D()])


def _application(name, **options):
    return lambda keras: getattr(keras.applications, name)(weights=None, **options)


# Each has a budget, a model and the shape of its batch.
STEPS = {
    "resnet": ("auto", _application("ResNet50"), (16, 224, 224, 3)),
    "large-resnet": (
        "3GiB",
        _application("ResNet50", include_top=False, pooling="avg"),
        (1, 1120, 1984, 3),
    ),
    "efficientnet": ("auto", _application("EfficientNetB0"), (16, 224, 224, 3)),
    "xception": ("3GiB", _application("Xception"), (16, 299, 299, 3)),
    "dropout": ("auto", lambda keras: _stack(keras, 0.2), (4, 512, 512, 3)),
    "no-dropout": ("auto", lambda keras: _stack(keras, 0), (4, 512, 512, 3)),
}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keras_steps", description=__doc__)
    parser.add_argument("name", choices=STEPS)
    limit, build, shape = STEPS[parser.parse_args(argv).name]
    with fullres.budget(limit, device="cuda"):
        import keras

        model = build(keras)
        model.compile("adam", "mse")
        x, y = np.zeros(shape, "f4"), np.zeros((shape[0], model.output_shape[-1]), "f4")
        for step in range(_WARM_UP + _TIMED):
            if step == _WARM_UP:
                torch.cuda.synchronize()
                began = time.perf_counter()
            model.train_on_batch(x, y)
        torch.cuda.synchronize()
        print(f"{(time.perf_counter() - began) / _TIMED * 1e3:.0f} ms a step")


if __name__ == "__main__":
    main()
