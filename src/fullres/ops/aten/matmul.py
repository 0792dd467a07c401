"""Matrix products."""

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import Box
from ...ir.node import Node, wide
from ..primitives.map import cast, mapped, trailing
from ..primitives.movement import reshape
from ..registry import RuleContext, require, rule
from .reduction import finish


def product(a: Node, b: Node, bias: Node | None = None, beta: Any = 1, alpha: Any = 1) -> Node:
    """Return `beta * bias + alpha * (a @ b)`, for matrices or for batches of them.

    The axes are any batch, rows and columns, and the shared one is reduced. A sum is scaled before
    it is rounded to half precision, where it might overflow.
    """
    require(a.dtype == b.dtype == (bias or a).dtype)
    bias = bias if beta != 0 else None  # It is often memory that nobody has written.
    shape, batch = (*a.shape[:-1], b.shape[-1]), range(a.rank - 2)
    rows, columns, shared = a.rank - 2, a.rank - 1, a.rank
    # A long shared axis is a weight's gradient, summed over positions: follow those.
    long = a.shape[-1] > max(shape[-2:])
    order = (*batch, shared, rows, columns) if long else (*batch, rows, columns, shared)
    dtype = wide(a.dtype) if long else a.dtype
    if not long and wide(dtype) != dtype:
        order = order[:-1]  # half precision would round each partial sum
    fused = torch.baddbmm if batch else torch.addmm

    def kernel(box: Box, x: Tensor, y: Tensor, c: Tensor | None = None) -> Tensor:
        share = 0 if box[shared][0] else beta  # the first partial sum takes the bias
        if x.dtype == dtype:
            c = x.new_empty(()) if c is None and alpha != 1 else c
            return x @ y if c is None else fused(c, x, y, beta=share, alpha=alpha)
        total = _in_float32(x, y) if alpha == 1 else _in_float32(x, y).mul_(alpha)
        return total if c is None or not share else total.add_(c, alpha=share)

    inputs, axes = [a, b], [(*batch, rows, shared), (*batch, shared, columns)]
    if bias is not None:
        inputs, axes = [*inputs, bias], [*axes, tuple(trailing(bias, a.rank))]
    node = mapped(
        kernel, shape, dtype, inputs, axes, boxed=True,
        reduced=a.shape[-1:], order=order, flops=2.0 * prod(shape) * a.shape[-1],
        setup=0 if batch else min(a.nbytes, b.nbytes, prod(shape) * dtype.itemsize),
    )  # fmt: skip
    node.is_row_major = bool(batch) and node.numel > a.numel + b.numel
    return cast(node, a.dtype)


def _in_float32(x: Tensor, y: Tensor) -> Tensor:
    """Multiply half-precision matrices without rounding the result."""
    if _widens_results(x.device, x.dtype):
        multiply: Any = torch.mm if x.dim() == 2 else torch.bmm
        return multiply(x, y, out_dtype=torch.float32)
    return x.float() @ y.float()


@cache
def _widens_results(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether products take `out_dtype` here, as they do on GPUs from PyTorch 2.8 on."""
    ones = torch.ones(1, 8, 8, dtype=dtype, device=device)
    try:
        torch.mm(ones[0], ones[0], out_dtype=torch.float32)
        torch.bmm(ones, ones, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True


@rule("mm.default", "bmm.default")
def mm(call: RuleContext, a: Node, b: Node) -> Node:
    return product(a, b)


@rule("mv", "dot")
def mv(call: RuleContext, a: Node, vector: Node) -> Node:
    matrix = reshape(a, (a.numel // vector.numel, vector.numel))
    return finish(call, product(matrix, reshape(vector, (vector.numel, 1))))


@rule("addmm.default", "baddbmm.default")
def addmm(call: RuleContext, bias: Node, a: Node, b: Node, *, beta: Any, alpha: Any) -> Node:
    return product(a, b, bias, beta, alpha)
