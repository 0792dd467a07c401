"""What all readers share: their errors, their libraries, and noticing that a file has changed."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FullresError, ImageFileError, MissingReaderError, UsageError
from ..ir.box import Box, Shape, extent
from ..memory.raw_file import RawArray
from ..sizes import format_size

_ABSURD = 1 << 50  # bytes
_TYPES = "b1 u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16"  # those that PyTorch has too


def library(module: str, extra: str, name: object) -> Any:
    """Import the library that the file of that name needs."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OpenSlide's Python part may lack its C part.
        raise missing_reader(module, extra, name) from error


def missing_reader(module: str, extra: str, name: object) -> MissingReaderError:
    return MissingReaderError(
        f'{name} needs {module}, which is not installed. Run: pip install "fullres[{extra}]"'
    )


@contextmanager
def blaming(name: object, verb: str = "read") -> Iterator[None]:
    """Turn whatever a library raises into one error that names the file."""
    try:
        yield
    except (FullresError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise ImageFileError(f"Cannot {verb} {name}: {error.strerror}.") from error
        cause = str(error).rstrip(".") or type(error).__name__
        hint = " The file may be damaged or cut short." if verb == "read" else ""
        raise ImageFileError(f"Cannot {verb} {name}: {cause}.{hint}") from error


def choose_level(name: object, level: int, count: int) -> int:
    """Return the number of a pyramid's level. A negative one counts from the smallest."""
    if not -count <= level < count:
        has = "only level 0" if count == 1 else f"levels 0 to {count - 1}"
        raise UsageError(f"{name} has no level {level}. It has {has}.")
    return level % count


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
            self.refuse_size()
        self.dtype = np.dtype(self.dtype.str)
        self.image_shape = self.shape  # what the format's usual reader gives, if that differs
        self.is_fortran = False  # whether that reader gives the axes in reverse
        self._stamps = {file: _stamp(file) for file in files}
        self._warned = False

    @abstractmethod
    def decode(self, box: Box) -> NDArray[Any]:
        """Return the values in `box`, in either byte order."""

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
        for file, stamp in self._stamps.items():
            if not file.exists() or _stamp(file) != stamp:
                self.refuse_change()

    def refuse_change(self) -> None:
        raise ImageFileError(
            f"{self.name} was changed or removed after fullres.imread opened it, and its pixels "
            "are only read when they are needed. Leave it alone during the run, or read it again."
        )

    def refuse_size(self) -> None:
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


class RawSource(ImageSource):
    """Pixels that lie uncompressed in one file."""

    def __init__(self, path: Path, shape: Sequence[int], layout: RawArray) -> None:
        super().__init__(path, shape, layout.dtype, files=[path])
        self.path, self.layout = path, layout
        reach = sum([(n - 1) * stride for n, stride in zip(shape, layout.strides)])
        if all(shape) and layout.offset + reach + self.dtype.itemsize > path.stat().st_size:
            self.refuse_size()

    def decode(self, box: Box) -> NDArray[Any]:
        with open(self.path, "rb") as file:
            return self.layout.read(file, box)


def _stamp(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
