"""Reductions, scans and rankings. A reduction over no axes leaves its input as it is."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor

from ...ir.node import wide
from .layout import AxisOrder, padded
from .registry import Attrs, Static, expect, integers, translates

Reduction = Callable[[Tensor, list[int]], Tensor]  # it keeps the reduced axes


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    count = prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keepdim=True).div(count, rounding_mode="trunc").to(x.dtype)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


_REDUCTIONS: dict[str, Reduction] = {
    "All": lambda x, axes: x.all(axes, keepdim=True),
    "Any": lambda x, axes: x.any(axes, keepdim=True),
    "Max": lambda x, axes: x.amax(axes, keepdim=True),
    "Mean": _mean,
    "Min": lambda x, axes: x.amin(axes, keepdim=True),
    "Prod": _product,
    "Sum": lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype),
}


def _reduced(reduction: Reduction, attrs: Attrs, x: Tensor, axes: Static) -> Tensor:
    expect(
        x.numel() and all(-x.dim() <= a < x.dim() for a in axes.flat), "it has nothing to reduce"
    )
    named, order = sorted({axis % x.dim() for axis in integers(axes)}), AxisOrder(x)
    if long := [order.axis(axis) for axis in named if x.shape[axis] > 1]:
        x = order.back(reduction(order.view(x), long))
    return x if attrs.get("keep_dims") or not named else x.squeeze(named)


for _op_type, _reduction in _REDUCTIONS.items():
    translates(_op_type, static=[1])(partial(_reduced, _reduction))


def _place_of(find: Callable[..., Tensor], attrs: Attrs, x: Tensor, axis: Static) -> Tensor:
    """The first of equal elements wins."""
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    places = _reduced(lambda view, axes: find(view, axes[0], keepdim=True), {}, x, axis)
    places = torch.zeros_like(places) if x.shape[axis.item()] == 1 else places
    return places.to(attrs["output_type"])


translates("ArgMax", static=[1])(partial(_place_of, torch.argmax))
translates("ArgMin", static=[1])(partial(_place_of, torch.argmin))


@translates("L2Loss")
def l2_loss(attrs: Attrs, x: Tensor) -> Tensor:
    return (AxisOrder(x).view(x).to(wide(x.dtype)).square().sum() / 2).to(x.dtype)


def _scanned(
    scan: Callable[..., Tensor], neutral: int, attrs: Attrs, x: Tensor, axis: Static
) -> Tensor:
    order = AxisOrder(x)
    x, along = order.view(x), order.axis(axis.item())
    x = x.flip(along) if attrs["reverse"] else x
    if attrs["exclusive"]:
        x = padded(x, [(1, -1), *[(0, 0)] * (x.dim() - 1 - along)], neutral)
    y = scan(x, along, dtype=x.dtype)
    return order.back(y.flip(along) if attrs["reverse"] else y)


translates("Cumsum", static=[1])(partial(_scanned, torch.cumsum, 0))
translates("Cumprod", static=[1])(partial(_scanned, torch.cumprod, 1))


@translates("TopKV2", static=[1])
def top_k(attrs: Attrs, x: Tensor, k: Static) -> tuple[Tensor, Tensor]:
    """Of equal elements the first comes first, which only a stable sort promises."""
    count, order = k.item(), AxisOrder(x)
    expect(0 <= count <= x.shape[-1], "it asks for more elements than there are")
    ranked = order.view(x).sort(stable=True, dim=order.axis(-1), descending=True)
    values, places = (order.back(each)[..., :count] for each in ranked)
    return values.clone(), places.to(attrs.get("index_type", torch.int32), copy=True)
