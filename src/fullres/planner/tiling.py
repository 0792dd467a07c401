"""Chooses a fusion group's tiles by halving whichever axis adds the least work."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..ir.box import Grid, extent, volume
from ..ir.node import Node, Streamed, natural_order
from ..memory.block_array import BlockArray
from .fusion import FusionGroup, Step, held_sizes, peak_memory

_BIAS = 0.08  # the extra work that is worth keeping to the tile op's order of axes, per place
_FUTILE = 1.6  # a split that multiplies the work by this much mostly repeats it
_LONG_AXIS = 1024


class TileCandidate(NamedTuple):
    grid: Grid
    steps: list[Step]  # of a tile in the middle, which has halos on all sides
    sizes: list[int]
    work: int  # bytes read and computed, over all tiles
    fetched: int  # bytes of the blocks that those reads touch


def split_order(group: FusionGroup) -> Sequence[int]:
    order = group.tile_op.order
    return natural_order(len(group.domain), [group.node]) if order is None else order


def axes_read_whole(nodes: Sequence[Node]) -> dict[Node, set[int]]:
    """Return the long axes of each node that a reader among `nodes`, or its reader, needs whole."""
    found: dict[Node, set[int]] = {}
    for node in reversed(nodes):
        tile_op = node.tile_op
        assert tile_op is not None
        domain, order = node.shape + tile_op.inner, tile_op.order
        own = set() if order is None else {a for a in range(len(domain)) if a not in order}
        axes = own | found.get(node, set())
        if all(n == 1 or axis in axes for axis, n in enumerate(domain)):
            axes = own
        if all(domain[axis] < _LONG_AXIS for axis in axes):
            continue
        line = tuple([(0, n if axis in axes else 1) for axis, n in enumerate(domain)])
        for source, box in zip(node.inputs, tile_op.needs(line)):
            if box is not None and source.data is None:
                spans = enumerate(zip(extent(box), source.shape))
                found.setdefault(source, set()).update(a for a, (m, n) in spans if m == n > 1)
    return found


def choose_tiles(
    group: FusionGroup, target: int, cap: int, keep_whole: Collection[int] = ()
) -> TileCandidate:
    """Aim for arrays of `target` bytes at most, and insist on `cap` bytes for a tile in all.

    The axes in `keep_whole` are not split, unless that takes many more tiles.
    """
    order = split_order(group)
    free = _halve(group, target, cap, order)
    if all(free.grid.parts[axis] == 1 for axis in keep_whole):
        return free
    lines = _halve(group, target, cap, [axis for axis in order if axis not in keep_whole])
    fits = max(lines.sizes) <= 2 * target and peak_memory(lines.steps, lines.sizes) <= cap
    return lines if fits and len(lines.grid) <= 2 * len(free.grid) else free


def _halve(group: FusionGroup, target: int, cap: int, order: Sequence[int]) -> TileCandidate:
    current = _try(group, (1,) * len(group.domain))
    is_mosaic = any(step.node.tile_op and step.node.tile_op.is_mosaic for step in current.steps)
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
            if is_mosaic:  # Its joins are no measure of the work, and its parts may have spilled.
                growth = max(growth, candidate.fetched / max(1, current.fetched))
            if (score := growth * (1 + _BIAS * place)) < best_score:
                best, best_score = candidate, score
        if best is None:
            return current
        current = best


def _try(group: FusionGroup, parts: tuple[int, ...]) -> TileCandidate:
    grid = Grid(group.domain, parts)
    # The last part of an axis is one of its longest, which counts where parts are short.
    box = grid.box(
        tuple([p - 1 if n % p and n < 4 * p else p // 2 for n, p in zip(grid.shape, parts)])
    )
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
