"""Writes NumPy's `.npy`."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, Shape
from ...memory.raw_file import RawArray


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
