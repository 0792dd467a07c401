"""Max and average pools. An average leaves the padding out of its count."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...ir.box import ceil_div
from ...ops.registry import aten
from .layout import cropped, from_torch, padded, spatial, to_torch, torch_shape
from .registry import Attrs, Static, expect, integers, translates
from .window import padding_of, spatial_only


class PoolGeometry:
    """A pool in PyTorch's terms. `uneven` is the padding that its kernels cannot add themselves."""

    def __init__(self, attrs: Attrs, shape: Sequence[int], dtype: torch.dtype) -> None:
        expect(dtype.is_floating_point and all(shape), "it is empty or pools integers")
        space = spatial(attrs, shape)
        self.rank = len(space)
        self.kernel = spatial_only(attrs, attrs["ksize"])
        self.stride = spatial_only(attrs, attrs["strides"])
        self.ends = padding_of(attrs, space, self.kernel, self.stride)
        axes = list(zip(space, self.ends, self.kernel, self.stride))
        self.outputs = [(n + sum(ends) - k) // step + 1 for n, ends, k, step in axes]
        # Rounding the number of windows up stands for the odd element of padding at the end.
        rounded_down = [(n + 2 * ends[0] - k) // step + 1 for n, ends, k, step in axes]
        rounded_up = [ceil_div(n + 2 * ends[0] - k, step) + 1 for n, ends, k, step in axes]
        allowed = all(2 * max(ends) <= k <= n for n, ends, k, _ in axes)
        built_in = allowed and self.outputs in (rounded_down, rounded_up)
        self.ceil = built_in and self.outputs != rounded_down
        self.padding = [before if built_in else 0 for before, _ in self.ends]
        self.uneven = [(0, 0)] * self.rank if built_in else self.ends

    def maximum(self, suffix: str, *tensors: Tensor, indices: Sequence[Tensor] = ()) -> Any:
        op = getattr(aten, f"max_pool{self.rank}d_with_indices{suffix}")
        options = self.kernel, self.stride, self.padding, [1] * self.rank, self.ceil
        return op(*tensors, *options, *indices)

    def average(self, suffix: str, *tensors: Tensor) -> Tensor:
        op = getattr(aten, f"avg_pool{self.rank}d{suffix}")
        dtype = tensors[0].dtype
        if self.rank == 3 and dtype.itemsize == 2:  # not every device has such a kernel
            return self.average(suffix, *[x.float() for x in tensors]).to(dtype)
        return op(*tensors, self.kernel, self.stride, self.padding, self.ceil, False, None)

    def without_padding(self, y: Tensor, space: Sequence[int]) -> Tensor:
        """Rescale averages that counted the zeros of `uneven`."""
        if not any(map(any, self.uneven)):
            return y
        return y / self.average("", padded(y.new_ones(1, 1, *space), self.uneven))


def _with_window(attrs: Attrs, size: Static, strides: Static) -> Attrs:
    return attrs | {"ksize": integers(size), "strides": integers(strides)}


@translates("MaxPool", "MaxPool3D")
def max_pool(attrs: Attrs, x: Tensor) -> Tensor:
    pool = PoolGeometry(attrs, x.shape, x.dtype)
    return from_torch(attrs, pool.maximum("", padded(to_torch(attrs, x), pool.uneven, -inf))[0])


@translates("MaxPoolV2", static=[1, 2])
def max_pool_v2(attrs: Attrs, x: Tensor, size: Static, strides: Static) -> Tensor:
    return max_pool(_with_window(attrs, size, strides), x)


@translates("MaxPoolGrad", "MaxPool3DGrad", shape_only=[1])
def max_pool_gradient(attrs: Attrs, x: Tensor, y: Any, grad: Tensor) -> Tensor:
    """The first of equal maxima takes the gradient, as in TensorFlow with oneDNN.

    Its portable kernel for volumes differs from the others: it gives the whole gradient to each.
    """
    pool = PoolGeometry(attrs, x.shape, x.dtype)
    x = padded(to_torch(attrs, x), pool.uneven, -inf)
    grad = pool.maximum("_backward", to_torch(attrs, grad), x, indices=[pool.maximum("", x)[1]])
    return from_torch(attrs, cropped(grad, pool.uneven))


@translates("MaxPoolGradV2", static=[3, 4], shape_only=[1])
def max_pool_gradient_v2(
    attrs: Attrs, x: Tensor, y: Any, grad: Tensor, size: Static, strides: Static
) -> Tensor:
    return max_pool_gradient(_with_window(attrs, size, strides), x, y, grad)


@translates("MaxPoolWithArgmax")
def max_pool_with_places(attrs: Attrs, x: Tensor) -> tuple[Tensor, Tensor]:
    """A place counts the elements of one sample, or with `include_batch_in_index` of all."""
    pool, (batch, height, width, channels) = PoolGeometry(attrs, x.shape, x.dtype), x.shape
    y, places = pool.maximum("", padded(to_torch(attrs, x), pool.uneven, -inf))
    (top, _), (left, right) = pool.uneven
    if any(map(any, pool.uneven)):
        places = places - (places // (left + width + right) * (left + right) + top * width + left)
    starts = torch.arange(channels, device=x.device).view(1, -1, 1, 1)
    if attrs["include_batch_in_index"]:
        samples = torch.arange(batch, device=x.device).view(-1, 1, 1, 1)
        starts = starts + samples * (height * width * channels)
    places = starts.add(places, alpha=channels).to(attrs["Targmax"])
    return from_torch(attrs, y), from_torch(attrs, places)


@translates("MaxPoolGradWithArgmax", shape_only=[2])
def max_pool_with_places_gradient(attrs: Attrs, x: Tensor, grad: Tensor, places: Any) -> Tensor:
    """The places are found again from `x`, which takes less memory than to keep them."""
    return max_pool_gradient(attrs, x, places, grad)


@translates("AvgPool", "AvgPool3D")
def average_pool(attrs: Attrs, x: Tensor) -> Tensor:
    pool = PoolGeometry(attrs, x.shape, x.dtype)
    y = pool.average("", padded(to_torch(attrs, x), pool.uneven))
    return from_torch(attrs, pool.without_padding(y, spatial(attrs, x.shape)))


@translates("AvgPoolGrad", "AvgPool3DGrad", static=[0])
def average_pool_gradient(attrs: Attrs, sizes: Static, grad: Tensor) -> Tensor:
    pool = PoolGeometry(attrs, integers(sizes), grad.dtype)
    batch, channels, *space = torch_shape(attrs, integers(sizes))
    grad = pool.without_padding(to_torch(attrs, grad), space)
    extents = [n + sum(ends) for n, ends in zip(space, pool.uneven)]
    like = grad.new_empty(batch, *extents, channels).movedim(-1, 1)
    return from_torch(attrs, cropped(pool.average("_backward", grad, like), pool.uneven))
