"""Finds the range of a fragmented heap that is cheapest to clear for one allocation."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from ..ir.box import Interval


class HeapBlock(NamedTuple):
    address: int
    nbytes: int
    is_free: bool


class HeapMap(NamedTuple):
    """An allocator's state at the moment when it refused a request."""

    request: int
    segments: Sequence[Sequence[HeapBlock]]
    unreserved: int  # what new segments could still take


def cheapest_ranges(heap: HeapMap, prices: Mapping[int, float]) -> list[Interval]:
    """Return the ranges to clear, given a price for the address of each block that can leave.

    That is either a run of blocks within one segment, or whole segments, which the allocator then
    trades for a new one. The list is empty if neither will do.
    """
    # If a free block was large enough, the request is one for another pool, that of small tensors.
    fits = any(b.is_free and b.nbytes >= heap.request for blocks in heap.segments for b in blocks)
    options = [] if fits else [_run_in(segment, heap.request, prices) for segment in heap.segments]
    price, ranges = min([*options, _whole_segments(heap, prices)])
    return ranges if price < inf else []


def _price(block: HeapBlock, prices: Mapping[int, float]) -> float:
    return 0.0 if block.is_free else prices.get(block.address, inf)


def _span(blocks: Sequence[HeapBlock]) -> Interval:
    return blocks[0].address, blocks[-1].address + blocks[-1].nbytes


def _run_in(
    blocks: Sequence[HeapBlock], request: int, prices: Mapping[int, float]
) -> tuple[float, list[Interval]]:
    best: tuple[float, list[Interval]] = inf, []
    first, size, total = 0, 0, 0.0
    for last, block in enumerate(blocks):
        if (price := _price(block, prices)) == inf:
            first, size, total = last + 1, 0, 0.0
            continue
        size, total = size + block.nbytes, total + price
        while size - blocks[first].nbytes >= request:
            size, total = size - blocks[first].nbytes, total - _price(blocks[first], prices)
            first += 1
        if size >= request and total < best[0]:
            best = total, [_span((blocks[first], block))]
    return best


def _whole_segments(heap: HeapMap, prices: Mapping[int, float]) -> tuple[float, list[Interval]]:
    priced = [(sum([_price(b, prices) for b in blocks]), _span(blocks)) for blocks in heap.segments]
    missing, total, ranges = heap.request - heap.unreserved, 0.0, []
    single = [(price, [(lo, hi)]) for price, (lo, hi) in priced if hi - lo >= missing]
    for price, (lo, hi) in sorted(priced, key=lambda p: p[0] / (p[1][1] - p[1][0])):
        missing, total = missing - (hi - lo), total + price
        ranges.append((lo, hi))
        if missing <= 0:
            return min([*single, (total, ranges)])
    return inf, []
