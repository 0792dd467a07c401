"""Sessions, queues and the control flow of TensorFlow 1."""

from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_harness import SHAPE, assert_same, check, flat, in_tiles, random, v1

import fullres


@contextmanager
def graph(functional=False):
    """Build a graph with the control flow of TensorFlow 1, or else with that of TensorFlow 2."""
    (v1.enable_control_flow_v2 if functional else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as built:
            v1.set_random_seed(1)
            yield built
    finally:
        v1.enable_control_flow_v2()


def network(x, middle=lambda layer, x: layer(x), resources=False):
    first, second = (
        v1.Variable(0.3 * random(3, 3, n, 8, seed=n), use_resource=resources) for n in (3, 8)
    )
    x = tf.nn.relu(tf.nn.conv2d(x, first, 1, "SAME"))
    return tf.reduce_mean(
        tf.square(middle(lambda x: tf.tanh(tf.nn.conv2d(x, second, 1, "SAME")), x))
    )


def images():
    return v1.placeholder(tf.float64, [None, None, None, 3])


def loop(layer, x):
    return v1.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, layer(x)), [0, x])[1]


def branch(layer, x):
    return v1.cond(tf.reduce_mean(x) > 0.5, lambda: layer(x), lambda: layer(x * 2))


def averaged(layer, x):
    """Normalise by a running mean, which the same step has just updated."""
    mean = v1.Variable(np.zeros(8), trainable=False, use_resource=False)
    with tf.control_dependencies([v1.assign_add(mean, tf.reduce_mean(x, [0, 1, 2]))]):
        return layer(x - tf.identity(mean))


MIDDLES = {
    "plain": lambda layer, x: layer(x),
    "loop": loop,
    "branch": branch,
    "branch in a loop": lambda layer, x: loop(lambda y: branch(layer, y), x),
    "loop in a loop": lambda layer, x: loop(lambda y: loop(layer, y), x),
    "loop in a dead branch": lambda layer, x: v1.cond(
        tf.size(x) < 0, lambda: loop(layer, x), lambda: layer(x)
    ),
    "map_fn": lambda layer, x: v1.map_fn(lambda image: layer(image[None])[0], x),
    "dropout": lambda layer, x: layer(tf.nn.dropout(x, 0.3)),
    "python": lambda layer, x: (
        layer(x) * v1.py_func(np.cos, [tf.stop_gradient(x[0, 0, 0])], x.dtype)
    ),
}


def training(middle, functional=False, resources=False):
    def program():
        with graph(functional), v1.Session() as session:
            loss = network(x := images(), middle, resources)
            step = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.create_global_step())
            session.run(v1.global_variables_initializer())
            feeds = [{x: random(2, 18 + i, 20, 3, seed=i) * (1 + 3 * i)} for i in range(2)]
            losses = [session.run([step, loss], feed)[1] for feed in feeds]
            return losses, session.run(loss, feeds[0]), session.run(v1.global_variables())

    return program


@pytest.mark.parametrize("middle", MIDDLES)
def test_training_is_exact(middle):
    check(training(MIDDLES[middle]))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("middle", ["branch in a loop", "map_fn"])
def test_resource_variables(middle, functional):
    check(training(MIDDLES[middle], functional, resources=True))


def test_a_function_in_a_graph():
    check(training(lambda layer, x: tf.function(layer)(x), functional=True, resources=True))


def test_an_op_that_waits_for_a_write_sees_it():
    check(training(averaged))


def test_a_moving_average_after_the_update_sees_the_new_weights():
    def program():
        with graph(), v1.Session() as session:
            loss, weights = network(x := images()), v1.trainable_variables()
            step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(
                loss, v1.train.create_global_step()
            )
            with tf.control_dependencies([step]):
                step = v1.train.ExponentialMovingAverage(0.9).apply(weights)
            session.run(v1.global_variables_initializer())
            session.run(step, {x: random(*SHAPE)})
            return session.run(v1.global_variables())

    check(program)


def queued():
    queue = tf.queue.FIFOQueue(4, tf.float64)
    batch = queue.dequeue()
    batch.set_shape([None, None, None, 3])
    return batch, [queue.enqueue(random(*SHAPE, seed=i)) for i in range(3)] + [queue.close()]


def from_a_data_set():
    data = tf.data.Dataset.from_tensor_slices(random(5, *SHAPE[1:])).batch(2)
    iterator = v1.data.make_initializable_iterator(data)
    return iterator.get_next(), [iterator.initializer]


@pytest.mark.parametrize("source", [queued, from_a_data_set])
def test_a_monitored_session_ends_with_its_input(source, tmp_path_factory):
    def program():
        folder, losses = str(tmp_path_factory.mktemp("run")), []
        with graph():
            batch, preparations = source()
            loss = network(batch)
            v1.summary.scalar("loss", loss)
            step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(
                loss, v1.train.create_global_step()
            )
            with v1.train.MonitoredTrainingSession(checkpoint_dir=folder) as session:
                for op in preparations:
                    session._tf_sess().run(op)  # without the hooks, which would read a batch
                while not session.should_stop():
                    losses.append(session.run([step, loss])[1])
        with graph() as restored, v1.Session() as session:
            path = tf.train.latest_checkpoint(folder)
            v1.train.import_meta_graph(f"{path}.meta").restore(session, path)
            assert len(losses) == 3
            return losses, session.run(v1.global_variables()), len(restored.get_operations())

    check(program)
    tf.random.set_seed(1)
    want = flat(program())
    with fullres.budget("8GiB", device="cpu") as run:
        assert_same(flat(program()), want, tolerance=0)
    assert not run.report().ops_tiled


def test_a_budget_can_begin_inside_a_session():
    with graph(), v1.Session() as session:
        loss = network(x := images())
        results = loss, *tf.gradients(loss, [x]), v1.global_variables()[0], tf.as_string(tf.size(x))
        session.run(v1.global_variables_initializer())
        call = session.make_callable(results, [x])
        check(lambda: (session.run(results, {x: random(*SHAPE)}), call(random(*SHAPE))))


def test_tensorflows_errors_keep_their_type():
    with graph(), v1.Session() as session, in_tiles():
        loss = network(x := images())
        with pytest.raises(tf.errors.FailedPreconditionError):
            session.run(loss, {x: random(*SHAPE)})
        session.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.InvalidArgumentError, match="must feed"):
            session.run(loss)
        with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
            session.run(tf.debugging.check_numerics(loss / 0, "not finite"), {x: random(*SHAPE)})
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"(?i)incompatible shapes|broadcast"
        ):
            session.run(network(x + x[:, :5]), {x: random(*SHAPE)})


def test_an_estimator(tmp_path_factory):
    if not hasattr(tf, "estimator"):
        pytest.skip("this release has no Estimators")

    def model(features, mode):
        loss = network(features)
        step = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def program():
        estimator = tf.estimator.Estimator(model, str(tmp_path_factory.mktemp("run")))
        estimator.train(lambda: tf.data.Dataset.from_tensors(random(*SHAPE)).repeat(2))
        return list(map(estimator.get_variable_value, estimator.get_variable_names()))

    check(program)
