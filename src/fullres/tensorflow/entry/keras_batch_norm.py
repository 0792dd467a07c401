"""Gives Keras 3's `BatchNormalization` the fused op that Keras 2 uses, while it trains on a GPU.

Keras 3 writes the layer as a dozen ops and leaves their fusion to XLA. With their gradients these
pass over the activations some thirty times, and keep a second copy of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from types import ModuleType
from typing import Any

from ...compat.import_hooks import when_imported
from ...compat.patch import wrapped
from ...dispatch.session import Session
from ..core import tf_private
from ..core.tf_private import tf
from ..resources import gpu

_MODULE = "keras.src.layers.normalization.batch_normalization"
_FORMATS = {(4, 3): "NHWC", (4, 1): "NCHW", (5, 4): "NDHWC", (5, 1): "NCDHW"}  # by rank and axis
_TYPES = tf.float16, tf.bfloat16, tf.float32
_OPTIONS = {
    "self", "axis", "momentum", "epsilon", "center", "scale", "synchronized", "kwargs",
    "renorm", "renorm_clipping", "renorm_momentum",
}  # fmt: skip


@contextmanager
def fusing_batch_norm(session: Session) -> Iterator[None]:
    with ExitStack() as patches:

        def install(module: ModuleType) -> None:
            if _is_known(module):
                kind = module.BatchNormalization
                patches.enter_context(wrapped(kind, "call", partial(_call, session, kind)))

        def mend(module: ModuleType) -> None:
            if hasattr(module, name := tf_private.FOLD_BATCH_NORM):
                patches.enter_context(wrapped(module, name, partial(_vectorised, module)))

        patches.callback(when_imported(_MODULE, install))
        patches.callback(when_imported(tf_private.VECTORISER, mend))
        yield


def _vectorised(module: ModuleType, original: Any, x: Any, data_format: bytes) -> Any:
    """Make a Jacobian loop over the fused op on volumes, which TensorFlow would take for images."""
    if len(data_format) == 5:
        raise module.ConversionNotImplementedError("it is a batch norm on volumes")
    return original(x, data_format)


def _is_known(module: ModuleType) -> bool:
    """Return whether this is Keras 3's layer, with no option that `_call` would overlook."""
    if not hasattr(module, "ops") or not hasattr(module, "BatchNormalization"):
        return False
    kind, on_weights = module.BatchNormalization, ("_initializer", "_regularizer", "_constraint")
    options = {
        name for name in signature(kind.__init__).parameters if not name.endswith(on_weights)
    }
    arguments = [*signature(kind.call).parameters]
    return options <= _OPTIONS and arguments == ["self", "inputs", "training", "mask"]


def _call(
    session: Session, kind: Any, original: Any, layer: Any, inputs: Any, training: Any = None,
    mask: Any = None,
) -> Any:  # fmt: skip
    is_training = training is True and type(layer) is kind and layer.trainable
    if (
        is_training
        and mask is None
        and (layout := _layout(layer, inputs))
        and gpu.is_in_use(session)
    ):
        return _fused(layer, inputs, layout)
    return original(layer, inputs, training=training, mask=mask)


def _layout(layer: Any, x: Any) -> str | None:
    """Return the fused op's data format, or None if that op does not compute this layer."""
    if not isinstance(x, tf.Tensor) or x.dtype not in _TYPES or x.dtype != layer.compute_dtype:
        return None
    if layer.synchronized or getattr(layer, "renorm", False) or layer.variable_dtype != "float32":
        return None
    return _FORMATS.get((rank, layer.axis % rank)) if (rank := x.shape.rank) else None


def _fused(layer: Any, x: Any, layout: str) -> Any:
    (channels,), unused = layer.moving_mean.shape, tf.zeros([0])
    y, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones([channels]),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros([channels]),
        mean=unused, variance=unused, epsilon=layer.epsilon, data_format=layout,
    )  # fmt: skip
    # Keras 3 averages the biased variance.
    bias = 1 - channels / tf.cast(tf.size(x, out_type=tf.int64), tf.float32)
    share = 1 - layer.momentum
    for moving, new in (
        (layer.moving_mean, mean * share),
        (layer.moving_variance, unbiased * (bias * share)),
    ):
        moving.assign(tf.convert_to_tensor(moving) * layer.momentum + new)
    return y
