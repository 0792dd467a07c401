"""What all readers share: their description of an image, and noticing that a file has changed."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ImageFileError
from ...ir.box import Box, Shape, extent
from ...sizes import format_size
from ..geometry import Geometry
from ..libraries import blaming

_LETTERS = {letter: letter.upper() for letter in "tczyx"} | {
    "time": "T",
    "channel": "C",
    "band": "C",
}
_ABSURD = 1 << 50  # bytes
_TYPES = "b1 u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16"  # those that PyTorch has too


def usual_axes(shape: Sequence[int], names: Sequence[object] = ()) -> str:
    """Return the letters of an array's axes, from their names or else from its shape."""
    letters = "".join([_LETTERS.get(str(name).lower(), "Q") for name in names])
    if len(letters) == len(shape) and letters.count("Y") == letters.count("X") == 1:
        return letters
    plane = "YXS" if len(shape) > 2 and shape[-1] <= 4 < shape[-2] else "YX"
    return ("Q" * len(shape) + plane)[len(plane) :]


class ImageSource(ABC):
    """An array in a file. Any thread may read it, and so may another process after pickling."""

    def __init__(
        self, name: object, shape: Sequence[int], dtype: Any, chunks: Sequence[int] | None = None,
        files: Sequence[Path] = (),
    ) -> None:  # fmt: skip
        self.name, self.shape = str(name), tuple(map(int, shape))
        self.chunks: Shape | None = None if chunks is None else tuple(map(int, chunks))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        if self.dtype.str[1:] not in _TYPES.split():
            raise ImageFileError(f"Cannot read {name}: a tensor cannot hold its type {self.dtype}.")
        if min(self.shape, default=0) < 0 or prod(self.shape) * self.dtype.itemsize > _ABSURD:
            self.reject_size()
        self.dtype = np.dtype(self.dtype.str)
        # The tensor is this array, reshaped to `image_shape` and then permuted by `order`.
        self.image_shape, self._order = self.shape, tuple[int, ...]()
        self.axes, self.geometry = usual_axes(self.shape), Geometry()  # of the tensor
        self.levels: list[Shape] = []  # if it has a pyramid
        self.series = ["0"]
        self._stamps = {file: _stamp(file) for file in files}
        self._warned = False

    @property
    def order(self) -> Sequence[int]:
        return self._order or tuple(range(len(self.image_shape)))

    @property
    def tensor_shape(self) -> Shape:
        return tuple([self.image_shape[axis] for axis in self.order])

    def permute(self, order: Iterable[int], axes: str = "") -> None:
        """Give the tensor the axes in another order than they are stored in."""
        self._order = tuple(order)
        self.axes = axes or usual_axes(self.tensor_shape)

    def loaded(self) -> "ImageSource":
        """Return the source that a tensor reads, which is this one unless it is read at once."""
        return self

    @abstractmethod
    def decode(self, box: Box) -> NDArray[Any]:
        """Return the values in `box`, in either byte order."""

    def files_of(self, box: Box) -> Iterable[Path]:
        return self._stamps

    def read(self, box: Box) -> NDArray[Any]:
        with blaming(self.name):
            try:
                values = self.decode(box)
            finally:  # A change explains a failure better than the decoder can.
                self.check_unchanged(box)
            if values.shape != extent(box):
                raise ValueError(f"a slice of {extent(box)} came out as {values.shape}")
            return np.require(np.asarray(values), self.dtype, ["C", "A", "W"])

    def check_unchanged(self, box: Box) -> None:
        for file in self.files_of(box):
            if not file.exists() or _stamp(file) != self._stamps[file]:
                self.reject_change()

    def reject_change(self) -> None:
        raise ImageFileError(
            f"{self.name} was changed or removed after fullres.imread opened it, and its pixels "
            "are only read when they are needed. Leave it alone during the run, or read it again."
        )

    def reject_size(self) -> None:
        size = format_size(abs(prod(self.shape)) * self.dtype.itemsize)
        raise ImageFileError(
            f"Cannot read {self.name}: its header claims the shape {self.shape}, or {size}, which "
            "the file cannot hold. It is damaged or cut short."
        )

    def warn_of_gap(self, fill: object) -> None:
        """Say once that a part of the image is not stored, which its format allows."""
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"fullres: {self.name} does not store some of its tiles, which read as {fill}. "
                "That is right if they were left out as blank, and wrong if a copy was incomplete.",
                stacklevel=2,
            )


class PlanesSource(ImageSource):
    """A stack whose planes are read one by one. Its first axes have the lengths `stack`."""

    stack: Shape

    @abstractmethod
    def decode_plane(self, number: int, box: Box) -> NDArray[Any]:
        """Return a box of the plane with that number, counted in C order."""

    def planes(self, box: Box) -> list[int]:
        places = product(*[range(lo, hi) for lo, hi in box[: len(self.stack)]])
        return [int(np.ravel_multi_index(place, self.stack)) if place else 0 for place in places]

    def decode(self, box: Box) -> NDArray[Any]:
        parts = [self.decode_plane(n, box[len(self.stack) :]) for n in self.planes(box)]
        return (np.stack(parts) if len(parts) > 1 else parts[0]).reshape(extent(box))


def _stamp(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
