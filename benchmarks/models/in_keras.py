"""The measurements of `exactness` and `memory`, for a Keras model on TensorFlow.

Each needs a process of its own, since Keras keeps its default type.
"""

from math import prod

import keras
import numpy as np
import tensorflow as tf
import torch

from . import exactness, memory


def prepare(architecture, side):
    """The model and its batch, the same at every call."""
    keras.utils.set_random_seed(0)
    model = architecture.network(side)
    # A layer scale near zero would hide its branch, and a mean near zero is only rounding noise.
    for weight in model.weights:
        if "layer_scale" in weight.path or weight.name == "moving_mean":
            weight.assign(np.full(weight.shape, 0.5))
    return model, architecture.objective.batch(side)


def measure_exactness(architecture):
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    model, (inputs, labels) = prepare(architecture, architecture.tiny)
    state = [variable.numpy() for variable in model.variables]

    @tf.function
    def gradients(inputs):
        with tf.GradientTape() as tape:
            scores = model(inputs, training=True)
            loss = tf.reduce_mean(keras.losses.get(architecture.objective.loss)(labels, scores))
        return loss, tape.gradient(loss, model.trainable_weights)

    def step():
        for variable, value in zip(model.variables, state):
            variable.assign(value)
        loss, found = gradients(tf.constant(inputs))
        arrays = {f"{w.path}.grad": grad for w, grad in zip(model.trainable_weights, found)}
        arrays |= {f"{v.path} {i}": v for i, v in enumerate(model.non_trainable_variables)}
        return {name: torch.tensor(x.numpy()) for name, x in (arrays | {"loss": loss}).items()}

    sizes = [8 * len(inputs) * prod(layer.output.shape[1:]) for layer in model.layers]
    return exactness.compare(step(), step, sizes)


def measure_memory(architecture, side, limit=None, spill_dir=None):
    model, batch = prepare(architecture, side)
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), architecture.objective.loss)
    weights = model.count_params()

    def step():
        return {"loss": float(model.train_on_batch(*batch))}

    facts = {"shape": list(batch[0].shape), "weights": weights}
    given = 4 * weights + batch[0].nbytes  # A budget sees neither, so it is made that much smaller.
    return memory.of_step(step, given, facts, limit and limit - given, spill_dir)
