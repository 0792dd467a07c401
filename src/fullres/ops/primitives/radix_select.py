"""Finds the elements of given ranks exactly and without sorting, in a few passes over the tiles.

Each element gets a whole number as its key, in the order of the values. A pass counts the keys by
their next few bits, within the range in which the passes before have found each rank.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node
from ..registry import AfterReading
from .map import Axes, Kernel, at_once, elementwise, mapped
from .movement import Reshaped, Slice, reshape

_BINS = 1 << 16  # of all ranks together
_FEWEST_BITS = 4
_BITS_OF = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_keys(dtype: torch.dtype) -> bool:
    is_odd_float = dtype.is_floating_point and dtype.itemsize not in _BITS_OF
    return not (dtype.is_complex or dtype == torch.uint64 or is_odd_float)


def keys_of(values: Tensor) -> Tensor:
    """Return int64 keys. Both zeros have one key, and NaN has the largest."""
    if not values.is_floating_point():
        return values.long()
    kind = _BITS_OF[values.itemsize]
    bits, largest = values.view(kind), torch.iinfo(kind).max
    keys = torch.where(bits < 0, -(bits & largest), bits)
    return keys.masked_fill_(values.isnan(), largest).long()


def values_of(keys: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        return keys.to(dtype)
    kind = _BITS_OF[dtype.itemsize]
    return torch.where(keys < 0, -keys | torch.iinfo(kind).min, keys).to(kind).view(dtype)


def keyed(x: Node) -> Node:
    if x.dtype == torch.int64:
        return x
    return elementwise(keys_of, x, dtype=torch.int64, temporaries=1)


def unflattened(x: Node) -> Node:
    """Give each `x[i]` the axes that it had before a reshape, which suit a file's tiles better."""
    source, length = x, prod(x.shape[1:])
    while source.inputs and source.inputs[0].numel == x.numel:
        assert source.tile_op is not None
        if isinstance(source.tile_op, Reshaped):
            shape = source.inputs[0].shape
            tails = [shape[n:] for n in range(len(shape)) if prod(shape[n:]) == length]
            if tails and len(tails[-1]) >= x.rank:
                return reshape(source.inputs[0], (x.shape[0], *tails[-1]))
        if not _only_renames(source):
            break
        source = source.inputs[0]
    return x


def _only_renames(node: Node) -> bool:
    """Return whether a node has its input's elements in the same order."""
    if not isinstance(node.tile_op, Slice):
        return isinstance(node.tile_op, Reshaped)
    walks = zip(node.tile_op.walks, node.shape)
    axes = [axis for (axis, _), n in walks if n > 1 and axis is not None]
    is_whole = prod([node.inputs[0].shape[axis] for axis in axes]) == node.numel
    return is_whole and axes == sorted(axes)


def per_line(
    kernel: Kernel, width: int, dtype: torch.dtype, x: Node, *others: Node, **options: Any
) -> Node:
    """Reduce each `x[i]` to `width` numbers. The `others` have a row for each, or `x`'s shape."""
    lines, inner = x.shape[0], list(range(2, x.rank + 1))
    axes: list[Axes] = [[0, *inner] if n.shape == x.shape else [0, None] for n in (x, *others)]
    return mapped(
        kernel, (lines, width), dtype, [x, *others], axes, reduced=x.shape[1:], unsplit=[1],
        order=[*inner, 0], setup=lines * width * dtype.itemsize, temporaries=3, **options,
    )  # fmt: skip


def selected(x: Node, ranks: Node, finish: Callable[[Node], Any]) -> AfterReading:
    """Give `finish` the elements of each `x[i]` that a sort would put at the places `ranks[i]`."""
    dtype, (lines, count) = x.dtype, ranks.shape
    lowest = -(1 << 8 * dtype.itemsize - 1) if dtype.is_signed else 0
    bins = min(_BINS, x.numel // 16)

    def one_pass(unknown: int, *known: Node) -> AfterReading:
        """Find more bits of the keys, of which `known` has all but the last `unknown`."""
        ranges = count if known else 1
        bits = min(unknown, max(_FEWEST_BITS, (bins // (lines * ranges)).bit_length() - 1))
        step, width = (lowest, bits, unknown - bits), ranges * ((1 << bits) + 1)
        counts = per_line(partial(_count, *step), width, torch.int64, keyed(x), *known)
        lows = at_once(partial(_narrow, *step), ranks.shape, torch.int64, counts, ranks, *known)
        if unknown > bits:
            return AfterReading(lows, lambda _: one_pass(unknown - bits, lows), [x, ranks])
        values = elementwise(partial(values_of, dtype=dtype), lows, dtype=dtype)
        return AfterReading(values, lambda _: finish(values), [x, ranks])

    return one_pass(8 * dtype.itemsize)


def _count(lowest: int, bits: int, shift: int, keys: Tensor, lows: Tensor | None = None) -> Tensor:
    """Count the keys in each range's bins, and in one more those since the range before.

    So the counts give ranks among all keys, and no pass relies on the counts of an earlier one.
    """
    digits, size = keys.flatten(1) >> shift, 1 << bits
    if lows is None:
        places, ranges = digits.sub_((lowest >> shift) - 1), 1
    else:
        starts, ranges = lows.sort(1).values >> shift, lows.shape[1]
        numbers = torch.searchsorted(starts + (size - 1), digits.contiguous())
        start = starts.gather(1, numbers.clamp(max=ranges - 1))
        is_outside = (digits < start) | (numbers == ranges)
        places = (
            digits.sub_(start).add_(1).masked_fill_(is_outside, 0).add_(numbers, alpha=size + 1)
        )
    counts = places.new_zeros(len(places), ranges * (size + 1) + 1)  # The last is above all ranges.
    return counts.scatter_add_(1, places, places.new_ones(()).expand_as(places))[:, :-1].clone()


def _narrow(
    lowest: int, bits: int, shift: int, counts: Tensor, ranks: Tensor, lows: Tensor | None = None
) -> Tensor:
    """Return the first key of the bin that holds each rank."""
    size, places = 1 << bits, torch.searchsorted(counts.cumsum(1), ranks.contiguous(), right=True)
    if lows is None:
        return ((places - 1).clamp(0, size - 1) + (lowest >> shift)) << shift
    numbers = torch.searchsorted(lows.sort(1).values.contiguous(), lows.contiguous())
    return lows + ((places - numbers * (size + 1) - 1).clamp(0, size - 1) << shift)
