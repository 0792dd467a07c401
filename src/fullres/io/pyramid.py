"""What OME-TIFF and OME-Zarr have in common: named axes, chunks, and levels that halve."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from ..ir.box import Box, Shape, ceil_div, extent, relative, slices

TILE = 512  # pixels


@dataclass(frozen=True)
class Pyramid:
    shape: Shape
    dtype: np.dtype[Any]
    axes: str  # OME's letters. "S" is a last axis of colours.
    pixel_size: dict[str, float]  # in micrometres, by axis

    @property
    def is_rgb(self) -> bool:
        return self.axes[-1] == "S" and self.shape[-1] in (3, 4)

    @property
    def holds_labels(self) -> bool:
        """Whether its values may be the numbers of classes, whose mean would be another class."""
        return self.dtype.kind in "biu" and not self.is_rgb

    @property
    def chunks(self) -> Shape:
        sizes = {"Y": TILE, "X": TILE, "S": self.shape[-1]}
        return tuple([sizes.get(axis, 1) for axis in self.axes])

    @property
    def levels(self) -> list[Shape]:
        """The shape of each level, down to one that fits a tile."""
        shapes = [self.shape]
        while max([n for n, axis in zip(shapes[-1], self.axes) if axis in "YX"]) > TILE:
            halved = [ceil_div(n, 2) if a in "YX" else n for n, a in zip(shapes[-1], self.axes)]
            shapes.append(tuple(halved))
        return shapes

    def shrunk(
        self, level: int, box: Box, read: Callable[[int, Box], NDArray[Any]]
    ) -> NDArray[Any]:
        """Return a chunk of a level, from the four of the level before that `read` gives."""
        spans = [
            [(at, min(at + TILE, n)) for at in range(2 * lo, min(2 * hi, n), TILE)]
            if axis in "YX" else [(lo, hi)]
            for (lo, hi), n, axis in zip(box, self.levels[level - 1], self.axes)
        ]  # fmt: skip
        outer = tuple([(each[0][0], each[-1][1]) for each in spans])
        values = np.empty(extent(outer), self.dtype)
        for part in product(*spans):
            values[slices(relative(part, outer))] = read(level - 1, part)
        before = (slice(None),) * self.axes.index("Y")
        if self.holds_labels:
            return values[(*before, slice(0, None, 2), slice(0, None, 2))]
        odd = [(0, n % 2 if axis in "YX" else 0) for n, axis in zip(values.shape, self.axes)]
        even = np.pad(values, odd, "edge").astype(np.result_type(self.dtype, np.float32))
        quarters = [
            even[(*before, slice(y, None, 2), slice(x, None, 2))] for y in (0, 1) for x in (0, 1)
        ]
        mean = np.mean(quarters, axis=0)
        return (mean.round() if self.dtype.kind in "iu" else mean).astype(self.dtype)


def describe(path: Path, shape: Shape, dtype: np.dtype[Any], pixel_size: Any, axes: Any) -> Pyramid:
    """Return the pyramid to write, or say what is wrong with the arguments of `imwrite`."""
    sizes = _pixel_sizes(pixel_size)
    axes = _usual_axes(shape, is_volume=len(sizes) == 3) if axes is None else axes
    stack, plane, colours = str(axes).upper().partition("YX")
    letters = stack + plane + "S" * len(colours)
    ordered = plane and set(stack) <= set("TCZ") and colours in ("", "S", "C")
    distinct = len(set(letters.replace("S", "C"))) == len(letters)
    if not ordered or not distinct or len(letters) != len(shape) or 0 in shape:
        raise UsageError(
            f"Cannot write {path}: the shape {shape} is no image with the axes {axes!r}. Give axes "
            "a letter for each: any of T, C and Z, then YX, then S for colours. Or write .npy."
        )
    if len(sizes) == 3 and "Z" not in letters:
        raise UsageError(f"pixel_size has three numbers, but the axes {letters!r} have no Z.")
    return Pyramid(shape, dtype, letters, dict(zip("XYZ", reversed(sizes))))


def _pixel_sizes(pixel_size: Any) -> list[float]:
    if pixel_size is None:
        return []
    try:
        sizes = np.asarray(pixel_size, float).ravel().tolist()
    except (TypeError, ValueError):
        sizes = []
    if not 0 < len(sizes) <= 3 or not all(isfinite(size) and size > 0 for size in sizes):
        raise UsageError(
            f"pixel_size must be one to three positive numbers of micrometres, not {pixel_size!r}."
        )
    return sizes * 2 if len(sizes) == 1 else sizes


def _usual_axes(shape: Shape, is_volume: bool) -> str:
    colours = "S" if len(shape) > 2 and shape[-1] <= 4 < shape[-2] else ""
    rank, stack = len(shape) - len(colours), "TZ" if colours else "TCZ"
    if not is_volume and rank - 2 < len(stack):
        stack = stack[:-1]
    return (stack + "YX")[-rank:] + colours
