"""NIfTI volumes, through nibabel."""

import gzip
import os
import shutil
import threading
from io import BufferedRandom
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..ir.box import Box
from ..memory.chunk_cache import CACHE
from ..memory.raw_file import RawArray
from .source import ImageSource, choose_level, library

_BEST_RATIO = 1032  # of gzip


class NiftiSource(ImageSource):
    """Gives what `numpy.asarray(image.dataobj)` does, with the header's scaling applied.

    A gzip stream has no random access, so it is unpacked to the spill folder at the first read.
    """

    def __init__(self, path: Path, level: int) -> None:
        proxy = library("nibabel", "nifti", path).load(path, mmap=False).dataobj
        choose_level(path, level, 1)
        self.path, self.scaling = path, (np.asarray(proxy.slope), np.asarray(proxy.inter))
        shape, self.is_packed = proxy.shape[::-1], path.suffix.lower() == ".gz"
        dtype = self._scaled(np.zeros(1, proxy.dtype)).dtype
        super().__init__(path, shape, dtype, files=[path])
        self.is_fortran, self.layout = True, RawArray.dense(proxy.offset, shape, proxy.dtype)
        most = path.stat().st_size * (_BEST_RATIO if self.is_packed else 1)
        if proxy.offset + prod(self.shape) * proxy.dtype.itemsize > most:
            self.refuse_size()
        self._unpacked: dict[int, _GzipCopy] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unpacked": {}}

    def decode(self, box: Box) -> NDArray[Any]:
        if not self.is_packed:
            with open(self.path, "rb") as file:
                return self._scaled(self.layout.read(file, box))
        unpacked = self._unpacked.setdefault(os.getpid(), _GzipCopy(self.path))
        with unpacked.lock:
            return self._scaled(self.layout.read(unpacked.file(), box))

    def _scaled(self, values: NDArray[Any]) -> NDArray[Any]:
        return library("nibabel.volumeutils", "nifti", self.path).apply_read_scaling(
            values, *self.scaling
        )


class _GzipCopy:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self._file: IO[bytes] | None = None

    def file(self) -> IO[bytes]:
        if self._file is None:
            file = BufferedRandom(CACHE.folder.new_file())
            try:
                with gzip.open(self.path) as packed:
                    shutil.copyfileobj(packed, file)
            except BaseException:
                file.close()
                raise
            self._file = file
        return self._file

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()
