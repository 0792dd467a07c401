"""What a TIFF says about its pages: which are images, which are levels, and the pixel size."""

import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from ..geometry import Geometry, micrometres, seconds

_MINOR = re.compile(r"(thumbnail|label|macro|overview|map)( image)?", re.IGNORECASE)
_APERIO_SIZE = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)")
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_ON_PAPER = 80.0  # micrometres. Programs write 72 to 300 dots an inch when they know no size.


@dataclass
class TiffImage:
    name: str
    is_minor: bool
    levels: list[Any]  # tifffile's series, the largest first


def images_of(file: Any) -> list[TiffImage]:
    """Sort tifffile's series into pyramids. It does that itself only if their steps are even."""
    images: list[TiffImage] = []
    for series in file.series:
        owners = [image for image in images if _is_level_of(series, image.levels[0])]
        if owners and series.kind in ("generic", "shaped", "ome"):
            owners[-1].levels += series.levels
            continue
        key = series.keyframe
        is_minor = bool(key.is_reduced or key.is_mask or _MINOR.fullmatch(series.name or ""))
        images.append(TiffImage(series.name or str(len(images)), is_minor, list(series.levels)))
    for image in images:
        image.levels.sort(key=lambda level: -level.keyframe.imagewidth)
    return images


def _is_level_of(series: Any, full: Any) -> bool:
    small, large = series.keyframe, full.keyframe
    if small.is_subifd:
        is_marked = small.treeindex[0] == large.treeindex[0]
    else:
        is_marked = small.is_reduced or (series.kind == "generic" and small.is_tiled)
    if not is_marked or small.is_mask or series.dtype != full.dtype or series.ndim != full.ndim:
        return False
    others_agree = all(a in "YX" or m == n for a, m, n in zip(full.axes, series.shape, full.shape))
    # Each side may have been rounded up or down.
    skew = abs(small.imagewidth * large.imagelength - small.imagelength * large.imagewidth)
    is_to_scale = skew <= large.imagewidth + large.imagelength
    return others_agree and is_to_scale and small.imagewidth < large.imagewidth


def geometry_of(file: Any, series: Any) -> Geometry:
    """Return the pixel size of a series at its full resolution."""
    key = series.keyframe
    if series.kind == "ome":
        return _of_ome(file, series)
    if file.is_svs:
        found = None if key.index else _APERIO_SIZE.search(key.description)
        size = float(found[1].replace(",", ".")) if found else None
        return Geometry.of_sizes({"Y": size, "X": size}, "µm")
    if series.kind == "lsm" and not key.is_reduced:
        scan = file.lsm_metadata
        return Geometry.of_sizes({a: scan[f"VoxelSize{a}"] * 1e6 for a in "ZYX"}, "µm")
    steps = {axis: key.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "YX"}
    sizes = {axis: length / pixels for axis, (pixels, length) in steps.items() if pixels}
    imagej = file.imagej_metadata or {}
    interval = seconds(imagej.get("finterval"), imagej.get("tunit", "sec"))
    if micrometres(unit := imagej.get("unit")):
        for axis, size in (sizes | {"Z": abs(imagej.get("spacing", 1))}).items():
            sizes[axis] = size * (micrometres(imagej.get(f"{axis.lower()}unit", unit)) or 0)
    else:
        length = micrometres(_RESOLUTION_UNITS.get(key.resolutionunit)) or 0
        sizes = {axis: size * length for axis, size in sizes.items() if size * length < _ON_PAPER}
    return Geometry.of_sizes(sizes, "µm", interval=interval)


def _of_ome(file: Any, series: Any) -> Geometry:
    images = ElementTree.fromstring(file.ome_metadata).findall("{*}Image")
    images = [image for image in images if image.find("{*}Pixels/{*}TiffData") is not None]
    number = [each is series for each in file.series].index(True)
    pixels = images[number].find("{*}Pixels") if number < len(images) else None
    if pixels is None:
        return Geometry()
    lengths = {a: micrometres(pixels.get(f"PhysicalSize{a}Unit", "µm")) or 0 for a in "ZYX"}
    sizes = {a: float(pixels.get(f"PhysicalSize{a}", 0)) * lengths[a] for a in "ZYX"}
    interval = seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    return Geometry.of_sizes(sizes, "µm", interval=interval)
