"""Writes cuDNN's recurrent ops as loops of ordinary ones, which TensorFlow can differentiate.

Keras calls these ops when it sees a GPU, and TensorFlow has no kernel for them on a CPU. A graph
that was traced with the loops also runs after the budget.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ...compat.patch import wrapped
from ...dispatch.session import Session
from ..core import tf_private
from ..core.tf_private import tf
from ..resources import gpu

_RESERVES = {"CudnnRNN": 1, "CudnnRNNV2": 2, "CudnnRNNV3": 2}  # results that only cuDNN reads
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@contextmanager
def replacing_cudnn(session: Session) -> Iterator[None]:
    with ExitStack() as patches:
        for module in tf_private.public_modules("raw_ops"):
            for name, reserves in _RESERVES.items():
                patches.enter_context(wrapped(module, name, partial(_call, session, reserves)))
        yield


def _call(session: Session, reserves: int, original: Any, **given: Any) -> Any:
    if not gpu.is_in_use(session):
        return original(**given)
    is_time_major, x, h = given.get("time_major", True), given["input"], given["input_h"]
    is_simple = given.get("input_mode", "linear_input") == "linear_input"
    axis, mode = int(not is_time_major), given.get("rnn_mode", "lstm")
    if not is_simple or given.get("num_proj") or h.shape[axis] not in (1, None):
        return original(**given)  # Keras stacks layers and directions by itself.
    x = x if is_time_major else tf.transpose(x, [1, 0, 2])
    states = [tf.squeeze(state, [axis]) for state in (h, given["input_c"])[: 1 + (mode == "lstm")]]
    y, states = _layer(mode, x, states, given["params"], given.get("sequence_lengths"))
    last = [tf.expand_dims(state, axis) for state in states]
    unused = [tf.zeros([0], x.dtype)] * (reserves + 2 - len(last))
    return y if is_time_major else tf.transpose(y, [1, 0, 2]), *last, *unused


def _layer(mode: str, x: Any, states: list[Any], params: Any, lengths: Any) -> tuple[Any, Any]:
    """Return all outputs and the last states. Past a sequence's length, the outputs are zero.

    `params` has each gate's matrix for the input, those for the state, and the biases of both.
    """
    features, units = (t.shape[-1] or tf.shape(t)[-1] for t in (x, states[0]))
    rows = _GATES[mode] * units
    kernel, recurrent, *biases = tf.split(params, [rows * features, rows * units, rows, rows])
    inputs = tf.einsum("tbf,rf->tbr", x, tf.reshape(kernel, [rows, features])) + biases[0]
    recurrent, steps = tf.reshape(recurrent, [rows, units]), tf.shape(x)[0]
    lengths = tf.fill(tf.shape(x)[1:2], steps) if lengths is None else lengths
    running = tf.transpose(tf.sequence_mask(lengths, steps))[..., None]

    def step(old: list[Any], now: Any) -> list[Any]:
        new = _cell(mode, now[0], tf.matmul(old[0], recurrent, transpose_b=True) + biases[1], old)
        return [tf.ensure_shape(tf.where(now[1], a, b), b.shape) for a, b in zip(new, old)]

    history = tf.scan(step, (inputs, running), states)
    return tf.where(running, history[0], tf.zeros([], x.dtype)), [each[-1] for each in history]


def _cell(mode: str, from_input: Any, from_state: Any, states: list[Any]) -> list[Any]:
    if mode == "lstm":
        admit, keep, new, emit = tf.split(from_input + from_state, 4, 1)
        memory = tf.sigmoid(keep) * states[1] + tf.sigmoid(admit) * tf.tanh(new)
        return [tf.sigmoid(emit) * tf.tanh(memory), memory]
    if mode == "gru":
        x, h = tf.split(from_input, 3, 1), tf.split(from_state, 3, 1)
        reset, keep = tf.sigmoid(x[0] + h[0]), tf.sigmoid(x[1] + h[1])
        return [keep * states[0] + (1 - keep) * tf.tanh(x[2] + reset * h[2])]
    return [(tf.tanh if mode == "rnn_tanh" else tf.nn.relu)(from_input + from_state)]
