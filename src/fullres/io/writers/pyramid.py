"""What OME-TIFF and OME-Zarr have in common: named axes, chunks, and smaller levels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, Shape, ceil_div, extent, relative, slices
from ..geometry import Geometry

TILE = 512  # pixels
_TILE_STEP = 16  # TIFF's tiles are multiples of this.

Reader = Callable[[int, Box], NDArray[Any]]


class PyramidLevel(NamedTuple):
    shape: Shape
    factors: tuple[float, ...]  # the size of its pixels, in those of level 0
    shifts: tuple[float, ...]  # where the centre of its first pixel lies in level 0


@dataclass(frozen=True)
class Pyramid:
    levels: list[PyramidLevel]
    dtype: np.dtype[Any]
    axes: str  # OME's letters. "S" is a last axis of colours.
    geometry: Geometry
    holds_labels: bool  # The mean of two classes would be a third.

    @classmethod
    def halving(
        cls, shape: Shape, dtype: np.dtype[Any], axes: str, where: Geometry, labels: bool
    ) -> "Pyramid":
        """Return a pyramid whose planes halve until one fits a tile."""
        levels = list[PyramidLevel]()
        while not levels or max([n for n, a in zip(levels[-1].shape, axes) if a in "YX"]) > TILE:
            factors = tuple([2 ** len(levels) if axis in "YX" else 1 for axis in axes])
            shifts = tuple([(factor - 1) / 2 for factor in factors])
            levels.append(PyramidLevel(tuple(map(ceil_div, shape, factors)), factors, shifts))
        return cls(levels, dtype, axes, where, labels)

    @property
    def shape(self) -> Shape:
        return self.levels[0].shape

    @property
    def nbytes(self) -> int:
        return sum([prod(level.shape) for level in self.levels]) * self.dtype.itemsize

    @cached_property
    def chunks(self) -> Shape:
        """A tile, or as many small planes as have a tile's pixels."""
        lengths = dict(zip(self.axes, self.shape))
        sizes = {a: min(TILE, ceil_div(lengths[a], _TILE_STEP) * _TILE_STEP) for a in "YX"}
        room = 1 if len(self.levels) > 1 else TILE * TILE // (sizes["Y"] * sizes["X"])
        for axis in reversed([axis for axis in self.axes if axis not in "YXS"]):
            sizes[axis] = min(lengths[axis], room)
            room //= sizes[axis]
        return tuple([sizes.get(axis, lengths[axis]) for axis in self.axes])

    def shrunk(self, level: int, box: Box, read: Reader) -> NDArray[Any]:
        """Return a chunk of a level, from those of the level before that `read` gives."""
        return (self._sampled if self.holds_labels else self._averaged)(level, box, read)

    def _sampled(self, level: int, box: Box, read: Reader) -> NDArray[Any]:
        before, values = self.levels[level - 1], np.empty(extent(box), self.dtype)
        steps = np.divide(self.levels[level].factors, before.factors)
        places = [
            np.minimum((np.arange(lo, hi) * step + 1e-6).astype(int), n - 1)
            for (lo, hi), step, n in zip(box, steps, before.shape)
        ]
        for part in self._parts(level - 1, tuple([(at[0], at[-1] + 1) for at in places])):
            picked, spans = read(level - 1, part), []
            for axis, (at, bounds) in enumerate(zip(places, part)):
                spans.append(slice(*np.searchsorted(at, bounds)))
                picked = picked.take(at[spans[-1]] - bounds[0], axis)
            values[tuple(spans)] = picked
        return values

    def _averaged(self, level: int, box: Box, read: Reader) -> NDArray[Any]:
        """Average each two by two pixels, as the levels of `halving` need."""
        spans = zip(box, self.levels[level - 1].shape, self.axes)
        outer = tuple(
            [(2 * lo, min(2 * hi, n)) if a in "YX" else (lo, hi) for (lo, hi), n, a in spans]
        )
        values = np.empty(extent(outer), self.dtype)
        for part in self._parts(level - 1, outer):
            values[slices(relative(part, outer))] = read(level - 1, part)
        before = (slice(None),) * self.axes.index("Y")
        odd = [(0, n % 2 if axis in "YX" else 0) for n, axis in zip(values.shape, self.axes)]
        even = np.pad(values, odd, "edge").astype(np.result_type(self.dtype, np.float32))
        quarters = [
            even[(*before, slice(y, None, 2), slice(x, None, 2))] for y in (0, 1) for x in (0, 1)
        ]
        mean = np.mean(quarters, axis=0)
        return (mean.round() if self.dtype.kind in "iu" else mean).astype(self.dtype)

    def _parts(self, level: int, box: Box) -> Iterator[Box]:
        """Yield the chunks of a level that a box touches."""
        spans = zip(box, self.chunks, self.levels[level].shape)
        return product(
            *[
                [(at, min(at + c, n)) for at in range(lo // c * c, hi, c)]
                for (lo, hi), c, n in spans
            ]
        )


def flat_chunks(shape: Shape) -> Shape:
    """Return chunks with long rows, for a file that holds an array as memory does."""
    chunks, room = list[int](), TILE * TILE
    for n in reversed(shape):
        chunks.insert(0, max(1, min(n, 2 * TILE if len(shape) > 1 else n, room)))
        room //= chunks[0]
    return tuple(chunks)
