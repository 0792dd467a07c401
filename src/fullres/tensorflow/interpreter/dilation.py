"""Folds `SpaceToBatchND`, a convolution and `BatchToSpaceND` into one dilated convolution.

TensorFlow dilates by moving every r-th pixel into a batch of its own, which scatters each tile over
the whole image. Here that move is only noted. A convolution and its two gradients then run on the
image as it is, and the move back is a crop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..core import op_types
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from .placement import Placement

_SCATTER, _GATHER = "SpaceToBatchND", "BatchToSpaceND"


@dataclass
class Scattered:
    """Stands for the result of `SpaceToBatchND` on `image`, which is padded already."""

    image: Value
    block: list[int]

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *sides = self.image.shape
        inner = [side // step for side, step in zip(sides, self.block)]
        return batch * prod(self.block), *inner, *sides[len(inner) :]


def fold(placement: Placement, kernel: Kernel, inputs: Sequence[Any]) -> list[Any] | None:
    """Return the op's results if it is part of the pattern, or else None."""
    if kernel.type == _SCATTER:
        return _scatter(placement, kernel, *inputs) if isinstance(inputs[0], Value) else None
    scattered = [value for value in inputs if isinstance(value, Scattered)]
    if not scattered or any(value.block != scattered[0].block for value in scattered):
        return None
    if kernel.type == _GATHER:
        return _gather(placement, kernel, *inputs)
    if op_types.is_convolution(kernel.type):
        return _convolve(placement, kernel, inputs, scattered[0].block)
    return None


def unfold(placement: Placement, kernel: Kernel, value: Scattered) -> Value:
    """Do the move after all, for an op that is no part of the pattern."""
    index = tf.int32.as_datatype_enum
    scatter = kernel.like(_SCATTER, T=value.image.dtype, Tblock_shape=index, Tpaddings=index)
    block, paddings = _integers(value.block), _integers([[0, 0]] * len(value.block))
    return placement.run(scatter, [value.image, block, paddings])[0]


def _scatter(
    placement: Placement, kernel: Kernel, image: Value, block: Value, paddings: Value
) -> list[Any] | None:
    steps, margins = block.array().tolist(), paddings.array()
    if len(image.shape) != len(steps) + 2 or margins.shape != (len(steps), 2) or min(steps) < 1:
        return None
    if margins.min() < 0 or ((image.shape[1:-1] + margins.sum(1)) % steps).any():
        return None
    if margins.any() or placement.on_gpu:  # There, other sizes are to have the same ops.
        pad = kernel.like("Pad", T=image.dtype, Tpaddings=tf.int32.as_datatype_enum)
        (image,) = placement.run(pad, [image, _integers([[0, 0], *margins, [0, 0]])])
    return [Scattered(image, steps)]


def _gather(
    placement: Placement, kernel: Kernel, scattered: Scattered, block: Value, crops: Value
) -> list[Any] | None:
    image, margins = scattered.image, crops.array()
    if block.array().tolist() != scattered.block:
        return None
    start = _integers([0, *margins[:, 0], 0])
    size = _integers([-1, *(image.shape[1:-1] - margins.sum(1)), -1])
    crop = kernel.like("Slice", T=image.dtype, Index=tf.int32.as_datatype_enum)
    return placement.run(crop, [image, start, size])


def _convolve(
    placement: Placement, kernel: Kernel, inputs: Sequence[Any], block: list[int]
) -> list[Any] | None:
    attrs = kernel.torch_attrs
    is_unstrided = attrs["padding"] == "VALID" and {*attrs["strides"], *attrs["dilations"]} == {1}
    to_input, to_filter = "BackpropInput" in kernel.type, "BackpropFilter" in kernel.type
    images = [2] if to_input else [0, 2] if to_filter else [0]
    is_scattered = [i for i, value in enumerate(inputs) if isinstance(value, Scattered)] == images
    if not is_unstrided or not is_scattered or not attrs["data_format"].endswith("C"):
        return None
    inputs = [value.image if isinstance(value, Scattered) else value for value in inputs]
    if to_input:
        if inputs[0].shape != (len(block) + 2,):
            return None
        batch, *sides, channels = inputs[0].array().tolist()
        inputs[0] = _integers([batch // prod(block), *np.multiply(sides, block), channels])
    dilated = kernel.like(kernel.type, **{**kernel.attrs, "dilations": [1, *block, 1]})
    (result,) = placement.translate(dilated, inputs)
    return [result if to_filter else Scattered(result, block)]


def _integers(numbers: Any) -> Value:
    return Value.of_array(numbers, tf.int32)
