"""Resizes, for each of TensorFlow's three ways to place an output pixel among the inputs.

corners              output i lies at
neither (TF1)        i * inputs / outputs
align_corners        i * (inputs - 1) / (outputs - 1)
half_pixel_centers   (i + 0.5) * inputs / outputs - 0.5

Coordinates are float32, and so is the result of every resize that blends pixels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ops.registry import aten
from .layout import cropped, padded
from .registry import Attrs, Static, expect, integers, translates

_ONE_MORE = [0, 1, 0, 1]
_CUBIC_STEPS = 1024  # TensorFlow looks its cubic weights up in a table of this many


class Taps(NamedTuple):
    """For each output along one axis, the inputs that it reads and their weights."""

    places: NDArray[np.int64]
    weights: NDArray[Any] | None = None


def _planes(images: Tensor, size: Sequence[int]) -> Tensor:
    expect(images.dim() == 4 and images.numel() and min(size) > 0, "it is empty")
    return images.movedim(-1, 1)


def _is_legacy(attrs: Attrs) -> bool:
    return not attrs["align_corners"] and not attrs.get("half_pixel_centers")


@translates("ResizeBilinear", static=[1])
def bilinear(attrs: Attrs, images: Tensor, size: Static) -> Tensor:
    """TF1's corners are aligned ones, once the input and the output have one more pixel."""
    outputs = integers(size)
    x = _planes(images, outputs).float()
    if list(x.shape[2:]) == outputs:
        return x.movedim(1, -1)
    if not _is_legacy(attrs):
        return aten.upsample_bilinear2d(x, outputs, attrs["align_corners"]).movedim(1, -1)
    y = aten.upsample_bilinear2d(aten.replication_pad2d(x, _ONE_MORE), integers(size + 1), True)
    return cropped(y, [(0, 1)] * 2).movedim(1, -1)


@translates("ResizeBilinearGrad", shape_only=[1])
def bilinear_gradient(attrs: Attrs, grad: Tensor, images: Any) -> Tensor:
    batch, height, width, channels = images.shape
    grad = _planes(grad, images.shape)
    if grad.shape[2:] != (height, width):
        more = int(_is_legacy(attrs))
        grad = padded(grad, [(0, more)] * 2)
        shape = batch, channels, height + more, width + more
        aligned = bool(more or attrs["align_corners"])
        grad = aten.upsample_bilinear2d_backward(grad, grad.shape[2:], shape, aligned)
        if more:
            like = grad.new_empty(batch, height, width, channels).movedim(-1, 1)
            grad = aten.replication_pad2d_backward(grad, like, _ONE_MORE)
    return grad.to(attrs["T"]).movedim(1, -1)


def _scale(attrs: Attrs, inputs: int, outputs: int) -> np.float32:
    fewer = int(attrs["align_corners"] and outputs > 1)
    return np.float32(inputs - fewer) / np.float32(outputs - fewer)


def _coordinates(attrs: Attrs, inputs: int, outputs: int) -> NDArray[np.float32]:
    """Return where the outputs lie, counted from the input's edge if centres are half pixels."""
    shift = np.float32(0.5 if attrs.get("half_pixel_centers") else 0)
    return (np.arange(outputs, dtype=np.float32) + shift) * _scale(attrs, inputs, outputs)


def _nearest_taps(attrs: Attrs, inputs: int, outputs: int) -> Taps:
    places = _coordinates(attrs, inputs, outputs).astype(float) + 0.5 * attrs["align_corners"]
    return Taps(np.minimum(places.astype(np.int64), inputs - 1)[:, None])


def _cubic_taps(attrs: Attrs, inputs: int, outputs: int) -> Taps:
    centred = bool(attrs.get("half_pixel_centers"))
    at = _coordinates(attrs, inputs, outputs) - np.float32(0.5 * centred)
    places = np.floor(at).astype(np.int64)[:, None] + np.arange(-1, 3)
    fraction = np.rint((at - np.floor(at)) * _CUBIC_STEPS).astype(float) / _CUBIC_STEPS
    d, a = np.abs(fraction[:, None] - np.arange(-1, 3)), -0.5 if centred else -0.75
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if centred:  # then pixels beyond the edge do not count
        weights = weights * ((places >= 0) & (places < inputs))
        weights /= weights.sum(1, keepdims=True)
    return Taps(places.clip(0, inputs - 1), weights)


def _area_taps(attrs: Attrs, inputs: int, outputs: int) -> Taps:
    scale = _scale(attrs, inputs, outputs)
    edges = (np.arange(outputs + 1, dtype=np.float32) * scale)[:, None]
    places = edges[:-1].astype(np.int64) + np.arange(int(np.ceil(scale)) + 1)
    covered = np.minimum(places + 1, edges[1:]) - np.maximum(places, edges[:-1])
    return Taps(places.clip(0, inputs - 1), covered.clip(0) / scale)


def _per_axis(
    taps_of: Callable[[Attrs, int, int], Taps], attrs: Attrs, inputs: Sequence[int],
    outputs: Sequence[int],
) -> list[Taps]:  # fmt: skip
    return [taps_of(attrs, n, m) for n, m in zip(inputs, outputs)]


def _terms(taps: Taps, like: Tensor, axis: int) -> list[tuple[Tensor, Tensor | None]]:
    """Return each tap's places, and its weights in a shape that broadcasts along `axis`."""
    places = torch.from_numpy(taps.places.T.copy()).to(like.device)
    if taps.weights is None:
        return [(places[0], None)]
    weights = torch.from_numpy(taps.weights.T.copy()).to(like.device, like.dtype)
    return list(zip(places, weights.view(*weights.shape, *[1] * (3 - axis))))


def _filtered(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    for axis, taps in enumerate(axes, 2):
        total = None
        for places, weights in _terms(taps, x, axis):
            term = x.index_select(axis, places)
            if weights is not None:
                term = term * weights if total is None else total.addcmul(term, weights)
            total = term
        x = term
    return x


def _spread(grad: Tensor, axes: Sequence[Taps], inputs: Sequence[int]) -> Tensor:
    """Transpose `_filtered`."""
    for axis in (3, 2):
        total = grad.new_zeros(*grad.shape[:axis], inputs[axis - 2], *grad.shape[axis + 1 :])
        for places, weights in _terms(axes[axis - 2], grad, axis):
            total.index_add_(axis, places, grad if weights is None else grad * weights)
        grad = total
    return grad


def _repeats(axes: Sequence[Taps], inputs: Sequence[int]) -> list[int] | None:
    """Return how often each pixel repeats, if it is a power of two, which no kernel rounds."""
    factors = [max(len(taps.places) // n, 1) for taps, n in zip(axes, inputs)]
    regular = all(
        times.bit_count() == 1 and np.array_equal(taps.places[:, 0], np.arange(n * times) // times)
        for taps, n, times in zip(axes, inputs, factors)
    )
    return factors if regular else None


@translates("ResizeNearestNeighbor", static=[1])
def nearest(attrs: Attrs, images: Tensor, size: Static) -> Tensor:
    x = _planes(images, outputs := integers(size))
    axes = _per_axis(_nearest_taps, attrs, x.shape[2:], outputs)
    if x.is_floating_point() and _repeats(axes, x.shape[2:]):
        return aten.upsample_nearest2d(x, outputs).movedim(1, -1)
    return _filtered(x, axes).movedim(1, -1)


@translates("ResizeNearestNeighborGrad", static=[1])
def nearest_gradient(attrs: Attrs, grad: Tensor, size: Static) -> Tensor:
    grad = _planes(grad, inputs := integers(size))
    axes = _per_axis(_nearest_taps, attrs, inputs, grad.shape[2:])
    if grad.is_floating_point() and _repeats(axes, inputs):
        shape = *grad.shape[:2], *inputs
        return aten.upsample_nearest2d_backward(grad, grad.shape[2:], shape).movedim(1, -1)
    return _spread(grad, axes, inputs).movedim(1, -1)


@translates("ResizeBicubic", static=[1])
def bicubic(attrs: Attrs, images: Tensor, size: Static) -> Tensor:
    x = _planes(images, outputs := integers(size)).float()
    return _filtered(x, _per_axis(_cubic_taps, attrs, x.shape[2:], outputs)).movedim(1, -1)


@translates("ResizeArea", static=[1])
def area(attrs: Attrs, images: Tensor, size: Static) -> Tensor:
    x = _planes(images, outputs := integers(size)).float()
    return _filtered(x, _per_axis(_area_taps, attrs, x.shape[2:], outputs)).movedim(1, -1)


@translates("ResizeBicubicGrad", shape_only=[1])
def bicubic_gradient(attrs: Attrs, grad: Tensor, images: Any) -> Tensor:
    grad = _planes(grad, inputs := images.shape[1:3])
    axes = _per_axis(_cubic_taps, attrs, inputs, grad.shape[2:])
    return _spread(grad, axes, inputs).to(attrs["T"]).movedim(1, -1)
