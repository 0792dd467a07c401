"""Convolutions in 2D and 3D. A transposed convolution is the gradient of a regular one's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.registry import aten
from .layout import cropped, from_torch, marked, padded, spatial, to_torch, torch_shape
from .registry import Attrs, Static, expect, integers, translates
from .window import padding_of, spatial_only


class ConvGeometry:
    """A convolution in PyTorch's terms, which pad both ends alike. `uneven` is what remains."""

    def __init__(self, attrs: Attrs, x: Sequence[int], filters: Sequence[int]) -> None:
        expect(len(x) == len(filters) and all(x) and all(filters), "it is empty or has odd ranks")
        _, channels, *space = torch_shape(attrs, x)
        self.stride = spatial_only(attrs, attrs["strides"])
        self.dilation = spatial_only(attrs, attrs.get("dilations", [1] * len(x)))
        self.groups = channels // filters[-2]
        reach = [(k - 1) * gap + 1 for k, gap in zip(filters, self.dilation)]
        ends = padding_of(attrs, space, reach, self.stride)
        self.padding = [min(pair) for pair in ends]
        self.uneven = [(a - both, b - both) for (a, b), both in zip(ends, self.padding)]
        # Even sizes, which are the usual ones, then have an uneven padding, and odd sizes none.
        is_odd = any(k % 2 and 1 < step < k for k, step in zip(reach, self.stride))
        self.varies = is_odd and attrs["padding"] == "SAME"
        spare = [n + sum(pair) - k for n, pair, k in zip(space, ends, reach)]
        self.outputs = [n // step + 1 for n, step in zip(spare, self.stride)]
        self.unread = [n % step for n, step in zip(spare, self.stride)]

    def options(self, transposed: bool = False) -> tuple[Any, ...]:
        beyond = self.unread if transposed else [0] * len(self.unread)
        return self.stride, self.padding, self.dilation, transposed, beyond, self.groups


def _weight(filters: Tensor) -> Tensor:
    return filters.movedim((-1, -2), (0, 1))


@translates("Conv2D", "Conv3D")
def convolve(attrs: Attrs, x: Tensor, filters: Tensor) -> Tensor:
    expect(x.is_floating_point(), "it convolves integers")
    geometry = ConvGeometry(attrs, x.shape, filters.shape)
    x = padded(marked(attrs, x), geometry.uneven, varies=geometry.varies)
    return from_torch(attrs, aten.convolution(x, _weight(filters), None, *geometry.options()))


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2", static=[0])
def input_gradient(attrs: Attrs, sizes: Static, filters: Tensor, grad: Tensor) -> Tensor:
    expect(grad.is_floating_point() and len(sizes) == grad.dim(), "its sizes or types are unusual")
    geometry = ConvGeometry(attrs, integers(sizes), filters.shape)
    expect(spatial(attrs, grad.shape) == geometry.outputs, "its sizes do not match")
    options = geometry.options(transposed=True)
    x = aten.convolution(marked(attrs, grad), _weight(filters), None, *options)
    return from_torch(attrs, cropped(x, geometry.uneven))


@translates("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", static=[1])
def filter_gradient(attrs: Attrs, x: Tensor, sizes: Static, grad: Tensor) -> Tensor:
    geometry = ConvGeometry(attrs, x.shape, integers(sizes))
    x = padded(to_torch(attrs, x), geometry.uneven, varies=geometry.varies)
    like = _weight(x.new_empty(()).expand(integers(sizes)))
    wanted = [False, True, False]
    _, weight, _ = aten.convolution_backward(
        to_torch(attrs, grad), x, like, None, *geometry.options(), wanted
    )
    return weight.movedim((0, 1), (-1, -2))


def _as_groups(filters: Tensor) -> Tensor:
    """View depthwise filters as those of a convolution with one group for each channel."""
    return filters.flatten(2).unsqueeze(2)


@translates("DepthwiseConv2dNative")
def depthwise(attrs: Attrs, x: Tensor, filters: Tensor) -> Tensor:
    return convolve(attrs, x, _as_groups(filters))


@translates("DepthwiseConv2dNativeBackpropInput", static=[0])
def depthwise_input_gradient(attrs: Attrs, sizes: Static, filters: Tensor, grad: Tensor) -> Tensor:
    return input_gradient(attrs, sizes, _as_groups(filters), grad)


@translates("DepthwiseConv2dNativeBackpropFilter", static=[1])
def depthwise_filter_gradient(attrs: Attrs, x: Tensor, sizes: Static, grad: Tensor) -> Tensor:
    grouped = sizes.copy()
    grouped[2:] = 1, sizes[2] * sizes[3]
    return torch.reshape(filter_gradient(attrs, x, grouped, grad), integers(sizes))
