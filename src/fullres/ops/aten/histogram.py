"""Counts of values. Each tile is counted alone, and the counts are merged."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.node import Node
from ..primitives.map import Axes, at_once, cast, elementwise, mapped
from ..primitives.movement import join, narrow, reshape
from ..primitives.radix_select import has_keys, keyed, keys_of, per_line, unflattened, values_of
from ..registry import AfterReading, Op, RuleContext, require, rule
from .reduction import finish, folded

_ROOM = 1 << 16, 1 << 20  # for distinct values, in a first pass and in a second
_TOO_MANY = -1


def _as_one_line(x: Node) -> Node:
    require(x.rank)
    return unflattened(reshape(x, (1, *x.shape)))


def _range(x: Node) -> Node:
    ends = [folded(name, x, tuple(range(x.rank)), x.dtype) for name in ("amin", "amax")]
    return join([reshape(end, [1]) for end in ends], 0)


@rule("histc", last_resort=True)
def histc(call: RuleContext, x: Node, bins: int, low: Any, high: Any) -> Node | AfterReading:
    """Counts are added up in float64, since float32 stops counting at 2**24."""
    op, line, is_given = call.op, _as_one_line(x), low != high
    require(x.dtype in (torch.float32, torch.float64) or call.device.type != "cpu")

    def counted(ends: list[Any]) -> Node:
        op(torch.zeros(1, dtype=x.dtype, device=call.device), bins, *ends)  # It may refuse them.

        def count(tile: Tensor) -> Tensor:
            return op(tile if is_given else tile.clamp(*ends), bins, *ends).double()[None]

        return finish(call, per_line(count, bins, torch.float64, line))

    call.compared += [] if is_given else [x]
    return counted([low, high]) if is_given else AfterReading(_range(line), counted, [line])


@rule("bincount", last_resort=True, sized_by_data=True)
def bincount(call: RuleContext, x: Node, weights: Node | None, least: int) -> AfterReading:
    is_whole = x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    require(is_whole and x.rank == 1 and least >= 0)
    require(weights is None or (weights.shape == x.shape and not weights.dtype.is_complex))
    op, line = call.op, _as_one_line(x)
    others = [reshape(cast(weights, torch.float64), line.shape)] if weights else []
    total = torch.float64 if weights else torch.int64
    call.compared.append(x)

    def counted(ends: list[int]) -> Node:
        op(torch.tensor(ends[:1], device=call.device).clamp(max=0))  # It refuses a negative one.
        length = max(least, ends[1] + 1)

        def count(tile: Tensor, factors: Tensor | None = None) -> Tensor:
            flat = None if factors is None else factors.flatten()
            return op(tile.flatten(), flat, length)[None, :length]

        counts = reshape(per_line(count, length, total, line, *others), [length])
        return cast(counts, torch.float32 if weights and weights.dtype == torch.float32 else total)

    return AfterReading(_range(line), counted, [line])


@rule("_unique2.default", last_resort=True, sized_by_data=True)
def unique(
    call: RuleContext, x: Node, is_sorted: bool, with_inverse: bool, with_counts: bool
) -> AfterReading:
    require(has_keys(x.dtype))
    call.compared.append(x)
    nothing = Node([0], torch.int64)

    def results(values: Node, inverse: Node, counts: Node) -> tuple[Node, Node, Node]:
        return values, inverse if with_inverse else nothing, counts if with_counts else nothing

    rooms = sorted({min(room, x.numel, 1 << 8 * x.dtype.itemsize) for room in _ROOM})
    return _by_tables(call.op, x, rooms, results)


def _by_tables(op: Op, x: Node, rooms: list[int], finish: Callable[..., Any]) -> AfterReading:
    """Each tile gives a table of a fixed size: its length, the distinct keys, and their counts."""
    room, dtype = rooms[0], x.dtype
    nan = (1 << 8 * dtype.itemsize - 1) - 1 if dtype.is_floating_point else None  # its key
    kernel = partial(_table_of_tile, room, nan)
    table = per_line(kernel, 1 + 2 * room, torch.int64, keyed(_as_one_line(x)), merge=_merged)

    def read(numbers: list[int]) -> Any:
        if (length := numbers[0]) == _TOO_MANY:
            return _by_tables(op, x, rooms[1:], finish) if rooms[1:] else _untiled(op, x, finish)
        row = reshape(table, [table.numel])
        keys, counts = narrow(row, 0, 1, length), narrow(row, 0, 1 + room, length)
        axes: list[Axes] = [range(x.rank), [None]]
        inverse = mapped(_inverse, x.shape, torch.int64, [x, keys], axes, temporaries=2)
        values = elementwise(partial(values_of, dtype=dtype), keys, dtype=dtype)
        return finish(values, inverse, counts)

    return AfterReading(table, read, [x])


def _untiled(op: Op, x: Node, finish: Callable[..., Any]) -> AfterReading:
    """There are too many distinct values for a table, or NaNs, of which each counts alone."""
    whole = partial(at_once, is_fusion_root=True, temporaries=2 + 24 / x.dtype.itemsize)

    def part(which: int, shape: Sequence[int], dtype: torch.dtype) -> Node:
        return whole(lambda tile: op(tile, True, which == 1, which == 2)[which], shape, dtype, x)

    def count(tile: Tensor) -> Tensor:
        return torch.full([1], len(op(tile)[0]), device=tile.device)

    def read(shape: list[int]) -> Any:
        inverse = part(1, x.shape, torch.int64)
        return finish(part(0, shape, x.dtype), inverse, part(2, shape, torch.int64))

    return AfterReading(whole(count, [1], torch.int64, x), read, [x])


def _inverse(tile: Tensor, keys: Tensor) -> Tensor:
    places = torch.searchsorted(keys.contiguous(), keys_of(tile).contiguous())
    return places.clamp_(max=len(keys) - 1)


def _table_of_tile(room: int, nan: int | None, tile: Tensor) -> Tensor:
    table = _table(room, *tile.flatten().unique_consecutive(return_counts=True))
    if nan is not None:
        table[0, 0].masked_fill_((tile == nan).any(), _TOO_MANY)
    return table


def _merged(first: Tensor, second: Tensor) -> Tensor:
    room, lengths = first.shape[1] // 2, [int(table[0, 0]) for table in (first, second)]
    if _TOO_MANY in lengths:
        return torch.full_like(first, _TOO_MANY)
    rows = [table[0, 1:].view(2, room)[:, :n] for table, n in zip((first, second), lengths)]
    return _table(room, *torch.cat(rows, 1))


def _table(room: int, keys: Tensor, counts: Tensor) -> Tensor:
    distinct, places = keys.unique(return_inverse=True)
    if len(distinct) > room:
        return keys.new_full((1, 1 + 2 * room), _TOO_MANY)
    table = keys.new_zeros(1 + 2 * room)
    table[0], table[1 : 1 + len(distinct)] = len(distinct), distinct
    table[1 + room :].index_add_(0, places, counts)
    return table[None]
