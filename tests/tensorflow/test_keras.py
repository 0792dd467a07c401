"""`fit`, `predict` and `train_on_batch`, in Keras 2 and Keras 3."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_harness import SHAPE, assert_same, check, flat, keras_release, random

import fullres

X, Y = random(4, *SHAPE[1:]), random(4, *SHAPE[1:3], 2, seed=1)


@pytest.fixture(params=[2, 3], ids=["keras 2", "keras 3"])
def keras(request):
    module = keras_release(request.param)
    module.backend.set_floatx("float64")
    module.mixed_precision.set_global_policy("float64")
    yield module
    module.backend.set_floatx("float32")
    module.mixed_precision.set_global_policy("float32")


def build(keras, optimiser="adam", **options):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((None, None, 3)), layers.Conv2D(8, 3, padding="same", use_bias=False),
        layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2),
        layers.Conv2D(2, 3, padding="same", dilation_rate=2),
    ])  # fmt: skip
    # Keras 3 compiles by default if it sees a GPU, and XLA has other random numbers.
    plain = {"jit_compile": False} if keras.__version__ >= "3" else {}
    model.compile(optimiser, "mse", **plain | options)
    return model


def fit(model, *data, **options):
    return model.fit(*data, verbose=0, shuffle=False, **options).history["loss"]


def generate():
    return ((X[i : i + 2, i:], Y[i : i + 2, i:]) for i in range(3))


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (lambda model: (fit(model, X, Y, batch_size=2), model.predict(X, 2, verbose=0)), {}),
        (lambda model: fit(model, generate(), steps_per_epoch=3), {}),
        (lambda model: (model.train_on_batch(X, Y), model.test_on_batch(X, Y)), {}),
        (lambda model: fit(model, X, Y, batch_size=2), {"run_eagerly": True}),
        pytest.param(
            lambda model: fit(model, X, Y, batch_size=1), {"steps_per_execution": 2},
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["fit and predict", "generator", "on batch", "eagerly", "several steps at once"],
)  # fmt: skip
def test_training_is_exact(keras, train, options):
    def program():
        model = build(keras, **options)
        return np.float32(flat(train(model))[0]), model.get_weights()

    check(program, 1e-9)


def test_a_fit_that_fits_is_left_to_tensorflow(keras):
    def program():
        model = build(keras, "sgd")
        return flat((fit(model, generate(), steps_per_epoch=3), model.get_weights()))

    want = program()
    with fullres.budget("8GiB", device="cpu") as run:
        assert_same(program(), want, tolerance=0)
    assert not run.report().ops_tiled


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", ["mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.heavy)]
)
def test_mixed_precision(keras, policy):
    keras.backend.set_floatx("float32")
    keras.mixed_precision.set_global_policy(policy)

    def program():
        model = build(keras, "sgd")
        return fit(model, X.astype("float32"), Y.astype("float32"), epochs=3), model.get_weights()

    if policy == "mixed_bfloat16":
        try:
            program()
        except tf.errors.InternalError:
            pytest.skip("this release has no bfloat16 convolution for this CPU")
    check(program, 5e-2)


@pytest.mark.heavy
def test_a_recurrent_layer(keras):
    def program():
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((3, 18, 20, 3)), keras.layers.ConvLSTM2D(4, 3)])
        model.compile("sgd", "mse")
        model.train_on_batch(random(2, 3, 18, 20, 3), random(2, 16, 18, 4))
        return model.get_weights()

    check(program)


@pytest.mark.slow
def test_keras_2_in_graph_mode():
    keras = keras_release(2)

    def program():
        with tf.Graph().as_default():
            model = build(keras, "sgd")
            return fit(model, X, Y, batch_size=2), model.get_weights()

    check(program, 1e-4)


@pytest.mark.parametrize("keras", [2], indirect=True)
def test_workers_load_no_large_batches_ahead(keras):
    loaded, seen = [], []

    class Frames(keras.utils.Sequence):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            loaded.append(index)
            return random(1, 900, 900, 3), random(1, 900, 900, 2)

    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 1)])
    model.compile("sgd", "mse")
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(len(loaded)))
    with fullres.budget("400MiB", device="cpu"):
        fit(model, Frames(), workers=4, callbacks=[count])
    assert loaded == [0, 0, 1, 2, 3]  # Keras looks at the first batch before it trains.
    assert seen[0] <= 3
