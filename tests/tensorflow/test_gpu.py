"""On a GPU the engine runs the layers, TensorFlow stays on the CPU, and scripts still see a GPU."""

import pytest
import tensorflow as tf
import torch
from tensorflow_harness import SHAPE, Network, assert_same, flat, random, v1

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
        assert not tf.config.list_logical_devices("GPU")
        tf.config.set_visible_devices([], "GPU")
        assert not tf.config.get_visible_devices("GPU")
        Network().loss(random(*SHAPE))
    assert run.report().device == "cpu"
