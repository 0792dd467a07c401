"""GeoTIFF and other images on a map, through rasterio, with their axes in tifffile's order."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import hypot
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box
from ..geometry import Geometry
from ..libraries import library
from .choice import Choice
from .source import ImageSource

_TAGS = 33550, 33922, 34264, 34735, 42112, 42113  # GeoTIFF's, then GDAL's metadata and nodata
_LERC = 34887  # Its streams mask the missing values.
_GEO_JP2 = bytes.fromhex("b14bf8bd083d4b43"), b"gml.root-instance"
_CHUNK = 512  # pixels along each side, at least


def is_a_map(tiff: Any, path: Path) -> bool:
    page = tiff.pages.first
    is_marked = any(tag in page.tags for tag in _TAGS) or page.compression == _LERC
    return tiff.series[0].ndim == page.ndim and (is_marked or has_world_file(path))


def is_a_jpeg2000_map(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    return any(mark in start for mark in _GEO_JP2)


def has_world_file(path: Path) -> bool:
    """Return whether a file beside it, such as `scene.tfw`, puts an image on a map."""
    short = f".{path.suffix[1:2]}{path.suffix[-1:]}w"
    suffixes = short.lower(), short.upper(), ".wld"
    return any(path.with_suffix(suffix).is_file() for suffix in suffixes)


def open_map(path: Path, choice: Choice) -> ImageSource:
    with _opened(path, str(path)) as file:
        places = file.subdatasets or [str(path)]
    names = list(map(str, range(len(places))))
    source = MapSource(path, places[choice.image_of(path, names)], choice)
    source.series = names
    return source


class MapSource(ImageSource):
    """Opens the file anew for each read, since GDAL caches what it decodes until it is closed."""

    def __init__(self, path: Path, place: str, choice: Choice) -> None:
        self.path, self.place, self.level = path, place, 0
        with _opened(path, place) as file:
            sizes, geometry, bands = [file.shape], _geometry(file), file.count
            count, files = len(file.overviews(1)), [Path(each) for each in file.files]
            is_planar = file.tags(ns="IMAGE_STRUCTURE").get("INTERLEAVE") == "BAND"
        for level in range(1, count + 1):
            with _opened(path, place, level) as file:
                sizes.append(file.shape)
        self.level = choice.level_of(path, len(sizes))
        with _opened(path, place, self.level) as file:
            dtype = file.read(1, window=((0, 1), (0, 1))).dtype
            rows, columns = file.block_shapes[0]
        columns *= max(1, _CHUNK // columns)
        rows *= max(1, _CHUNK**2 // (rows * columns))
        axes = "YX" if bands == 1 else "SYX" if is_planar else "YXS"
        lengths = [{"S": bands, "Y": height, "X": width} for height, width in sizes]
        levels = [tuple([each[axis] for axis in axes]) for each in lengths]
        chunks = [{"S": 1 if is_planar else bands, "Y": rows, "X": columns}[axis] for axis in axes]
        files = [each for each in files if each.suffix != ".xml"]  # Viewers add statistics to it.
        super().__init__(path, levels[self.level], dtype, chunks, files)
        self.axes, self.levels = axes, levels
        self.geometry = geometry.resized(lengths[0], lengths[self.level])

    def decode(self, box: Box) -> NDArray[Any]:
        spans = dict(zip(self.axes, box))
        first, last = spans.get("S", (0, 1))
        with _opened(self.path, self.place, self.level) as file:
            values = file.read(range(first + 1, last + 1), window=(spans["Y"], spans["X"]))
        return values[0] if self.axes == "YX" else np.moveaxis(values, 0, self.axes.index("S"))


def _geometry(file: Any) -> Geometry:
    if file.transform.is_identity and not file.crs:
        points, crs = file.gcps
        return Geometry(crs=crs, control_points=tuple(points), nodata=file.nodata)
    t, unit = file.transform, file.crs.units_factor[0] if file.crs else None
    return Geometry.of_sizes(
        {"Y": hypot(t.b, t.e), "X": hypot(t.a, t.d)}, "m" if unit == "metre" else unit,
        crs=file.crs, transform=t, nodata=file.nodata,
    )  # fmt: skip


@contextmanager
def _opened(path: Path, place: str, level: int = 0) -> Iterator[Any]:
    rasterio = library("rasterio", "geotiff", path)
    # A filter that stays, since `catch_warnings` is not safe on the decoders' threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with rasterio.open(place, **{"overview_level": level - 1} if level else {}) as file:
            yield file
    except rasterio.errors.RasterioIOError as error:  # Its own text only points to its cause.
        raise ValueError(str(error.__cause__ or error)) from error
