"""Reductions: each tile gives a partial result, and those are merged."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import Box, Shape
from ...ir.node import Node, natural_order, wide
from ..primitives.map import Kernel, along, broadcast_shape, cast, elementwise, mapped, trailing
from ..primitives.movement import reshape, unbind
from ..registry import RuleContext, require, rule

Merge = Callable[[Tensor, Tensor], Tensor]


def axes_of(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return the sorted axes that `dims` names. No dims mean all axes."""
    require(rank)
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % rank for dim in dims)) if dims else tuple(range(rank))


def collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def reduce(
    kernel: Kernel,
    axes: Sequence[int],
    dtype: torch.dtype,
    *inputs: Node,
    merge: Merge | None = None,
    stacked: int = 0,
    boxed: bool = False,
) -> Node:
    """`kernel` reduces broadcast tiles over `axes` and keeps them, with extent one.

    With `stacked` it returns that many results along a new first axis. With `boxed` its first
    argument is the tile's box, which ends with the reduced axes.
    """
    full = broadcast_shape([node.shape for node in inputs])
    lead = (stacked,) if stacked else ()
    shape = lead + collapsed(full, axes)
    places = [len(shape) + axes.index(a) if a in axes else len(lead) + a for a in range(len(full))]
    follows = [[places[axis] for axis in trailing(node, len(full))] for node in inputs]
    return mapped(
        kernel, shape, dtype, inputs, follows,
        reduced=tuple(full[axis] for axis in axes), unsplit=range(len(lead)), is_fusion_root=True,
        order=[places[axis] for axis in natural_order(len(full), inputs)], merge=merge,
        boxed=boxed,
    )  # fmt: skip


def total(tile: Tensor, axes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return tile.sum(tuple(axes), keepdim=True, dtype=dtype)


def along_rows(factor: Tensor, tile: Tensor) -> Tensor:
    """Repeat a per-channel factor so that broadcasting it over `tile` takes long loops."""
    short_loops = tile.is_cpu and tile.dim() > 3 and tile.stride(1) == 1 and 1 < tile.shape[1] < 512
    if short_loops and factor.shape[-1] == 1 and factor.shape[1:2] == tile.shape[1:2]:
        row = factor.expand(*factor.shape[:-1], tile.shape[-1])
        return row.movedim(1, -1).contiguous().movedim(-1, 1)
    return factor


def summed(x: Node, axes: Sequence[int], dtype: torch.dtype | None = None) -> Node:
    """Return the sum over `axes`, in a type that is wide enough for partial sums."""
    accumulate = wide(dtype or x.dtype)
    return reduce(lambda tile: total(tile, axes, accumulate), axes, accumulate, x)


def moments(x: Node, axes: Sequence[int]) -> Node:
    """Return the count, the mean and the sum of squared deviations, stacked, in float64."""
    require(x.dtype.is_floating_point)
    dtype = wide(x.dtype)

    def of_tile(tile: Tensor) -> Tensor:
        count = prod(tile.shape[axis] for axis in axes)
        if tile.dtype == dtype and not tile.is_cpu:  # one pass, where no cache makes more free
            variance, mean = torch.var_mean(tile, tuple(axes), correction=0, keepdim=True)
            mean, squares = mean.double(), variance.double() * count
            return torch.stack([torch.full_like(mean, count), mean, squares])
        mean = total(tile, axes, dtype) / count
        squares = total((tile - along_rows(mean, tile)).square_(), axes)
        return torch.stack([torch.full_like(mean, count).double(), mean.double(), squares.double()])

    return reduce(of_tile, axes, torch.float64, x, merge=_merge_moments, stacked=3)


def _merge_moments(a: Tensor, b: Tensor) -> Tensor:
    """Merge by Chan's formula, which does not lose the variance to cancellation."""
    count, delta = a[0] + b[0], b[1] - a[1]
    share = b[0] / count
    return torch.stack([count, a[1] + delta * share, a[2] + b[2] + delta * delta * a[0] * share])


def finish(call: RuleContext, node: Node, which: int = 0) -> Node:
    """Give `node` the shape and type of one of the op's results."""
    result = call.results[which]
    assert result is not None
    return reshape(cast(node, result.dtype), result.shape)


@rule("sum", "mean")
def sum_or_mean(
    call: RuleContext, x: Node, dims: Any = None, keep: bool = False, *, dtype: Any = None
) -> Node:
    axes = axes_of(dims, x.rank)
    x = cast(x, dtype) if dtype and wide(dtype) != dtype else x
    node = summed(x, axes, call.result.dtype)
    if call.name == "mean":
        count = prod(x.shape[axis] for axis in axes)
        node = elementwise(lambda tile: tile / count, node)
    return finish(call, node)


_FOLDS: dict[str, tuple[Callable[..., Tensor], Merge]] = {
    "amax": (torch.amax, torch.maximum),
    "amin": (torch.amin, torch.minimum),
    "max": (torch.amax, torch.maximum),
    "min": (torch.amin, torch.minimum),
    "all": (torch.all, torch.bitwise_and),
    "any": (torch.any, torch.bitwise_or),
}


def folded(name: str, x: Node, axes: Sequence[int], dtype: torch.dtype) -> Node:
    fold, merge = _FOLDS[name]
    return reduce(lambda tile: fold(tile, axes, keepdim=True), axes, dtype, x, merge=merge)


@rule("amax", "amin", "max.default", "min.default", "all", "any")
def fold(call: RuleContext, x: Node, dims: Any = None, keep: bool = False) -> Node:
    require(dims != [] or call.name.startswith("am"))  # `all` over no axes is not over every axis
    call.compared.append(x)
    return finish(call, folded(call.name, x, axes_of(dims, x.rank), call.result.dtype))


@rule("aminmax")
def aminmax(call: RuleContext, x: Node, *, dim: int | None, keepdim: bool) -> tuple[Node, Node]:
    call.compared.append(x)
    low, high = (folded(name, x, axes_of(dim, x.rank), x.dtype) for name in ("amin", "amax"))
    return finish(call, low), finish(call, high, 1)


@rule("count_nonzero")
def count_nonzero(call: RuleContext, x: Node, dims: Any) -> Node:
    hits = elementwise(lambda tile: tile != 0, x, dtype=torch.bool)
    return finish(call, summed(hits, axes_of(dims, x.rank), torch.int64))


@rule("nansum")
def nansum(call: RuleContext, x: Node, dims: Any, keep: bool, *, dtype: Any) -> Node:
    require(x.dtype.is_floating_point)
    numbers = elementwise(lambda tile: tile.masked_fill(tile.isnan(), 0), x)
    return sum_or_mean(call, numbers, dims, dtype=dtype)


@rule("prod")
def product(call: RuleContext, x: Node, dim: Any = None, keep: bool = False, *, dtype: Any) -> Node:
    axes, accumulate = axes_of(dim, x.rank), wide(call.result.dtype)

    def kernel(tile: Tensor) -> Tensor:
        for axis in axes:
            tile = tile.prod(axis, keepdim=True, dtype=accumulate)
        return tile

    factors = cast(x, dtype or x.dtype)
    return finish(call, reduce(kernel, axes, accumulate, factors, merge=torch.mul))


@rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def spread(call: RuleContext, x: Node, dims: Any, *, correction: Any, keepdim: bool) -> Any:
    axes = axes_of(dims, x.rank)
    _, mean, squares = unbind(moments(x, axes))
    count = prod(x.shape[axis] for axis in axes)
    freedom = max(0, count - (1 if correction is None else correction))
    power = 0.5 if call.name.startswith("std") else 1
    node = finish(call, elementwise(lambda tile: (tile / freedom) ** power, squares))
    return (node, finish(call, mean, 1)) if call.name.endswith("mean") else node


@rule("linalg_vector_norm")
def vector_norm(
    call: RuleContext, x: Node, order: Any, dims: Any, keep: bool, *, dtype: Any
) -> Node:
    if abs(order) == inf:
        call.compared.append(x)
    if x.dtype.is_complex:
        x = elementwise(torch.abs, cast(x, dtype or x.dtype), dtype=call.result.dtype)
    require(x.dtype.is_floating_point and order != 0)
    axes, accumulate = axes_of(dims, x.rank), wide(call.result.dtype)
    if abs(order) == inf:
        name = "amax" if order > 0 else "amin"
        return finish(call, folded(name, elementwise(torch.abs, x), axes, x.dtype))
    powers = elementwise(lambda tile: tile.abs().to(accumulate).pow_(order), x, dtype=accumulate)
    return finish(call, elementwise(lambda tile: tile ** (1 / order), summed(powers, axes)))


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    dtype = wide(x.dtype)
    return reduce(
        lambda tile: tile.to(dtype).logsumexp(axes, keepdim=True),
        axes, dtype, x, merge=torch.logaddexp,
    )  # fmt: skip


@rule("logsumexp")
def logsumexp(call: RuleContext, x: Node, dims: Any, keep: bool) -> Node:
    require(x.dtype.is_floating_point and dims)
    return finish(call, log_sum_exp(x, axes_of(dims, x.rank)))


@rule("max.dim", "min.dim", "argmax", "argmin")
def extreme(call: RuleContext, x: Node, dim: int | None, keep: bool) -> Any:
    """Find values and places in one pass, since a second one might see other last bits of `x`.

    The first of equal elements wins, and NaN beats every number, as in the stock kernels.
    """
    require(x.rank)
    if has_values := not call.name.startswith("arg"):
        call.compared.append(x)
    x, axis = (reshape(x, [x.numel]), 0) if dim is None else (x, dim % x.rank)
    find, beats = (torch.max, torch.gt) if call.name.endswith("max") else (torch.min, torch.lt)
    dtype = x.dtype
    exact = torch.float64 if dtype.is_floating_point else torch.int64  # as wide as a place

    def of_tile(box: Box, tile: Tensor) -> Tensor:
        value, place = find(tile, axis, keepdim=True)
        return torch.stack([value.to(exact).view(torch.int64), place.add_(box[-1][0])])

    def better(a: Tensor, b: Tensor) -> Tensor:
        old, new = a[0].view(exact), b[0].view(exact)
        old_is_nan, new_is_nan = old != old, new != new
        tied = (old == new) | (old_is_nan & new_is_nan)
        return torch.where(torch.where(tied, b[1] < a[1], beats(new, old) | new_is_nan), b, a)

    bits, places = unbind(
        reduce(of_tile, [axis], torch.int64, x, merge=better, stacked=2, boxed=True)
    )
    if not has_values:
        return finish(call, places)
    values = elementwise(lambda tile: tile.view(exact).to(dtype, copy=True), bits, dtype=dtype)
    return finish(call, values), finish(call, places, 1)


@rule("cumsum", "cumprod")
def scan(call: RuleContext, x: Node, dim: int, *, dtype: Any) -> Node:
    op, axes = call.op, axes_of(dim, x.rank)
    require(x.numel > x.shape[axes[0]])  # One line takes less memory untiled.
    return along(
        lambda t: op(t, dim, dtype=dtype), axes, x.shape, call.result.dtype, x, is_fusion_root=True
    )
