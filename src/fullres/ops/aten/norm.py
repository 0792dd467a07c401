"""Norms: a reduction over the whole tensor, and then a pointwise op."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node, wide
from ..primitives.map import at_once, cast, elementwise, filled
from ..primitives.movement import narrow, reshape, unbind
from ..registry import RuleContext, require, rule
from .reduction import along_rows, finish, moments, reduce, summed, total


def _linear(factors: Node, *inputs: Node) -> Node:
    """Return `factors[0] + factors[1] * inputs[0] + ...`, in the type of the first input."""
    dtype = inputs[0].dtype

    def kernel(shift: Tensor, scale: Tensor, x: Tensor, *rest: Tensor, out: Any = None) -> Tensor:
        if rest and out is rest[1]:  # then it must be read first
            scale, x, rest = rest[0], out, (scale, x)
        out = None if any(out is factor for factor in (shift, scale, *rest[:1])) else out
        y = torch.addcmul(along_rows(shift, x), x, along_rows(scale, x), out=out)
        if rest:
            y.addcmul_(rest[1], along_rows(rest[0], y))
        return y.to(dtype)

    shift, *scales = unbind(factors)
    pairs = [node for pair in zip(scales, inputs) for node in pair]
    half = wide(dtype) != dtype
    return elementwise(
        kernel, shift, *pairs, dtype=dtype, temporaries=0.5 * half,
        overwrites=not half and all(node.dtype == dtype for node in inputs),
    )  # fmt: skip


def _factors(kernel: Callable[..., Sequence[Tensor]], count: int, x: Node, *inputs: Node) -> Node:
    """Return stacked factors for `_linear`, worked out in float64, shaped like `inputs[0]`."""
    dtype = wide(x.dtype)

    def stacked(*tiles: Tensor) -> Tensor:
        factors = kernel(*[tile.double() for tile in tiles])
        return torch.stack(torch.broadcast_tensors(*factors)).to(dtype)

    return at_once(stacked, (count, *inputs[0].shape), dtype, *inputs)


def _per_channel(call: RuleContext, x: Node, vector: Node | None, default: float = 0) -> Node:
    shape = (1, x.shape[1], *[1] * (x.rank - 2))
    return (
        filled(shape, default, x.dtype, call.device) if vector is None else reshape(vector, shape)
    )


def _normalised(call: RuleContext, x: Node, mean: Node, rstd: Node, weight: Any, bias: Any) -> Node:
    affine = _per_channel(call, x, weight, 1), _per_channel(call, x, bias)
    return _linear(
        _factors(lambda m, r, w, b: (b - m * r * w, r * w), 2, x, mean, rstd, *affine), x
    )


def _gradient_sums(grad: Node, x: Node, mean: Node, axes: Sequence[int]) -> list[Node]:
    """Return the sums of `grad` and of `grad * (x - mean)` over `axes`."""
    dtype = wide(x.dtype)

    def kernel(g: Tensor, t: Tensor, m: Tensor) -> Tensor:
        products = (t - along_rows(m.to(dtype), t)).mul_(g)
        return torch.stack([total(g, axes, dtype), total(products, axes)]).double()

    return unbind(reduce(kernel, axes, torch.float64, grad, x, mean, stacked=2))


def _inverse_deviation(squares: Node, count: int, eps: float) -> Node:
    return elementwise(lambda tile: (tile / count + eps).rsqrt(), squares)


def _results(call: RuleContext, *nodes: Node | None) -> tuple[Node | None, ...]:
    """Give each node the shape and type of the op's result, or drop it if there is none."""
    return tuple(
        finish(call, node, i) if node and result and prod(result.shape) else None
        for i, (node, result) in enumerate(zip(nodes, call.results))
    )


@rule(
    "native_batch_norm", "_native_batch_norm_legit.default", "cudnn_batch_norm", "miopen_batch_norm"
)
def batch_norm(
    call: RuleContext, x: Node, weight: Any, bias: Any, running_mean: Any, running_var: Any,
    training: bool, momentum: float, eps: float,
) -> tuple[Node | None, ...]:  # fmt: skip
    require(x.dtype.is_floating_point and (training or running_mean))
    if training:
        count = x.numel // x.shape[1]
        require(count > 1)
        _, mean, squares = unbind(moments(x, (0, *range(2, x.rank))))
        rstd = _inverse_deviation(squares, count, eps)
        for old, new, scale in ((running_mean, mean, 1), (running_var, squares, 1 / (count - 1))):
            if old is not None:
                call.writes.append((old, _moving_average(old, new, scale, momentum)))
    else:
        mean = _per_channel(call, x, running_mean)
        rstd = _inverse_deviation(cast(_per_channel(call, x, running_var), torch.float64), 1, eps)
    y = _normalised(call, x, mean, rstd, weight, bias)
    return _results(call, y, mean, rstd, None)


def _moving_average(old: Node, new: Node, scale: float, momentum: float) -> Node:
    dtype = old.dtype
    return elementwise(
        lambda a, b: ((1 - momentum) * a.double() + momentum * scale * b).to(dtype),
        old, reshape(new, old.shape),
    )  # fmt: skip


@rule("native_batch_norm_backward", empty="as None")
def batch_norm_backward(
    call: RuleContext, grad: Node, x: Node, weight: Any, running_mean: Any, running_var: Any,
    saved_mean: Any, saved_rstd: Any, training: bool, eps: float, wanted: Any = None,
) -> tuple[Node | None, ...]:  # fmt: skip
    require(x.dtype.is_floating_point and (saved_mean if training else running_mean))
    mean = _per_channel(call, x, saved_mean if training else running_mean)
    rstd = cast(_per_channel(call, x, saved_rstd if training else running_var), torch.float64)
    rstd = rstd if training else _inverse_deviation(rstd, 1, eps)
    plain, centred = _gradient_sums(grad, x, mean, (0, *range(2, x.rank)))
    gain, count = _per_channel(call, x, weight, 1), x.numel // x.shape[1]
    if training:
        grad_x = _through_statistics(grad, x, mean, rstd, gain, plain, centred, lambda t: t / count)
    else:
        grad_x = _linear(_factors(lambda r, w: (r.new_zeros(()), r * w), 2, x, rstd, gain), grad)
    return _results(call, grad_x, elementwise(torch.mul, centred, rstd), plain)


@rule("cudnn_batch_norm_backward", "miopen_batch_norm_backward", empty="as None")
def vendor_batch_norm_backward(
    call: RuleContext, x: Node, grad: Node, *rest: Any
) -> tuple[Node | None, ...]:
    """Autograd calls these in training mode only."""
    weight, running_mean, running_var, mean, rstd, eps = rest[:6]
    return batch_norm_backward(
        call, grad, x, weight, running_mean, running_var, mean, rstd, True, eps
    )


def _through_statistics(
    grad: Node, x: Node, mean: Node, rstd: Node, gain: Node, plain: Node, centred: Node,
    average: Callable[[Tensor], Tensor],
) -> Node:  # fmt: skip
    """Return the input's gradient. `average` turns per-channel sums into means over a norm's set.

    With h = gain * grad:  rstd * (h - mean(h) - (x - mean) * rstd**2 * mean(h * (x - mean)))
    """

    def kernel(s: Tensor, c: Tensor, m: Tensor, r: Tensor, w: Tensor) -> list[Tensor]:
        slope = -(r**3) * average(w * c)
        return [-r * average(w * s) - m * slope, r * w, slope]

    return _linear(_factors(kernel, 3, x, plain, centred, mean, rstd, gain), grad, x)


def _group_mean(groups: int) -> Callable[[Tensor], Tensor]:
    """Replaces each channel's number by the mean over its group."""

    def kernel(tile: Tensor) -> Tensor:
        grouped = tile.reshape(tile.shape[0], groups, -1)
        return grouped.mean(2, keepdim=True).expand_as(grouped).reshape(tile.shape)

    return kernel


@rule("native_group_norm")
def group_norm(
    call: RuleContext, x: Node, weight: Any, bias: Any, batch: int, channels: int, area: int,
    groups: int, eps: float,
) -> tuple[Node | None, ...]:  # fmt: skip
    require(x.rank > 2 and x.shape[:2] == (batch, channels))
    pooled = _group_mean(groups)

    def kernel(per_channel: Tensor) -> Tensor:
        _, means, squares = per_channel
        mean = pooled(means)
        return torch.stack([mean, (pooled(squares / area + (means - mean) ** 2) + eps).rsqrt()])

    per_channel = moments(x, range(2, x.rank))
    mean, rstd = unbind(at_once(kernel, (2, *per_channel.shape[1:]), torch.float64, per_channel))
    saved = [narrow(reshape(v, (batch, groups, channels // groups)), 2, 0, 1) for v in (mean, rstd)]
    return _results(call, _normalised(call, x, mean, rstd, weight, bias), *saved)


@rule("native_group_norm_backward")
def group_norm_backward(
    call: RuleContext, grad: Node, x: Node, saved_mean: Node, saved_rstd: Node, weight: Any,
    batch: int, channels: int, area: int, groups: int, wanted: Any,
) -> tuple[Node | None, ...]:  # fmt: skip
    require(x.rank > 2 and x.shape[:2] == (batch, channels))
    shape, pooled = (batch, channels, *[1] * (x.rank - 2)), _group_mean(groups)

    def spread(tile: Tensor) -> Tensor:
        return tile.double().repeat_interleave(channels // groups, 1).view(shape)

    mean, rstd = (at_once(spread, shape, torch.float64, v) for v in (saved_mean, saved_rstd))
    plain, centred = _gradient_sums(grad, x, mean, range(2, x.rank))
    gain = _per_channel(call, x, weight, 1)
    return _results(
        call,
        _through_statistics(grad, x, mean, rstd, gain, plain, centred, lambda t: pooled(t) / area),
        summed(elementwise(torch.mul, centred, rstd), [0]),
        summed(plain, [0]),
    )


def _standardised(x: Node, mean: Node, rstd: Node) -> Node:
    dtype = wide(x.dtype)
    return elementwise(
        lambda t, m, r: (t - m.to(dtype)).mul_(r.to(dtype)), x, mean, rstd, dtype=dtype
    )


@rule("native_layer_norm")
def layer_norm(
    call: RuleContext, x: Node, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Node | None, ...]:
    _, mean, squares = unbind(moments(x, range(x.rank - len(shape), x.rank)))
    rstd = _inverse_deviation(squares, prod(shape), eps)
    y = _standardised(x, mean, rstd)
    y = elementwise(torch.mul, y, cast(weight, y.dtype)) if weight else y
    y = elementwise(torch.add, y, cast(bias, y.dtype)) if bias else y
    return _results(call, y, mean, rstd)


@rule("native_layer_norm_backward")
def layer_norm_backward(
    call: RuleContext, grad: Node, x: Node, shape: Sequence[int], mean: Node, rstd: Node,
    weight: Any, bias: Any, wanted: Any,
) -> tuple[Node | None, ...]:  # fmt: skip
    rows, count = x.rank - len(shape), prod(shape)
    y = _standardised(x, mean, rstd)
    grad = cast(grad, y.dtype)
    h = elementwise(torch.mul, grad, cast(weight, y.dtype)) if weight else grad
    sums = [summed(v, range(rows, x.rank)) for v in (h, elementwise(torch.mul, h, y))]
    grad_x = elementwise(
        lambda h, y, s, c, r: (h - s / count).addcmul_(y, c, value=-1 / count).mul_(r),
        h, y, *sums, rstd,
    )  # fmt: skip
    terms = [elementwise(torch.mul, grad, y), grad]
    return _results(call, grad_x, *[summed(v, range(rows)) if rows else v for v in terms])


@rule("_fused_rms_norm")
def rms_norm(call: RuleContext, x: Node, shape: Sequence[int], weight: Any, eps: Any) -> Any:
    x = cast(x, wide(x.dtype))
    squares = summed(elementwise(torch.square, x), range(x.rank - len(shape), x.rank))
    rstd = _inverse_deviation(
        squares, prod(shape), torch.finfo(x.dtype).eps if eps is None else eps
    )
    y = elementwise(torch.mul, x, rstd)
    return _results(call, elementwise(torch.mul, y, cast(weight, y.dtype)) if weight else y, rstd)


@rule("_fused_rms_norm_backward")
def rms_norm_backward(
    call: RuleContext,
    grad: Node,
    x: Node,
    shape: Sequence[int],
    rstd: Node,
    weight: Any,
    wanted: Any,
) -> tuple[Node | None, ...]:
    rows, count = x.rank - len(shape), prod(shape)
    y = elementwise(torch.mul, cast(x, wide(x.dtype)), rstd)
    grad = cast(grad, y.dtype)
    h = elementwise(torch.mul, grad, cast(weight, y.dtype)) if weight else grad
    dot = summed(elementwise(torch.mul, h, y), range(rows, x.rank))
    grad_x = elementwise(
        lambda h, y, d, r: h.addcmul(y, d, value=-1 / count).mul_(r), h, y, dot, rstd
    )
    terms = elementwise(torch.mul, grad, y)
    return _results(call, grad_x, summed(terms, range(rows)) if rows else terms)
