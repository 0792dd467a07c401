"""Fourier transforms. A tile holds whole signals, of a few samples or channels."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from ...ir.node import Node
from ..primitives.map import along
from ..registry import Op, RuleContext, aten, require, rule

# A signal with more elements is transformed in passes, of which each leaves some axes free.
_LARGEST_SIGNAL = 1 << 20


def _transformed(
    op: Op, x: Node, shape: Sequence[int], dtype: torch.dtype, axes: Sequence[int], *options: Any
) -> Node:
    def transform(tile: torch.Tensor) -> torch.Tensor:
        if 0 in tile.stride():  # A tile of constants is expanded, which MKL may reject.
            tile = tile.clone(memory_format=torch.contiguous_format)
        return op(tile, axes, *options)

    return along(transform, axes, shape, dtype, x, is_fusion_root=True, temporaries=1)


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fft(call: RuleContext, x: Node, dims: Sequence[int], scaling: int, option: Any) -> Node:
    """The last of `dims` is the one that a real transform halves, so it stays with the op."""
    require(dims and x.rank)
    axes, result = [dim % x.rank for dim in dims], call.result
    apart = []
    while len(axes) > 1 and prod(x.shape[axis] for axis in axes) > _LARGEST_SIGNAL:
        apart.append(axes.pop(0))
    forward = option if call.name == "_fft_c2c" else call.name == "_fft_r2c"

    def other_passes(z: Node, order: Sequence[int]) -> Node:
        for axis in order:
            z = _transformed(aten._fft_c2c, z, z.shape, z.dtype, [axis], scaling, forward)
        return z

    # An inverse begins along the axis on which a forward transform ends, and so shares its tiles.
    x = x if forward else other_passes(x, apart[::-1])
    z = _transformed(call.op, x, result.shape, result.dtype, axes, scaling, option)
    return other_passes(z, apart) if forward else z
