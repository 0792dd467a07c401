"""NumPy's `.npy` files and memory maps."""

from pathlib import Path
from typing import Any

import numpy as np

from ...memory.raw_file import RawArray
from .raw import RawSource
from .source import ImageSource


def open_npy(path: Path) -> ImageSource:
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
    if is_fortran:
        source.permute(reversed(range(array.ndim)))
    return source
