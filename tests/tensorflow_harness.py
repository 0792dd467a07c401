"""Runs a TensorFlow program without fullres and in tiles, and compares what it returns."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf

import fullres
from fullres.compat.patch import wrapped
from fullres.tensorflow.core import tf_private
from fullres.tensorflow.core.values import Value
from fullres.tensorflow.entry.routing import GraphRoute
from fullres.tensorflow.interpreter import placement
from fullres.tensorflow.interpreter.recorder import Recorder

v1 = tf.compat.v1
TILE = 8192  # bytes
SHAPE = 2, 18, 20, 3


def random(*shape, seed=0, dtype="float64"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def in_tiles(limit="4GiB", **options):
    return fullres.budget(limit, tile=TILE, **options)


@contextmanager
def as_on_a_gpu(device, limit="4GiB", **options):
    """Enter a budget in which graphs run as they do on a GPU, and yield counts of its work."""
    counts = Counter()

    def counted(name):
        def call(original, *arguments):
            counts[name(*arguments)] += 1
            return original(*arguments)

        return call

    with (
        wrapped(placement, "is_gpu", lambda original, engine: True),
        wrapped(GraphRoute, "_fits", lambda original, route, *_: not route.schedule.has_layers),
        wrapped(Recorder, "compute", counted(lambda *_: "recorded")),
        wrapped(Value, "copy_to_host", counted(lambda value: ("D2H", value.shape))),
        wrapped(Value, "host_tensor", counted(lambda value: ("H2D", value.shape))),
        wrapped(tf_private, "execute", counted(lambda name, *_: name)),
        fullres.budget(limit, device=device, **options),
    ):
        yield counts


def flat(results):
    return [np.asarray(each) for each in tf.nest.flatten(results, expand_composites=True)]


def assert_same(got, want, tolerance=1e-10):
    assert len(got) == len(want) > 0
    for ours, theirs in zip(got, want):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind in "OSU":
            assert (ours == theirs).all()
        else:
            ours, theirs = ours.astype(float), theirs.astype(float)
            scale = max(1e-3, np.abs(theirs).max(initial=0))
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check(program, tolerance=1e-10, tiled="convolution", untiled=()):
    """Assert that `program()` returns the same in tiles, and that those ops alone ran untiled."""
    tf.random.set_seed(1)
    want = flat(program())
    tf.random.set_seed(1)
    with in_tiles() as run:
        got = flat(program())
    assert_same(got, want, tolerance)
    report = run.report()
    assert report.ops_tiled.get(tiled), report.ops_tiled
    assert {op.op for op in report.ops_whole if op.op[0].isupper()} == set(untiled), (
        report.ops_whole
    )
    return report


def keras_release(number):
    """Return Keras 2 or Keras 3, or skip the test."""
    for name in ("keras", "tf_keras"):
        module = pytest.importorskip(name)
        if module.__version__.startswith(str(number)):
            return module
    return pytest.skip(f"needs Keras {number}")


class Network(tf.Module):
    """Two convolutions and a product, with its own loss and update."""

    def __init__(self):
        shapes = (3, 3, 3, 8), (3, 3, 8, 8), (8, 2)
        self.weights = [tf.Variable(0.3 * random(*s, seed=i)) for i, s in enumerate(shapes)]

    def first(self, x):
        return tf.nn.relu(tf.nn.conv2d(x, self.weights[0], 1, "SAME"))

    def second(self, x):
        return tf.tanh(tf.nn.conv2d(x, self.weights[1], 1, "SAME"))

    def head(self, x):
        return tf.reduce_sum(tf.square(tf.reduce_mean(x, [1, 2]) @ self.weights[2] - 1))

    def loss(self, x, middle=None):
        return self.head((middle or self.second)(self.first(x)))

    def step(self, x, loss=None):
        with tf.GradientTape() as tape:
            value = (loss or self.loss)(x)
        for weight, gradient in zip(self.weights, tape.gradient(value, self.weights)):
            weight.assign_sub(0.1 * gradient)
        return value
