"""Writes cloud-optimised GeoTIFF, through rasterio."""

import threading
from math import isnan
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UsageError
from ...ir.box import Box
from ...sizes import MIB
from ..info import ImageInfo
from ..libraries import library
from .axes import NamedImage
from .pyramid import TILE, Pyramid

_CACHE = 32 * MIB  # GDAL would take a twentieth of the machine's memory.


class CogWriter:
    """The format fixes the order of its tiles, so GDAL copies them from a plain file at the end."""

    def __init__(self, rasterio: Any, is_rgb: bool, pyramid: Pyramid, path: Path) -> None:
        self._rasterio, self._path, self._lock = rasterio, path, threading.Lock()
        self._resampling = "nearest" if pyramid.holds_labels else "average"
        where, (bands, height, width) = pyramid.geometry, pyramid.shape
        self._file = rasterio.open(
            path.with_name("plain"), "w", driver="GTiff", width=width, height=height, count=bands,
            dtype=pyramid.dtype, crs=where.crs, transform=where.transform, nodata=where.nodata,
            gcps=where.control_points or None, tiled=True, blockxsize=TILE, blockysize=TILE,
            interleave="band", compress="deflate", zlevel=1, bigtiff="yes",
            photometric="rgb" if is_rgb and bands == 3 else "minisblack",
        )  # fmt: skip

    def write(self, box: Box, values: NDArray[Any]) -> None:
        (first, last), *window = box
        with self._lock, self._rasterio.Env(GDAL_CACHEMAX=_CACHE):
            self._file.write(values, range(first + 1, last + 1), window=tuple(window))

    def finish(self) -> None:
        with self._rasterio.Env(GDAL_CACHEMAX=_CACHE):
            self._file.close()
            library("rasterio.shutil", "geotiff", self._path).copy(
                self._file.name, self._path, driver="COG", compress="deflate", bigtiff="if_safer",
                blocksize=TILE, overview_resampling=self._resampling,
            )  # fmt: skip

    def close(self) -> None:
        self._file.close()


def missing_value(
    path: Path, given: Any, source: ImageInfo, image: NamedImage, dtype: np.dtype[Any], labels: bool
) -> float | None:
    """Return the result's nodata. The source's is kept unless it may be a class or a score."""
    if given is not None:
        if not isinstance(given, Real) or not _holds(dtype, float(given)):
            raise UsageError(f"Cannot write {path}: nodata={given!r} is no value of {dtype}.")
        return float(given)
    if source.nodata is None:
        return None
    lengths = dict(zip(image.letters, image.tensor.shape))
    bands = image.tensor.numel() // (lengths["Y"] * lengths["X"])
    has_its_bands = bands == dict(zip(source.axes, source.shape)).get("S", 1)
    is_alike = image.tensor.dtype == source.dtype and has_its_bands and (bands > 1 or not labels)
    if _holds(dtype, source.nodata) and (is_alike or not 0 <= source.nodata <= 255):
        return source.nodata
    return float("nan") if dtype.kind == "f" else None


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind in "fc":
        return isnan(value) or abs(value) <= float(np.finfo(dtype).max)
    return value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
