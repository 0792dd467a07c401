"""PNG, JPEG and the other formats that Pillow decodes whole."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from ...ir.box import Box, slices, whole
from ...memory.raw_file import RawArray
from ...sizes import format_size
from ..libraries import library
from .arrays import ArraySource
from .choice import Choice
from .maps import has_world_file, is_a_jpeg2000_map, open_map
from .raw import RawSource
from .source import ImageSource

_OPENING = threading.Lock()


def open_picture(path: Path, choice: Choice) -> ImageSource:
    """Open a picture with Pillow, or with another decoder if Pillow would change its depth."""
    with _opened(path) as picture:
        kind, (width, height), bands = picture.format, picture.size, len(picture.getbands())
        if has_world_file(path) or (kind == "JPEG2000" and is_a_jpeg2000_map(path)):
            return open_map(path, choice)
        if kind == "JPEG2000":
            codecs = library("imagecodecs", "tiff", path)
            return ArraySource(codecs.jpeg2k_decode(path.read_bytes()))
        codec, _, offset, options = (picture.tile or [[None] * 4])[0]
        shape = (height, width, bands)[: 2 + (bands > 1)]
        if codec == "ppm":  # with a largest value other than 255
            dtype = np.dtype("u1" if options[-1] < 256 else ">u2")
            return RawSource(path, shape, RawArray.dense(offset, shape, dtype))
        is_deep = kind == "PNG" and bands > 1 and ";16" in str(options)
        if is_deep:
            shape = (height, width, len(str(options).partition(";")[0]))
        frames = 1 if is_deep or kind == "PSD" else getattr(picture, "n_frames", 1)
        names = list(map(str, range(frames)))  # A phone's JPEG has previews after its picture.
        frame = choice.image_of(path, names, [kind == "MPO" and n > 0 for n in range(frames)])
        if frame:
            return _listing(ArraySource(_values(picture, frame)), names)
        dtype = np.dtype("u2") if is_deep else np.array(Image.new(picture.mode, (1, 1))).dtype
    return _listing(PictureSource(path, shape, dtype, is_deep), names)


def _listing(source: ImageSource, names: list[str]) -> ImageSource:
    source.series = names
    return source


class PictureSource(ImageSource):
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any, is_deep: bool) -> None:
        super().__init__(path, shape, dtype, shape, [path])
        self.path, self.is_deep, self.axes = path, is_deep, "YXS"[: len(shape)]

    def loaded(self) -> ImageSource:
        return ArraySource(self.read(whole(self.shape)))

    def decode(self, box: Box) -> NDArray[Any]:
        nbytes = 3 * int(np.prod(self.shape)) * self.dtype.itemsize  # with the decoder's copies
        if nbytes > psutil.virtual_memory().available:
            raise MemoryError(
                f"its format is decoded whole, and the shape {self.shape} needs "
                f"{format_size(nbytes)} for that. Convert it to a tiled TIFF"
            )
        if self.is_deep:
            values = library("imagecodecs", "tiff", self.path).png_decode(self.path.read_bytes())
            return values[slices(box)]
        with _opened(self.path) as picture:
            return _values(picture, 0)[slices(box)]


def _values(picture: Image.Image, frame: int) -> NDArray[Any]:
    if frame:
        picture.seek(frame)
    picture.load()
    values = np.array(picture)
    return values.view(np.uint8) != 0 if values.dtype == bool else values


def _opened(path: Path) -> Any:
    """Open a picture of any size. Pillow's limit on pixels is below that of many scans."""
    with _OPENING:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
