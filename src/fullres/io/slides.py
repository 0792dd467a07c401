"""The formats of slide scanners, through OpenSlide."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..ir.box import Box
from ..sizes import MIB
from .source import ImageSource, choose_level, library

_CHUNK = 512  # pixels, at least


class SlideSource(ImageSource):
    """Gives RGB. What the scanner left out has the slide's background colour."""

    def __init__(self, path: Path, level: int) -> None:
        self.path, self._slides = path, dict[int, Any]()  # by process
        slide = self._slide()
        self.level = choose_level(path, level, slide.level_count)
        width, height = slide.level_dimensions[self.level]
        keys = [f"openslide.level[{self.level}].tile-{side}" for side in ("height", "width")]
        tile = [int(slide.properties.get(key, _CHUNK)) for key in keys]
        chunks = [n * max(1, _CHUNK // n) if n <= 8 * _CHUNK else _CHUNK for n in tile]
        super().__init__(path, (height, width, 3), np.uint8, (*chunks, 3), [path])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_slides": {}}

    def decode(self, box: Box) -> NDArray[Any]:
        (top, bottom), (left, right), colours = box
        slide = self._slide()
        scale = slide.level_downsamples[self.level]
        corner, size = (round(left * scale), round(top * scale)), (right - left, bottom - top)
        region = slide.read_region(corner, self.level, size)
        colour = slide.properties.get("openslide.background-color", "ffffff")
        picture = Image.new("RGB", size, f"#{colour}")
        picture.paste(region, mask=region)
        return np.asarray(picture)[..., slice(*colours)]

    def _slide(self) -> Any:
        if os.getpid() not in self._slides:
            openslide = library("openslide", "openslide", self.path)
            slide = self._slides[os.getpid()] = openslide.OpenSlide(self.path)
            slide.set_cache(openslide.OpenSlideCache(MIB))  # fullres keeps the chunks itself.
        return self._slides[os.getpid()]
