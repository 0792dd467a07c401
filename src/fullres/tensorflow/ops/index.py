"""Gathers, scatters, segment reductions and one-hot codes.

On a GPU, an index out of range reads zeros and writes nothing, as in TensorFlow.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from .layout import elementwise
from .registry import Attrs, Static, expect, integers, is_strict, translates, within


def _as_mask(rows: Tensor, length: int) -> Tensor | None:
    """Return the mask that picks these rows, if they ascend, as those of `boolean_mask` do.

    Tiles follow a mask in one sweep. With other indices, every tile must look at every other.
    """
    if len(rows) < 2 or 8 * len(rows) < length or not (rows[1:] > rows[:-1]).all():
        return None
    return rows.new_zeros(length, dtype=torch.bool).index_fill_(0, rows.long(), True)


@translates("GatherV2", static=[2])
def gather(attrs: Attrs, x: Tensor, indices: Tensor, along: Static) -> Tensor:
    return _gathered(x, indices, along.item() % x.dim(), attrs.get("batch_dims", 0))


@translates("Gather")
def gather_rows(attrs: Attrs, x: Tensor, indices: Tensor) -> Tensor:
    return _gathered(x, indices, 0, 0)


def _gathered(x: Tensor, indices: Tensor, axis: int, batch: int) -> Tensor:
    batch = batch + indices.dim() if batch < 0 else batch
    indices, outside = within(indices, x.shape[axis], "The index")
    y = _taken(x, indices, axis, batch)
    if outside is None:
        return y
    spread = *indices.shape[:batch], *[1] * (axis - batch), *indices.shape[batch:]
    return y.masked_fill(outside.reshape(*spread, *[1] * (x.dim() - axis - 1), 1)[..., 0], 0)


def _taken(x: Tensor, indices: Tensor, axis: int, batch: int) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape[batch:], *after)
    if not prod(shape):
        return x.new_empty(shape)
    if batch:
        count = prod(x.shape[:batch])
        lines = x.reshape(count, prod(before[batch:]), x.shape[axis], prod(after))
        places = indices.reshape(count, 1, -1, 1).long()
        return lines.gather(2, places.expand(*lines.shape[:2], -1, prod(after))).reshape(shape)
    rows = indices.reshape(-1)
    if not axis and (mask := _as_mask(rows, len(x))) is not None:
        return x[mask].reshape(shape)
    return x.index_select(axis, rows.long()).reshape(shape)


def _subscripts(indices: Tensor, shape: Sequence[int]) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Return a vector of indices for each axis, and a mask of the places that are outside."""
    expect(indices.dim() > 0 < indices.shape[-1] <= len(shape), "its indices name no axis")
    columns = indices.long().reshape(-1, indices.shape[-1]).unbind(1)
    places, masks = zip(*[within(column, n, "The index") for column, n in zip(columns, shape)])
    if masks[0] is None:
        return places, None
    return places, reduce(torch.logical_or, masks).view(-1, *[1] * (len(shape) - len(places)))


@translates("GatherNd")
def gather_nd(attrs: Attrs, x: Tensor, indices: Tensor) -> Tensor:
    places, outside = _subscripts(indices, x.shape)
    rows = x[places] if outside is None else x[places].masked_fill(outside, 0)
    return rows.reshape((*indices.shape[:-1], *x.shape[len(places) :]))


def _scattered(adds: bool, attrs: Attrs, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    places, outside = _subscripts(indices, x.shape)
    rows = updates.reshape(len(places[0]), *x.shape[len(places) :])
    if outside is None:
        return x.index_put(places, rows, adds)
    if adds:
        return x.index_put(places, rows.masked_fill(outside, 0), True)
    first = places[0].masked_fill(outside.view(-1), len(x))  # a spare row
    return torch.cat([x, x[:1]]).index_put_((first, *places[1:]), rows)[:-1]


translates("TensorScatterAdd")(partial(_scattered, True))
translates("TensorScatterUpdate")(partial(_scattered, False))


@translates("ScatterNd", static=[2])
def scatter_nd(attrs: Attrs, indices: Tensor, updates: Tensor, shape: Static) -> Tensor:
    zeros = torch.zeros(integers(shape), dtype=updates.dtype, device=updates.device)
    return _scattered(True, attrs, zeros, indices, updates)


def _by_segment(reduction: str, attrs: Attrs, x: Tensor, ids: Tensor, segments: Static) -> Tensor:
    """Rows with a negative segment are left out. An empty segment gets the neutral number."""
    count, row = segments.item(), x.shape[ids.dim() :]
    x, ids = x.reshape(ids.numel(), *row), ids.reshape(-1).long()
    limits: Any = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    neutral = {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[reduction]
    if is_strict(ids):
        within(ids.clamp(min=0), max(count, 1), "The segment")
    if drops := not is_strict(ids) or bool((ids < 0).any()):
        ids = ids.masked_fill((ids < 0) | (ids >= count), count)
    total = torch.full((count + drops, *row), neutral, dtype=x.dtype, device=x.device)
    if not x.numel() or not count:
        return total[:count]
    if reduction != "sum":
        places = ids.view(-1, *[1] * len(row)).expand_as(x)
        return total.scatter_reduce_(0, places, x, reduction)[:count]
    if (mask := _as_mask(ids, len(total))) is not None:
        return total.index_put_((mask,), x)[:count]
    return total.index_add_(0, ids, x)[:count]


for _name, _reduction in {"Sum": "sum", "Prod": "prod", "Max": "amax", "Min": "amin"}.items():
    translates(f"UnsortedSegment{_name}", static=[2])(partial(_by_segment, _reduction))


@translates("OneHot", static=[1])
def one_hot(attrs: Attrs, indices: Tensor, depth: Static, on: Tensor, off: Tensor) -> Tensor:
    axis = attrs["axis"] % (indices.dim() + 1)
    classes = torch.arange(depth.item(), device=indices.device)
    classes = classes.view(-1, *[1] * (indices.dim() - axis))
    return elementwise(lambda a, b: torch.where(a == b, on, off), indices.unsqueeze(axis), classes)


@translates("Where")
def true_places(attrs: Attrs, condition: Tensor) -> Tensor:
    return condition.nonzero()
