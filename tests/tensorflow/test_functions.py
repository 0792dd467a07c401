"""`tf.function`, tapes and eager code."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_harness import SHAPE, Network, assert_same, check, flat, in_tiles, random

import fullres


def loop(net, x):
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, net.second(x)), [0, x])[1]


def branch(net, x):
    return tf.cond(tf.reduce_mean(x) > 0, lambda: net.second(x), lambda: x * 2)


def case(net, x):
    return tf.switch_case(tf.rank(x) - 3, [lambda: x, lambda: net.second(x)])


def mapped(net, x):
    return tf.map_fn(lambda image: net.second(image[None])[0], x)


def dilated(net, x):
    return tf.nn.atrous_conv2d(x, net.weights[1], 4, "SAME")


def dilated_with_a_bias(net, x):
    scattered = tf.space_to_batch(x, [2, 2], [[1, 1], [2, 2]])
    return tf.batch_to_space(net.second(scattered), [2, 2], [[0, 0], [0, 0]])


def custom(net, x):
    @tf.custom_gradient
    def reversed_gradient(x):
        return tf.ensure_shape(x, [None, None, None, 8]), lambda gradient: -gradient

    return net.second(reversed_gradient(x))


MIDDLES = {
    "plain": lambda net, x: net.second(x),
    "nested": lambda net, x: tf.function(net.second)(x),
    "loop": loop,
    "branch": branch,
    "case": case,
    "map_fn": mapped,
    "dilated": dilated,
    "dilated with a bias": dilated_with_a_bias,
    "custom gradient": custom,
    "dropout": lambda net, x: tf.nn.dropout(net.second(tf.nn.dropout(x, 0.3)), 0.3),
    "largest": lambda net, x: tf.reduce_max(net.second(x), 1, keepdims=True),
}
WAYS = {
    "tape inside": lambda net, loss: tf.function(lambda x: net.step(x, loss), autograph=False),
    "tape around": lambda net, loss: (
        lambda x, loss=tf.function(loss, autograph=False): net.step(x, loss)  # noqa: B008
    ),
    "eager": lambda net, loss: lambda x: net.step(x, loss),
}


def training(way, middle):
    def program():
        net = Network()
        step = way(net, lambda x: net.loss(x, lambda y: middle(net, y)))
        return [step(tf.constant(random(*SHAPE, seed=i))) for i in range(2)], net.weights

    return program


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("middle", MIDDLES)
def test_training_is_exact(way, middle):
    check(training(WAYS[way], MIDDLES[middle]))


def test_a_dilated_convolution_moves_no_pixels():
    report = check(training(WAYS["tape inside"], dilated))
    assert not {"clone", "copy"} & set(report.ops_tiled)


@pytest.mark.parametrize("middle", ["plain", "dropout"])
def test_jit_compile(middle):
    def way(net, loss):
        return tf.function(lambda x: net.step(x, loss), jit_compile=True, autograph=False)

    def stateless(net, x):
        seed = tf.cast(x[0, 0, 0, :2] > -1, tf.int32)  # A constant one would be folded.
        return tf.nn.experimental.stateless_dropout(net.second(x), 0.3, seed)

    check(training(way, MIDDLES[middle] if middle == "plain" else stateless))


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
def test_a_gradient_penalty(wrap):
    def penalty(net, x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = net.loss(x)
        return tf.reduce_sum(tf.square(inner.gradient(score, x)))

    def program():
        net = Network()
        return wrap(net.step)(tf.constant(random(*SHAPE)), lambda x: penalty(net, x)), net.weights

    check(program)


@pytest.mark.parametrize("name", ["OneDeviceStrategy", "MirroredStrategy"])
def test_a_strategy_with_one_device(name):
    def program():
        strategy = getattr(tf.distribute, name)(*["/cpu:0"] * (name == "OneDeviceStrategy"))
        with strategy.scope():
            net = Network()

        def gradients(x):
            with tf.GradientTape() as tape:
                loss = net.loss(x)
            return tape.gradient(loss, net.weights)

        data = tf.data.Dataset.from_tensor_slices(random(4, *SHAPE[1:])).batch(2)
        batches = iter(strategy.experimental_distribute_dataset(data))
        step = tf.function(lambda: strategy.run(gradients, (next(batches),)))
        return step(), step()

    check(program)


def test_an_op_without_a_translation_runs_untiled_and_is_reported():
    def untranslated(net, x):
        return net.second(tf.math.bessel_i0e(x))

    report = check(training(WAYS["tape inside"], untranslated), untiled=["BesselI0e", "BesselI1e"])
    lines = {op.where for op in report.ops_whole}
    assert f"{__file__}:{untranslated.__code__.co_firstlineno + 1}" in lines


def test_a_virtual_tensor_is_a_tensor(tmp_path):
    def uses(y):
        variable = tf.Variable(y)
        captured = tf.function(lambda: y + 1)
        rows = list(tf.data.Dataset.from_tensor_slices(y).as_numpy_iterator())
        called = tf.py_function(lambda z: z * 2, [y], y.dtype)
        text = str(y), repr(y[0, 0, 0]), f"{y.shape} {y.dtype} {len(y)} {tf.is_tensor(y)}"
        return (
            np.asarray(y), y.numpy(), tf.identity(y), tf.constant(y), tf.convert_to_tensor([y, y]),
            variable, captured(), rows, called, tf.shape(y), tf.size(y), float(y[1, 2, 3, 4]), text,
            tf.experimental.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(y)),
            tf.io.serialize_tensor(tf.round(y)), np.ones(8) * y, y == y,
        )  # fmt: skip

    x = tf.constant(random(*SHAPE))
    want = flat(uses(Network().first(x)))
    with in_tiles():
        y = Network().first(x)
        assert type(y) is not type(x)
        assert isinstance(y, (type(x), tf.Tensor))
        got = flat(uses(y))
    assert_same(got, want)
    assert_same(flat(uses(y)), want)


def test_a_tape_can_outlive_its_budget():
    net, x = Network(), tf.constant(random(*SHAPE))
    with tf.GradientTape() as plain:
        want = net.loss(x)
    with in_tiles(), tf.GradientTape() as tape:
        got = net.loss(x)
    assert_same(flat(tape.gradient(got, net.weights)), flat(plain.gradient(want, net.weights)))


def test_a_saved_model_opens_without_fullres_and_trains_in_tiles(tmp_path):
    x = tf.constant(random(*SHAPE))
    with in_tiles():
        net = Network()
        net.call = tf.function(net.loss, input_signature=[tf.TensorSpec([None] * 3 + [3], x.dtype)])
        net.step(x, net.call)
        tf.saved_model.save(net, str(tmp_path))

    def program():
        loaded = tf.saved_model.load(str(tmp_path))
        with tf.GradientTape() as tape:
            loss = loaded.call(x)
        assert_same(flat(loss), flat(net.loss(x)))
        return tape.gradient(loss, list(loaded.weights))

    check(program)


@pytest.mark.parametrize("way", WAYS)
def test_work_that_fits_is_left_to_tensorflow(way):
    program = training(WAYS[way], MIDDLES["dropout"])
    tf.random.set_seed(1)
    want = flat(program())
    tf.random.set_seed(1)
    with fullres.budget("8GiB", device="cpu") as run:
        got = flat(program())
    assert_same(got, want, tolerance=0)
    assert not run.report().ops_tiled


def test_a_seeded_stream_goes_on_when_the_input_outgrows_tensorflow():
    def program():
        net = Network()
        signature = [tf.TensorSpec([None] * 3 + [3], tf.float64)]
        loss = tf.function(lambda x: net.loss(tf.nn.dropout(x, 0.5)), input_signature=signature)
        return [loss(random(1, side, side, 3)) for side in (3, 4, 3, 20, 3)]

    check(program)


@pytest.mark.parametrize(("limit", "is_told"), [("400MiB", True), ("16GiB", False)])
def test_the_summary_says_what_pytorch_costs_beside_a_small_budget(limit, is_told):
    with in_tiles(limit, device="cpu") as run:
        Network().loss(random(*SHAPE))
    assert ("has loaded PyTorch" in str(run.report())) == is_told
