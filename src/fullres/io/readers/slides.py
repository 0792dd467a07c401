"""The formats of slide scanners, through OpenSlide."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...ir.box import Box, Shape, chunk_boxes, extent, overlap, relative, slices
from ...sizes import MIB
from ..geometry import Geometry
from ..libraries import library
from .arrays import ArraySource
from .choice import Choice
from .source import ImageSource

_CHUNK = 512  # pixels, at least
_PIECE = 4096  # OpenSlide reads a large region in squares of this side.


def needs_openslide(tiff: Any) -> bool:
    """Return whether only OpenSlide puts this TIFF's tiles together as the scanner meant."""
    page = tiff.pages.first
    is_trestle = page.software.startswith("MedScan")
    is_colour = page.samplesperpixel == 3 and page.dtype == np.uint8
    is_argos = getattr(tiff, "is_avs", False)
    is_scan = tiff.is_ndpi or tiff.is_scn or tiff.is_bif or tiff.is_philips or is_argos
    return is_colour and (is_scan or is_trestle)


def open_slide(path: Path, choice: Choice) -> ImageSource:
    with library("openslide", "openslide", path).OpenSlide(path) as slide:
        names = ["Baseline", *slide.associated_images]
        number = choice.image_of(path, names, [False] + [True] * len(slide.associated_images))
        source: ImageSource
        if number:
            source = ArraySource(np.array(slide.associated_images[names[number]].convert("RGB")))
        else:
            source = SlideSource(path, slide, choice.level_of(path, slide.level_count))
    source.series = names
    return source


class SlideSource(ImageSource):
    """Gives RGB. What the scanner left out has the slide's background colour.

    OpenSlide takes a region's corner in pixels of level 0, and resamples if that is no whole pixel
    of the level. Such a level is read in the squares that OpenSlide itself uses for all of it.
    """

    def __init__(self, path: Path, slide: Any, level: int) -> None:
        self.path, self.level, self._slides = path, level, dict[int, Any]()  # by process
        levels: list[Shape] = [(height, width, 3) for width, height in slide.level_dimensions]
        self.scale, about = slide.level_downsamples[level], slide.properties
        keys = [f"openslide.level[{level}].tile-{side}" for side in ("height", "width")]
        tile = [int(about.get(key, _CHUNK)) for key in keys]
        chunks = [n * max(1, _CHUNK // n) if n <= 8 * _CHUNK else _CHUNK for n in tile]
        chunks = chunks if self.scale.is_integer() else [_PIECE, _PIECE]
        super().__init__(path, levels[level], np.uint8, (*chunks, 3), [path])
        self.axes, self.levels = "YXS", levels
        self.background = f"#{about.get('openslide.background-color', 'ffffff')}"
        sizes = {axis: float(about.get(f"openslide.mpp-{axis.lower()}", 0)) for axis in "YX"}
        full, here = (dict(zip("YX", levels[each])) for each in (0, level))
        self.geometry = Geometry.of_sizes(sizes, "µm").resized(full, here)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_slides": {}}

    def decode(self, box: Box) -> NDArray[Any]:
        pieces = [box] if self.scale.is_integer() else chunk_boxes(self.shape, (_PIECE, _PIECE, 3))
        values = np.empty(extent(box), np.uint8)
        for piece in pieces:
            if min(extent(part := overlap(box, piece))) > 0:
                self._paint(values[slices(relative(part, box))], part, piece)
        return values

    def _paint(self, values: NDArray[Any], part: Box, piece: Box) -> None:
        (top, _), (left, _), _ = piece
        (y0, y1), (x0, x1), _ = relative(part, piece)
        corner = int(left * self.scale), int(top * self.scale)
        region = self._slide().read_region(corner, self.level, (x1, y1))
        for y in range(y0, y1, _CHUNK):  # A strip at a time needs no second copy of the region.
            strip = region.crop((x0, y, x1, min(y + _CHUNK, y1)))
            picture = Image.new("RGB", strip.size, self.background)
            picture.paste(strip, mask=strip)
            values[y - y0 : y - y0 + _CHUNK] = np.asarray(picture)[..., slice(*part[2])]

    def _slide(self) -> Any:
        if os.getpid() not in self._slides:
            openslide = library("openslide", "openslide", self.path)
            slide = self._slides[os.getpid()] = openslide.OpenSlide(self.path)
            slide.set_cache(openslide.OpenSlideCache(MIB))  # fullres keeps the chunks itself.
        return self._slides[os.getpid()]
