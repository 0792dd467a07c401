"""Keras 3's batch norm as one fused op, which has no float64. So that is Keras's own, unfused."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_harness import as_on_a_gpu, assert_same, flat, keras_release, random

from fullres.compat.patch import wrapped
from fullres.tensorflow.entry import keras_batch_norm

IMAGES, VOLUMES = (2, 5, 6, 3), (2, 3, 4, 5, 3)


def gradients(layer, x, **options):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **{"training": True} | options)
        loss = tf.reduce_sum(tf.cast(y, x.dtype) * random(*y.shape, seed=3).astype(x.dtype.name))
    return y, tape.gradient(loss, [x, *layer.trainable_weights])


def penalty(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.square(gradients(layer, x)[1][0]))
    return tape.gradient(loss, [x, layer.gamma])


def jacobian(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)[0, 0, 0]
    return tape.jacobian(y, x)


def masked(layer, x):
    return gradients(layer, x, mask=tf.constant(random(*x.shape[:-1]) > 0))


# Each has a shape, the layer's options, a use, and whether that is fused.
CASES = {
    "images": (IMAGES, {}, gradients, True),
    "volumes": (VOLUMES, {"epsilon": 1e-7}, gradients, True),
    "channels first": (IMAGES, {"axis": 1}, gradients, True),
    "no weights": (IMAGES, {"scale": False, "center": False}, gradients, True),
    "one pixel": ((1, 1, 1, 3), {"epsilon": 1.0}, gradients, True),
    "half": (IMAGES, {"dtype": "mixed_float16"}, gradients, True),
    "penalty": (IMAGES, {}, penalty, True),
    "penalty on volumes": (VOLUMES, {}, penalty, True),
    "jacobian": (IMAGES, {}, jacobian, True),
    "jacobian of volumes": (VOLUMES, {}, jacobian, True),
    "middle axis": (IMAGES, {"axis": 2}, gradients, False),
    "rows": ((5, 3), {}, gradients, False),
    "frozen": (IMAGES, {"trainable": False}, gradients, False),
    "inference": (IMAGES, {}, lambda *both: gradients(*both, training=False), False),
    "masked": (IMAGES, {}, masked, False),
}


@pytest.mark.parametrize(
    ("name", "is_eager"), [*[(name, False) for name in CASES], ("images", True), ("penalty", True)]
)
def test_results_and_moving_statistics_are_those_of_keras(name, is_eager, device, monkeypatch):
    keras, (shape, options, use, is_fused) = keras_release(3), CASES[name]
    x, fused = np.float16(3 + 2 * random(*shape)), []

    def program(dtype, **options):
        layer = keras.layers.BatchNormalization(momentum=0.6, **{"dtype": dtype} | options)
        layer.build(shape)
        layer.set_weights(
            [2 + np.sin(i + np.arange(*w.shape)) for i, w in enumerate(layer.weights)]
        )
        given = tf.constant(x.astype(layer.compute_dtype))
        step = use if is_eager else tf.function(use, autograph=False)
        return [a.astype(float) for a in flat((step(layer, given), layer.get_weights()))]

    def noted(original, *arguments):
        fused.append(None)
        return original(*arguments)

    want = program(**options | {"dtype": "float64"})
    monkeypatch.setattr(keras_batch_norm, "gpu", SimpleNamespace(is_in_use=lambda session: True))
    with as_on_a_gpu(device), wrapped(keras_batch_norm, "_fused", noted):
        got = program(**{"dtype": "float32"} | options)
    assert_same(got, want, 5e-3 if name == "half" else 2e-5)
    assert bool(fused) == is_fused
