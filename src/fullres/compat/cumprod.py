"""Keeps the gradient of `cumprod` linear in the length of its axis.

Under any dispatch mode PyTorch will not look for zeros in the input, and takes one product for each
place on the axis. Every version does so for a gradient with a graph, and 2.7 for every gradient.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch


@patch("cumprod", torch_private.COMPOSITE_NEEDS, "Its gradient is slow along a long axis.")
def in_a_session(session: Session) -> AbstractContextManager[None]:
    return in_linear_time()


def in_linear_time() -> AbstractContextManager[None]:
    """Replace the formula that autograd uses, for a session or a dry run."""
    return torch_private.replacing_composite("cumprod_backward", _backward)


def _backward(grad: Tensor, x: Tensor, dim: int, y: Tensor) -> Tensor:
    has_values = not (x.is_meta or torch_private.is_faking() or torch_private.is_transformed(x))
    if has_values and torch_private.is_under_a_mode() and x.numel() > 1 and x.shape[dim] > 1:
        if not torch.is_grad_enabled():
            return _despite_zeros(grad, x.conj(), dim, y.conj())
        if not (x == 0).any():
            return _sums_to_the_end(grad * y.conj(), dim) / x.conj()
    op = torch.ops.aten.cumprod_backward.default
    return torch_private.call_decomposed(op, (grad, x, dim, y), {})


def _sums_to_the_end(terms: Tensor, dim: int) -> Tensor:
    return terms.flip(dim).cumsum(dim).flip(dim)


def _despite_zeros(grad: Tensor, x: Tensor, dim: int, y: Tensor) -> Tensor:
    """Return the gradient, which is zero past the first zero. It is not differentiable."""
    is_zero = x == 0
    zeros_so_far = is_zero.cumsum(dim)
    before, between = zeros_so_far == 0, zeros_so_far == 1  # the latter: up to the second zero
    quotients = _sums_to_the_end(torch.where(before, grad * y, 0), dim) / x
    factors_after = torch.where(between & ~is_zero, x, 1).cumprod(dim)
    after = (factors_after * torch.where(between, grad, 0)).sum(dim, keepdim=True)
    ahead = torch.cat([torch.ones_like(after), y.narrow(dim, 0, y.shape[dim] - 1)], dim)
    return torch.where(before, quotients, torch.where(between & is_zero, ahead * after, 0))
