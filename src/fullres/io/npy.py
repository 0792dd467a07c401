"""NumPy's `.npy` files and memory maps."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.box import Box, Shape
from ..memory.raw_file import RawArray
from .source import ImageSource, RawSource, choose_level


def open_npy(path: Path, level: int) -> ImageSource:
    choose_level(path, level, 1)
    source = open_memmap(np.lib.format.open_memmap(path, "r"))
    assert source is not None
    return source


def open_memmap(array: "np.memmap[Any, Any]") -> ImageSource | None:
    """Return a source that reads a map's file, or None if the file may not hold its values."""
    root = array
    while isinstance(root.base, np.memmap):
        root = root.base
    if root.filename is None or root.mode == "c" or min(array.strides, default=0) < 0:
        return None
    if root.mode != "r":
        root.flush()
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    array = array.T if is_fortran else array
    offset = root.offset + array.ctypes.data - root.ctypes.data
    path = Path(root.filename)
    if not path.is_file():  # A temporary file may have lost its name.
        return None
    source = RawSource(path, array.shape, RawArray(offset, array.strides, array.dtype))
    source.is_fortran = is_fortran
    return source


class NpyWriter:
    def __init__(self, path: Path, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._file, self._lock = open(path, "wb"), threading.Lock()  # noqa: SIM115
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self._file, header)
        self._layout = RawArray.dense(self._file.tell(), shape, dtype)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        with self._lock:
            self._layout.write(self._file, box, values)

    def finish(self) -> None:
        self._file.close()

    close = finish
