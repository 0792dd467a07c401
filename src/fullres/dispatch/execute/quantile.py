"""Expands `quantile` into a search for a few ranks. PyTorch's own expansion sorts everything."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ops.aten.order_statistics import LONG_LINE, MOST_RANKS
from ...ops.registry import aten
from ..pytorch import torch_private

_OPS = {
    aten.quantile.default: "quantile", aten.quantile.scalar: "quantile.scalar",
    aten.nanquantile.default: "nanquantile", aten.nanquantile.scalar: "nanquantile.scalar",
}  # fmt: skip
_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
_users: list[None] = []
_replaced = ExitStack()


@contextmanager
def without_sorting() -> Iterator[None]:
    """Make autograd use `expand` meanwhile. A budget and the tensors in files may both ask."""
    if not _users:
        for op, name in _OPS.items():
            _replaced.enter_context(torch_private.replacing_composite(name, partial(_call, op)))
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _replaced.close()


def expand(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any composite op's definition in terms of others."""
    result = _quantile(op, *args, **kwargs) if op in _OPS else None
    return torch_private.call_decomposed(op, args, kwargs) if result is None else result


def _call(op: Any, *args: Any, **kwargs: Any) -> Any:
    return expand(op, args, kwargs)


def _quantile(
    op: Any, x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor | None:  # fmt: skip
    """Return the quantiles of long lines that may be lazy, and None for any other call."""
    is_seen = torch_private.is_under_a_mode() or not torch_private.is_plain_type(type(x))
    is_unusual = torch_private.is_faking() or torch_private.is_transformed(x) or x.is_meta
    trains = any(isinstance(t, Tensor) and t.requires_grad for t in (x, q))
    if not is_seen or is_unusual or trains or x.numel() < LONG_LINE:
        return None
    length, count = x.numel() if dim is None else x.size(dim), torch.as_tensor(q).numel()
    if length < LONG_LINE or not 0 < x.numel() // length * count <= MOST_RANKS:
        return None
    # On a stand-in, PyTorch checks the arguments and gives the result's shape.
    kept = [1 if dim is None or a == dim % x.dim() else n for a, n in enumerate(x.shape)]
    stand_in = torch.zeros(kept, dtype=x.dtype, device=x.device)
    arguments = (stand_in, q, dim, keepdim), {"interpolation": interpolation}
    shape = torch_private.call_decomposed(op, *arguments).shape
    lines = x[None] if dim is None else x.movedim(dim, -1).reshape(prod(kept), length)
    shares = torch.as_tensor(q, dtype=x.dtype, device=x.device).double().reshape(1, count)
    return _of_lines(lines, shares, "nan" in _OPS[op], interpolation).T.reshape(shape)


def _of_lines(lines: Tensor, shares: Tensor, skips_nan: bool, interpolation: str) -> Tensor:
    last = torch.full((len(lines), 1), prod(lines.shape[1:]) - 1, device=lines.device)
    if skips_nan:
        last = (last - lines.isnan().sum(list(range(1, lines.dim())))[:, None]).clamp(min=0)
    ranks = _ROUNDINGS.get(interpolation, torch.clone)(shares * last)
    wanted = torch.cat([ranks.floor().long(), ranks.ceil().long(), last], 1)
    found = torch.ops.fullres.order_statistics(lines, wanted)
    below, above, largest = found.split([shares.shape[1]] * 2 + [1], 1)
    if interpolation not in _ROUNDINGS:
        weights = ranks.frac() if interpolation == "linear" else torch.full_like(ranks, 0.5)
        below = below.lerp(above, weights.to(lines.dtype))
    return torch.where(largest.isnan(), largest, below)  # NaN is sorted last.
