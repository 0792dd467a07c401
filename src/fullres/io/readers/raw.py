"""Pixels that lie in a file as they would in memory, as they are or in one compressed stream."""

import bz2
import gzip
import os
import shutil
import threading
import zlib
from collections.abc import Sequence
from io import BufferedRandom
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from ...ir.box import Box
from ...memory.chunk_cache import CACHE
from ...memory.raw_file import RawArray
from ...sizes import MIB
from .source import ImageSource

_BEST_RATIOS = {None: 1, "gzip": 1032, "zlib": 1032, "bzip2": 50_000_000}


def codec_of(path: Path) -> str | None:
    return {".gz": "gzip", ".mgz": "gzip", ".bz2": "bzip2"}.get(path.suffix.lower())


class RawSource(ImageSource):
    """With a `codec`, the layout is that of a stream which begins at `start`.

    Such a stream has no random access, so it is unpacked to the spill folder at the first read.
    """

    def __init__(
        self, path: Path, shape: Sequence[int], layout: RawArray, codec: str | None = None,
        start: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(path, shape, layout.dtype, files=[path])
        self.path, self.layout, self.codec, self.start = path, layout, codec, start
        reach = sum([(n - 1) * stride for n, stride in zip(self.shape, layout.strides)])
        most = path.stat().st_size * _BEST_RATIOS[codec]
        if all(shape) and layout.offset + reach + self.dtype.itemsize > most:
            self.reject_size()
        self.length: int | None = None  # of the stream, if it must hold only the pixels
        self._unpacked: dict[int, _UnpackedCopy] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unpacked": {}}

    def decode(self, box: Box) -> NDArray[Any]:
        if self.codec is None:
            with open(self.path, "rb") as file:
                return self.layout.read(file, box)
        unpacked = self._unpacked.setdefault(os.getpid(), _UnpackedCopy())
        with unpacked.lock:
            if unpacked.file is None:
                unpacked.file = self._unpack()
            return self.layout.read(unpacked.file, box)

    def _unpack(self) -> IO[bytes]:
        copy = BufferedRandom(CACHE.folder.new_file())
        try:
            with open(self.path, "rb") as file:
                file.seek(self.start)
                if self.codec == "zlib":
                    _inflate(file, copy)
                else:
                    with gzip.open(file) if self.codec == "gzip" else bz2.open(file) as stream:
                        shutil.copyfileobj(stream, copy)
            if self.length not in (None, copy.tell()):
                raise ValueError(f"its header says {self.length} bytes, but it has {copy.tell()}")
        except BaseException:
            copy.close()
            raise
        return copy


def _inflate(file: IO[bytes], copy: IO[bytes]) -> None:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with zlib's or gzip's header
    while not stream.eof:
        packed = stream.unconsumed_tail or file.read(MIB)
        if not copy.write(stream.decompress(packed, MIB)) and not packed:
            raise EOFError("the file ends before its last pixel")


class _UnpackedCopy:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()
