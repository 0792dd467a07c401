"""TIFF in all its kinds, through tifffile, which parses the file and decodes each tile or strip."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ir.box import Box, ceil_div, extent, overlap, relative, slices
from ..memory.raw_file import RawArray
from ..sizes import MIB
from .source import ImageSource, RawSource, choose_level, library, missing_reader

_JPEG = 7, 34892, 33007
_END_OF_JPEG = b"\xff\xd9"
_BEST_RATIO = 100_000  # No codec packs a large tile or strip tighter.
_DAMAGE = "invalid page offset", "invalid offset to first page", "corrupted tag list", "are zeroed"


def open_tiff(path: Path, level: int) -> ImageSource:
    """Open a level of the first image, which is the one that `tifffile.imread` gives."""
    with _series(path, level) as series:
        if series.dataoffset is None or series.is_multifile:
            return TiffSource(path, level, series)
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        return RawSource(path, series.shape, RawArray.dense(series.dataoffset, series.shape, dtype))


class _Page(NamedTuple):
    path: Path
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    keyframe: Any
    tables: bytes | None


class TiffSource(ImageSource):
    """Has the axes of the pages, then tifffile's five: planes, depth, rows, columns, samples."""

    def __init__(self, path: Path, level: int, series: Any) -> None:
        self.path, self.level, key = path, level, series.keyframe
        pages = _pages(series)
        lengths = [n for n in range(len(series.shape) + 1) if prod(series.shape[:n]) == len(pages)]
        self.stack = tuple(series.shape[: lengths[0]]) if lengths else (len(pages),)
        *_, width, samples = key.shaped
        tile = key.tiledepth, key.tilelength, key.tilewidth
        self.segment = 1, *(tile if key.is_tiled else (1, key.rowsperstrip, width)), samples
        shape, chunks = (*self.stack, *key.shaped), (*[1] * len(self.stack), *self.segment)
        files = list({path, *[page.path for page in pages]})
        super().__init__(path, shape, series.dtype, chunks, files)
        self.image_shape = tuple(series.shape)
        self._pages: list[_Page] | None = pages
        self.counts = tuple(map(ceil_div, key.shaped, self.segment))
        self._check(pages, {file: file.stat().st_size for file in files})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": None}

    def decode(self, box: Box) -> NDArray[Any]:
        if self._pages is None:  # Threads that both parse the file get equal results.
            with _series(self.path, self.level) as series:
                self._pages = _pages(series)
        stack, inside = box[: len(self.stack)], box[len(self.stack) :]
        spans = [range(lo // n, ceil_div(hi, n)) for (lo, hi), n in zip(inside, self.segment)]
        values = np.empty(extent(box), self.dtype)
        for place in product(*[range(lo, hi) for lo, hi in stack]):
            page = self._pages[int(np.ravel_multi_index(place, self.stack)) if place else 0]
            plane = values[tuple([i - lo for i, (lo, _) in zip(place, stack)])]
            with open(page.path, "rb") as file:
                for index in product(*spans):
                    held = tuple([(i * n, (i + 1) * n) for i, n in zip(index, self.segment)])
                    segment, part = self._segment(page, file, index), overlap(inside, held)
                    wanted = segment[slices(relative(part, held))]
                    if wanted.size == values.size:  # It may be too large to copy.
                        return wanted.reshape(values.shape)
                    plane[slices(relative(part, inside))] = wanted
        return values

    def _segment(self, page: _Page, file: Any, index: tuple[int, ...]) -> NDArray[Any]:
        key, number = page.keyframe, int(np.ravel_multi_index(index, self.counts))
        if not page.offsets[number] or not page.lengths[number]:
            self.warn_of_gap(key.nodata)
            return np.full(self.segment, key.nodata, self.dtype)
        file.seek(page.offsets[number])
        data = file.read(page.lengths[number])
        # The decoder would paint the rest of a JPEG stream that breaks off grey.
        if key.compression in _JPEG and not key.jpegheader and _END_OF_JPEG not in data:
            raise ValueError(f"tile {number} breaks off")
        try:
            segment = key.decode(data, number, jpegtables=page.tables, jpegheader=key.jpegheader)[0]
        except Exception as error:
            if "imagecodecs" in str(error) and find_spec("imagecodecs") is None:
                raise missing_reader("imagecodecs", "tiff", self.path) from error
            raise
        return segment[None]

    def _check(self, pages: list[_Page], sizes: dict[Path, int]) -> None:
        """Refuse a file that lacks tiles, before the work begins."""
        nbytes = prod(map(min, self.segment, self.shape[-5:])) * self.dtype.itemsize
        for page in pages:
            if min(len(page.offsets), len(page.lengths)) < prod(self.counts):
                self.refuse_size()
            if nbytes > max(64 * MIB, _BEST_RATIO * int(page.lengths.max())):
                self.refuse_size()
            if (page.offsets + page.lengths).max() > sizes[page.path]:
                raise EOFError("the file ends before its last tile")
        if prod(self.shape) != prod(self.image_shape):
            self.refuse_size()


def _pages(series: Any) -> list[_Page]:
    pages = []
    for page in series:
        if page is None:
            raise ValueError("its description lists planes or files that are missing")
        offsets, lengths = (
            np.array(page.dataoffsets, np.int64),
            np.array(page.databytecounts, np.int64),
        )
        path = Path(page.parent.filehandle.path)
        _ = page.keyframe.decode  # It reads tags, so it must be made while the file is open.
        pages.append(_Page(path, offsets, lengths, page.keyframe, page.jpegtables))
    return pages


@contextmanager
def _series(path: Path, level: int) -> Iterator[Any]:
    """Yield one level of a file. tifffile only logs a broken chain of pages, and goes on."""
    tifffile, log = library("tifffile", "tiff", path), logging.getLogger("tifffile")
    errors, thread = list[str](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_damage = record.thread == thread and any(words in text for words in _DAMAGE)
        errors.extend([text.rpartition("> ")[2]] if is_damage else [])
        return not is_damage

    log.addFilter(note)
    try:
        with tifffile.TiffFile(path) as file:
            levels = file.series[0].levels if file.series else []
            if errors or not levels:
                raise ValueError(errors[0] if errors else "it holds no image")
            yield levels[choose_level(path, level, len(levels))]
    finally:
        log.removeFilter(note)
