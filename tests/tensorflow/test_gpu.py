"""On a GPU the engine runs the layers, TensorFlow stays on the CPU, and scripts still see a GPU."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow_harness import SHAPE, Network, assert_same, flat, keras_release, random, v1

import fullres

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
@pytest.mark.parametrize("tile", [None, 8192])
def test_layers_run_on_the_gpu(wrap, tile):
    def program():
        net = Network()
        step = wrap(net.step)
        with tf.device("/GPU:0"):
            return flat(([step(tf.constant(random(*SHAPE))) for _ in range(2)], net.weights))

    with fullres.budget("1GiB", tile=tile) as run:
        got = program()
    assert_same(got, program())
    assert run.report().device.startswith("cuda")
    assert torch.cuda.max_memory_allocated() > 0


def test_a_session_may_name_the_gpu_and_put_channels_first():
    images, filters = random(*SHAPE), random(3, 3, 3, 4)
    with fullres.budget("1GiB"), tf.Graph().as_default():
        with tf.device("/gpu:0"):
            first = tf.transpose(images, [0, 3, 1, 2])
            y = tf.nn.conv2d(first, weight := v1.Variable(filters), 1, "SAME", data_format="NCHW")
        options = v1.GPUOptions(allow_growth=True, visible_device_list="0")
        with v1.Session(config=v1.ConfigProto(gpu_options=options)) as session:
            session.run(weight.initializer)
            got = session.run(y)
    assert_same([got.transpose(0, 2, 3, 1)], flat(tf.nn.conv2d(images, filters, 1, "SAME")))


def test_a_script_finds_the_gpu_and_can_decline_it():
    with fullres.budget("1GiB") as run:
        (gpu,) = tf.config.list_physical_devices("GPU")
        tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(512)])
        assert tf.config.experimental.get_memory_growth(gpu)
        assert tf.config.experimental.get_device_details(gpu)["device_name"]
        assert tf.test.is_gpu_available()
        assert tf.test.gpu_device_name() == "/device:GPU:0"
        assert [each.name for each in tf.config.list_logical_devices("GPU")] == ["/device:GPU:0"]
        tf.config.set_visible_devices([], "GPU")
        assert not tf.config.get_visible_devices("GPU")
        assert not tf.config.list_logical_devices("GPU")
        Network().loss(random(*SHAPE))
    assert run.report().device == "cpu"


def test_memory_statistics_follow_the_gpu():
    with fullres.budget("1GiB"):
        tf.config.experimental.reset_memory_stats("GPU:0")
        Network().loss(random(2, 256, 256, 3))
        before = tf.config.experimental.get_memory_info("GPU:0")
        tf.config.experimental.reset_memory_stats("GPU:0")
        after = tf.config.experimental.get_memory_info("GPU:0")
    assert before["peak"] >= after["peak"] + (8 << 20)


def test_a_strategy_takes_the_gpu():
    def program():
        with (strategy := tf.distribute.MirroredStrategy()).scope():
            net = Network()
        loss = tf.function(lambda x: strategy.run(net.loss, (x,)))(random(*SHAPE))
        return flat(loss), strategy.extended.worker_devices

    with fullres.budget("1GiB"):
        got, (device,) = program()
    assert device.endswith("GPU:0")
    assert_same(got, flat(Network().loss(random(*SHAPE))))


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
@pytest.mark.parametrize("tile", [None, 128])
def test_indices_out_of_range_do_what_they_do_on_a_gpu(wrap, tile):
    table, rows, places = random(5, 4), random(3, 4, seed=1), [[1], [7], [4]]
    picked, added, written = table[[1, 0, 4]] * [[1], [0], [1]], table.copy(), table.copy()
    added[[1, 4]] += rows[::2]
    written[[1, 4]] = rows[::2]

    def program(x, variable):
        with tf.GradientTape() as tape:
            tape.watch(x)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 255, 3, -1, 1], x)
        return (
            tf.gather(x, [1, 7, 4]), tf.gather(variable, [1, 5, 4]), tf.gather_nd(x, places),
            tf.transpose(tf.gather(tf.transpose(x), [1, 9, 4], axis=1)),
            tf.gather(x, [[3], [4], [0], [1], [2]], batch_dims=1)[:2, 0],
            tf.tensor_scatter_nd_add(x, places, rows), tf.tensor_scatter_nd_update(x, places, rows),
            x + tf.scatter_nd(places, rows, [5, 4]),
            x + tf.math.unsorted_segment_sum(rows, [1, 7, 4], 5),
            tf.math.is_nan(losses), tf.reduce_all(tf.math.is_nan(tape.gradient(losses, x)), 1),
        )  # fmt: skip

    with fullres.budget("1GiB", tile=tile):
        got = flat(wrap(program)(tf.constant(table), tf.Variable(table)))
        with tf.device("/CPU:0"), pytest.raises(tf.errors.InvalidArgumentError):
            tf.gather(table[:, 0], [7])
    bad, pair = np.array([False, True, False, True, False]), np.array([table[0, 3], 0])
    assert_same(got, [*[picked] * 4, pair, added, written, added, added, bad, bad])


@pytest.mark.parametrize("release", [2, 3])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("is_eager", [False, True], ids=["graph", "eager"])
def test_recurrent_layers_that_ask_for_cudnn(release, kind, is_eager):
    keras, x = keras_release(release), random(3, 5, 4)
    mask = tf.sequence_mask([5, 2, 4])

    def program(**options):
        keras.utils.set_random_seed(1)
        layers = [
            getattr(keras.layers, kind)(6, dtype="float64", bias_initializer="normal", **more)
            for more in (options, {"go_backwards": True, "return_sequences": True, **options})
        ]
        for layer in layers:
            layer.build(x.shape)
        weights = [weight for layer in layers for weight in layer.trainable_weights]

        def step(x):
            with tf.GradientTape() as tape:
                results = layers[0](x, mask=mask), layers[1](x)
                loss = sum(tf.reduce_sum(tf.sin(each)) for each in results)
            return results, tape.gradient(loss, weights)

        return flat((step if is_eager else tf.function(step))(tf.constant(x)))

    want = program()
    with fullres.budget("1GiB"):
        assert_same(program(**{"use_cudnn": True} if release == 3 else {}), want)
