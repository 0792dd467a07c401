"""Matrix products."""

from math import prod
from typing import Any

import torch

from .indexing import reshape
from .mapped import cast, elementwise, mapped
from .reduce import finish
from .registry import Call, require, rule
from .value import Value, wide


def product(a: Value, b: Value) -> Value:
    """Axes: any batch, rows, columns, and the shared one as an inner axis."""
    require(a.dtype == b.dtype)
    shape, batch = (*a.shape[:-1], b.shape[-1]), range(a.rank - 2)
    rows, columns, shared = a.rank - 2, a.rank - 1, a.rank
    # A long shared axis is a weight's gradient, summed over positions: follow those.
    long = a.shape[-1] > max(shape[-2:])
    order = (*batch, shared, rows, columns) if long else (*batch, rows, columns, shared)
    dtype = wide(a.dtype) if long else a.dtype
    if not long and wide(dtype) != dtype:
        order = order[:-1]  # half precision would round each partial sum
    value = mapped(
        lambda x, y: (x @ y).to(dtype), shape, dtype, [a, b],
        [(*batch, rows, shared), (*batch, shared, columns)],
        inner=a.shape[-1:], order=order, flops=2.0 * prod(shape) * a.shape[-1],
        setup=0 if batch else min(a.nbytes, b.nbytes, prod(shape) * dtype.itemsize),
    )  # fmt: skip
    return cast(value, a.dtype)


@rule("mm.default", "bmm.default")
def mm(call: Call, a: Value, b: Value) -> Value:
    return product(a, b)


@rule("mv", "dot")
def mv(call: Call, a: Value, vector: Value) -> Value:
    matrix = reshape(a, (a.numel // vector.numel, vector.numel))
    return finish(call, product(matrix, reshape(vector, (vector.numel, 1))))


@rule("addmm.default", "baddbmm.default")
def addmm(call: Call, bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    require(bias.dtype == a.dtype)
    if beta == 0:  # then even a NaN in the bias is ignored
        return elementwise(lambda tile: tile * alpha, product(a, b))
    bias = bias if beta == 1 else elementwise(lambda tile: tile * beta, bias)
    return elementwise(lambda p, c: torch.add(c, p, alpha=alpha), product(a, b), bias)
