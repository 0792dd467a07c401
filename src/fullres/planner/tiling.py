"""Chooses a fusion group's tiles by halving whichever axis adds the least work."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.box import Grid, channels_last, volume
from ..ir.node import Streamed
from ..memory.block_array import BlockArray
from .fusion import FusionGroup, Step, held_sizes, peak_memory

_BIAS = 0.08  # the extra work that is worth keeping to the tile op's order of axes, per place
_FUTILE = 1.6  # a split that multiplies the work by this much mostly repeats it


class TileCandidate(NamedTuple):
    grid: Grid
    steps: list[Step]  # of a tile in the middle, which has halos on all sides
    sizes: list[int]
    work: int  # bytes read and computed, over all tiles
    fetched: int  # bytes of the blocks that those reads touch


def split_order(group: FusionGroup) -> Sequence[int]:
    order = group.tile_op.order
    return channels_last(len(group.domain)) if order is None else order


def choose_tiles(group: FusionGroup, target: int, cap: int) -> TileCandidate:
    """Aim for arrays of `target` bytes at most, and insist on `cap` bytes for a tile in all."""
    current, order = _try(group, (1,) * len(group.domain)), split_order(group)
    while True:
        small = max(current.sizes) <= target
        peak = peak_memory(current.steps, current.sizes)
        if small and peak <= cap:
            return current
        best, best_score = None, float("inf")
        open_axes = [axis for axis in order if current.grid.parts[axis] < group.domain[axis]]
        for place, axis in enumerate(open_axes):
            if best_score < 1 + _BIAS * place:
                break
            parts = list(current.grid.parts)
            parts[axis] = min(2 * parts[axis], group.domain[axis])
            candidate = _try(group, tuple(parts))
            if candidate.work > _FUTILE * current.work and (
                peak <= cap or peak_memory(candidate.steps, candidate.sizes) > 0.95 * peak
            ):
                continue
            growth = (4 * candidate.work + candidate.fetched) / (4 * current.work + current.fetched)
            if (score := growth * (1 + _BIAS * place)) < best_score:
                best, best_score = candidate, score
        if best is None:
            return current
        current = best


def _try(group: FusionGroup, parts: tuple[int, ...]) -> TileCandidate:
    grid = Grid(group.domain, parts)
    box = grid.box(tuple([p // 2 for p in parts]))
    steps = group.steps(box)
    sizes, tiles = held_sizes(steps), volume(tuple((0, n) for n in group.domain)) / volume(box)
    fetched = sum([covered(group, step) for step in steps if step.arguments is None])
    return TileCandidate(grid, steps, sizes, int(tiles * sum(sizes)), int(tiles * fetched))


def covered(group: FusionGroup, step: Step) -> int:
    """Return the bytes of all blocks that a reading step touches."""
    source = group.source(step.node)
    if isinstance(source, BlockArray):
        return volume(source.grid.cover(step.box)) * step.node.dtype.itemsize
    return step.nbytes + (source.waste(step.box) if isinstance(source, Streamed) else 0)
