"""A step that fails changes no variable, and many steps leave nothing behind."""

import gc
import signal

import numpy as np
import psutil
import pytest
import tensorflow as tf
from fresh_process import linux, measured
from harness import engine, tiled
from tensorflow_harness import SHAPE, TILE, Network, assert_same, flat, in_tiles, random, v1

import fullres
from fullres.api import show_progress
from fullres.tensorflow.core import tf_private


@pytest.fixture(params=["function", "session"])
def trainer(request):
    """Yield a step that also counts itself first, and what reads all variables."""
    if request.param == "function":
        net, count = Network(), tf.Variable(0)

        @tf.function(input_signature=[tf.TensorSpec([None] * 3 + [3], tf.float64)])
        def step(x):
            count.assign_add(1)
            return net.step(x)

        yield step, lambda: flat([count, *net.weights])
        return
    with tf.Graph().as_default(), v1.Session() as session:
        net, count, x = Network(), v1.Variable(0), v1.placeholder(tf.float64, [None] * 3 + [3])
        with tf.control_dependencies([count.assign_add(1)]):
            update = v1.train.AdamOptimizer().minimize(net.loss(x), var_list=list(net.weights))
        session.run(v1.global_variables_initializer())
        variables = [count, *net.weights]
        yield lambda batch: session.run(update, {x: batch}), lambda: flat(session.run(variables))


def test_ctrl_c_among_the_tiles_changes_no_variable(trainer):
    step, read = trainer
    run, tasks = in_tiles(), []

    def interrupt(done, total):
        tasks.append(done)
        if len(tasks) == stop:
            signal.raise_signal(signal.SIGINT)

    show_progress(run, interrupt)
    with run:
        stop = 0
        step(random(*SHAPE))
        before, count = read(), len(tasks)
        for stop in (1, count // 2, count - 5):  # noqa: B007
            tasks.clear()
            with pytest.raises(KeyboardInterrupt):
                step(random(*SHAPE))
            assert_same(read(), before, tolerance=0)
        stop = 0
        step(random(*SHAPE))
    assert read()[0] == 2


def test_ctrl_c_among_the_writes_lets_them_all_happen(trainer, monkeypatch):
    step, read = trainer
    before = read()

    def interrupting(original):
        def run(*arguments):
            results = original(*arguments)
            if "AssignAddVariableOp" in types_in(*arguments):
                signal.raise_signal(signal.SIGINT)
            return results

        return run

    def types_in(first, *more):
        """Return the op that is executed, or the targets of a session's call."""
        is_eager = isinstance(first, str)
        return [first] if is_eager else [first.graph.get_operation_by_name(t).type for t in more[2]]

    for name in ("execute", "session_run"):
        monkeypatch.setattr(tf_private, name, interrupting(getattr(tf_private, name)))
    with in_tiles(device="cpu"), pytest.raises(KeyboardInterrupt):
        step(random(*SHAPE))
    assert not any(map(np.array_equal, read(), before))


def test_a_full_disk_changes_no_variable(trainer):
    step, read = trainer
    before = read()
    with pytest.raises(fullres.SpillError), tiled(TILE, room=0, disk_limit="16KiB"):
        step(random(2, 60, 60, 3))
    assert_same(read(), before, tolerance=0)


@linux
@pytest.mark.slow
def test_gradients_that_exceed_the_room_left_are_applied_in_turn():
    error, _ = measured("""
        import numpy as np, tensorflow as tf
        weights = [tf.Variable(np.eye(512, dtype="f4")) for _ in range(80)]

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                y = tf.nn.relu(tf.nn.conv2d(x, tf.ones((1, 1, 1, 64)), 1, "SAME"))
                y = tf.tile(tf.reduce_mean(y, [1, 2]), [1, 8])
                for weight in weights:
                    y = y @ weight
                loss = tf.reduce_sum(y)
            for weight, gradient in zip(weights, tape.gradient(loss, weights)):
                weight.assign_sub(gradient)

        step.get_concrete_function(x := tf.ones((1, 1024, 1024, 1)))
        with budget("256MiB", device="cpu"):
            unspillable = np.ones(185 << 20, "u1")
            step(x)
        print(max(np.abs(weight - np.eye(512) + 1).max() for weight in weights))
    """)
    assert error < 1e-5


def test_an_op_that_cannot_fit_is_named_with_its_line():
    net, count = Network(), tf.Variable(0)

    @tf.function
    def step(x):
        count.assign_add(1)
        wide = tf.tile(net.first(x), [1, 1, 1, 400])
        return tf.reduce_sum(tf.math.bessel_i0e(wide))

    line = step.python_function.__code__.co_firstlineno + 4
    with (
        pytest.raises(fullres.BudgetError, match=rf"`BesselI0e` at .*test_failures.py:{line} "),
        fullres.budget("256MiB", device="cpu"),
    ):
        step(random(1, 150, 150, 3))
    assert count == 0


def test_the_line_is_found_in_a_function_inside_a_loop():
    net = Network()

    @tf.function
    def inner(x):
        return tf.reduce_sum(tf.math.bessel_i0e(tf.tile(net.first(x), [1, 1, 1, 400])))

    @tf.function
    def step(x):
        total = tf.zeros([], x.dtype)
        for _ in tf.range(2):
            total += inner(x)
        return total

    line = inner.python_function.__code__.co_firstlineno + 2
    with (
        pytest.raises(fullres.BudgetError, match=rf"`BesselI0e` at .*test_failures.py:{line} "),
        fullres.budget("256MiB", device="cpu"),
    ):
        step(random(1, 150, 150, 3))


def test_an_iterator_ends_with_its_own_error():
    net, batches = (
        Network(),
        iter(tf.data.Dataset.from_tensor_slices(random(3, 18, 20, 3)).batch(2)),
    )
    step = tf.function(lambda: net.step(next(batches)))
    with in_tiles():
        step(), step()
        with pytest.raises(tf.errors.OutOfRangeError):
            step()


def test_a_release_that_cannot_be_served_is_named(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "1.15.5")
    with pytest.warns(UserWarning, match=r"TensorFlow 1\.15\.5.*compat\.v1"), in_tiles() as run:
        Network().loss(random(*SHAPE))
    assert not run.report().ops_tiled


@pytest.mark.parametrize("steps", [30, pytest.param(1000, marks=pytest.mark.heavy)])
def test_steps_at_changing_sizes_leave_nothing_behind(trainer, steps):
    sides = np.random.default_rng(0).integers(16, 48, (steps, 2))
    # The engine's caches, which are keyed by shape, take hundreds of steps to reach their bounds.
    step, sides = trainer[0], sides if steps > 100 else np.tile(sides[: steps // 5], (5, 1))
    readings = []
    with fullres.budget("4GiB", tile=4 * TILE):
        for part in np.split(sides, 5):
            for height, width in part:
                step(random(1, height, width, 3))
            gc.collect()
            readings.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
            assert engine().storages.virtual_bytes == engine().pool.resident == 0
    objects, resident = np.subtract(readings[-1], readings[-2])
    assert objects < 2000
    assert resident < 8 << 20
