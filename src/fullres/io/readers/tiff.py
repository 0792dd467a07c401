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

from ...ir.box import Box, ceil_div, extent, overlap, relative, slices
from ...memory.raw_file import RawArray
from ...sizes import MIB
from ..libraries import library, missing_reader
from .choice import Choice
from .maps import is_a_map, open_map
from .raw import RawSource
from .slides import needs_openslide, open_slide
from .source import ImageSource
from .tiff_metadata import geometry_of, images_of

_JPEG = 7, 34892, 33007
_END_OF_JPEG = b"\xff\xd9"
_APERIO_YCBCR, _J2K = 33003, b"\xff\x4f\xff\x51"
_SECOND_STEP = 46  # where a JPEG 2000 stream has the subsampling of its second component
_CHROMA_TO_RGB = np.array([[0, -0.34414, 1.772], [1.402, -0.71414, 0]])
_BEST_RATIO = 100_000  # No codec packs a large tile or strip tighter.
_DAMAGE = "invalid page offset", "invalid offset to first page", "corrupted tag list", "are zeroed"


def open_tiff(path: Path, choice: Choice) -> ImageSource:
    """Open a level of one image, through the library that knows this kind of TIFF best."""
    with _parsed(path) as file:
        if needs_openslide(file):
            return open_slide(path, choice)
        if is_a_map(file, path):
            return open_map(path, choice)
        images = images_of(file)
        names = [image.name for image in images]
        number = choice.image_of(path, names, [image.is_minor for image in images])
        levels = images[number].levels
        series = levels[level := choice.level_of(path, len(levels))]
        source: ImageSource
        if series.dataoffset is None or series.is_multifile:
            source = TiffSource(path, (number, level), series)
        else:
            dtype = series.dtype.newbyteorder(series.parent.byteorder)
            layout = RawArray.dense(series.dataoffset, series.shape, dtype)
            source = RawSource(path, series.shape, layout)
        source.axes, source.series = levels[0].axes, names
        source.levels = [tuple(each.shape) for each in levels]
        full, here = (dict(zip(source.axes, each.shape)) for each in (levels[0], series))
        source.geometry = geometry_of(file, levels[0]).resized(full, here)
        return source


class _Page(NamedTuple):
    path: Path
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    keyframe: Any
    tables: bytes | None


class TiffSource(ImageSource):
    """Has the axes of the pages, then tifffile's five: planes, depth, rows, columns, samples."""

    def __init__(self, path: Path, place: tuple[int, int], series: Any) -> None:
        self.path, self.place, key = path, place, series.keyframe  # the image, and its level
        is_slide = key.is_tiled and key.samplesperpixel == 3 and series.dtype == np.uint8
        self.blank = 255 if is_slide else key.nodata  # What was not scanned is glass.
        self.is_aperio_ycbcr = series.parent.is_svs and key.compression == _APERIO_YCBCR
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
            with _parsed(self.path) as parsed:
                self._pages = _pages(images_of(parsed)[self.place[0]].levels[self.place[1]])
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
            self.warn_of_gap(self.blank)
            return np.full(self.segment, self.blank, self.dtype)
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
        # The decoder converts to RGB only if the colours are subsampled.
        if self.is_aperio_ycbcr and data.startswith(_J2K) and data[_SECOND_STEP] == 1:
            tint = ((segment[..., 1:] - 128.0) @ _CHROMA_TO_RGB).round()
            segment = (segment[..., :1] + tint).clip(0, 255).astype(np.uint8)
        return segment[None]

    def _check(self, pages: list[_Page], sizes: dict[Path, int]) -> None:
        """Reject a file that lacks tiles, before the work begins."""
        nbytes = prod(map(min, self.segment, self.shape[-5:])) * self.dtype.itemsize
        for page in pages:
            if min(len(page.offsets), len(page.lengths)) < prod(self.counts):
                self.reject_size()
            if nbytes > max(64 * MIB, _BEST_RATIO * int(page.lengths.max())):
                self.reject_size()
            if (page.offsets + page.lengths).max() > sizes[page.path]:
                raise EOFError("the file ends before its last tile")
        if prod(self.shape) != prod(self.image_shape):
            self.reject_size()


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
def _parsed(path: Path) -> Iterator[Any]:
    """Yield the open file. tifffile only logs a broken chain of pages, and goes on."""
    tifffile, log = library("tifffile", "tiff", path), logging.getLogger("tifffile")
    errors, thread = list[str](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_damage = record.thread == thread and any(words in text for words in _DAMAGE)
        errors.extend([text.rpartition("> ")[2]] if is_damage else [])
        return not is_damage and "GDAL_NODATA" not in text  # rasterio reads that tag.

    log.addFilter(note)
    try:
        with tifffile.TiffFile(path) as file:
            # OpenSlide finds a slide's levels itself, also where tifffile cannot.
            if not file.pages or not (needs_openslide(file) or file.series) or errors:
                raise ValueError(errors[0] if errors else "it holds no image")
            yield file
    finally:
        log.removeFilter(note)
