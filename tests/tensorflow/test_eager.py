"""Eager code, in which TensorFlow's own Python and C++ get hold of virtual tensors."""

import copy
import pickle
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_harness import SHAPE, Network, assert_same, flat, in_tiles, random, v1

import fullres

from .ops.cases import CASES


@pytest.mark.parametrize("name", [name for name in CASES if name != "batch_norm_of_one"])
def test_every_translated_op_and_its_registered_gradient(name, device):
    function, shapes, dtype = CASES[name]
    arrays = [random(*shape, seed=i + 1, dtype=dtype) for i, shape in enumerate(shapes)]

    def program():
        with tf.GradientTape() as tape:
            tape.watch(given := [tf.constant(array) for array in arrays])
            inputs = [tf.negative(x) for x in given]
            results = [y for y in tf.nest.flatten(function(*inputs)) if y.dtype.is_floating]
        noise = [tf.constant(random(*y.shape), y.dtype) for y in results]
        gradients = tape.gradient(results, given, noise) if results else []
        return inputs, flat(
            [results, [tf.convert_to_tensor(g) for g in gradients if g is not None]]
        )

    plain, want = program()
    with fullres.budget("4GiB", tile=max(a.nbytes for a in arrays) // 2, device=device):
        inputs, got = program()
        assert {type(x) for x in inputs} != {type(plain[0])}
    in_float32 = dtype == "float32" or any(array.dtype == "float32" for array in want)
    for ours, theirs in zip(got, want, strict=True):
        assert (np.isfinite(ours) == np.isfinite(theirs)).all()
        both = [[np.where(np.isfinite(theirs), each, 0)] for each in (ours, theirs)]
        assert_same(*both, 1e-4 if in_float32 else 1e-9)


def from_generator(y):
    signature = tf.TensorSpec(y.shape, y.dtype)
    return list(tf.data.Dataset.from_generator(lambda: iter([y, y]), output_signature=signature))


def in_a_map(y):
    functions = tf.py_function, tf.numpy_function
    data = tf.data.Dataset.range(2).map(
        lambda _: tuple(f(lambda: y, [], y.dtype) for f in functions)
    )
    return list(data.prefetch(1))


def in_a_thread(y):
    found = []
    thread = threading.Thread(target=lambda: found.extend([y.numpy(), tf.reduce_sum(y * 2)]))
    thread.start()
    thread.join()
    return found


def forward_mode(y):
    with tf.autodiff.ForwardAccumulator(y, tf.ones_like(y)) as accumulator:
        z = tf.concat([tf.sin(y), y], -1)
    return accumulator.jvp(z)


def jacobian(y):
    with tf.GradientTape() as tape:
        tape.watch(y)
        z = tf.reduce_sum(tf.concat([tf.sin(y), y], -1), [1, 2, 3])
    return tape.jacobian(z, y)


def fed(y):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(y.dtype)
        return session.run(x + tf.constant(y), {x: np.asarray(y)})


def in_containers(y):
    queue = tf.queue.FIFOQueue(1, y.dtype)
    queue.enqueue(y)
    array = tf.TensorArray(y.dtype, 2).unstack(y)
    return queue.dequeue(), array.stack(), tf.experimental.Optional.from_value(y).get_value()


USES = {
    "generator": from_generator,
    "map": in_a_map,
    "thread": in_a_thread,
    "buffer": lambda y: (np.asarray(memoryview(y)), np.frombuffer(y), memoryview(y).shape),
    "copies": lambda y: (copy.deepcopy(y), pickle.loads(pickle.dumps(y)), np.array(y), y.cpu()),
    "constant": lambda y: (tf.constant(y), tf.make_ndarray(tf.make_tensor_proto(y))),
    "dlpack": lambda y: y.__dlpack_device__() if hasattr(y, "__dlpack_device__") else 0,
    "forward mode": forward_mode,
    "jacobian": jacobian,
    "feed": fed,
    "containers": in_containers,
    "py_function": lambda y: tf.function(lambda: tf.py_function(lambda: [y], [], [y.dtype]))(),
    "sparse": lambda y: tf.sparse.to_dense(tf.sparse.from_dense(y)),
    "ragged": lambda y: tf.RaggedTensor.from_tensor(y).to_tensor(),
}


@pytest.mark.parametrize("use", USES)
def test_tensorflow_reads_a_virtual_tensor(use, device):
    x = tf.constant(random(*SHAPE))
    want = flat(USES[use](plain := Network().first(x)))
    with in_tiles(device=device):
        y = Network().first(x)
        assert type(y) is not type(plain)
        assert_same(flat(USES[use](y)), want)
