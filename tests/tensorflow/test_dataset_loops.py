"""Loops over a data set inside a `tf.function`."""

import pytest
import tensorflow as tf
from tensorflow_harness import SHAPE, Network, check, in_tiles, random

import fullres


def batches():
    return tf.data.Dataset.from_tensor_slices(random(5, *SHAPE[1:])).shuffle(5, seed=1).batch(2)


def summing(step, data):
    total = tf.constant(0, tf.float64)
    for x in data:
        total += step(x)
    return total


def without_state(step, data):
    for x in data:
        step(x)
    return ()


def breaking(step, data):
    total = tf.constant(0, tf.float64)
    for i, x in data.repeat().enumerate():
        if i == 2:
            break
        total += step(x)
    return total


def epochs(step, data):
    total = tf.constant(0, tf.float64)
    for _ in tf.range(2):
        for x in data.map(lambda x: x / 2).prefetch(1):
            total += step(x)
    return total


def reducing(step, data):
    return data.reduce(tf.constant(0, tf.float64), lambda total, x: total + step(x))


def collecting(step, data):
    losses = tf.TensorArray(tf.float64, 0, dynamic_size=True)
    for x in data:
        losses = losses.write(losses.size(), step(x))
    return losses.stack()


@pytest.mark.filterwarnings("ignore:Seed 1 from outer graph")
@pytest.mark.parametrize("loop", [summing, without_state, breaking, epochs, reducing, collecting])
def test_training_is_exact(loop):
    def program():
        net, data = Network(), batches()

        @tf.function if loop is epochs else lambda function: function
        def step(x):
            return net.step(x, lambda x: net.loss(x, lambda y: net.second(tf.nn.dropout(y, 0.3))))

        epoch = tf.function(lambda data: loop(step, data))
        return epoch(data), epoch(data), net.weights

    check(program)


def test_an_error_of_the_data_set_keeps_its_type():
    net = Network()
    data = batches().map(lambda x: tf.debugging.check_numerics(x / 0, "a bad frame"))
    raises = pytest.raises(tf.errors.InvalidArgumentError, match="a bad frame")
    with in_tiles(), raises:
        tf.function(lambda: summing(net.step, data))()


@pytest.mark.parametrize("wrap", [iter, lambda data: data], ids=["iterator", "data set"])
def test_images_of_unknown_size_are_taken_for_large_ones(wrap):
    net, spec = Network(), tf.TensorSpec([None, None, None, SHAPE[-1]], tf.float64)
    data = tf.data.Dataset.from_generator(
        lambda: [random(1, 768, 768, SHAPE[-1])], output_signature=spec
    )
    with fullres.budget("128MiB", device="cpu") as run:
        tf.function(lambda: summing(net.step, wrap(data)))()
    assert run.report().ops_tiled
