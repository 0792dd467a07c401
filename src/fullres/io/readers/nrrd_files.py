"""NRRD volumes, through pynrrd, with their axes in its order."""

import gzip
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...memory.raw_file import RawArray
from ..geometry import Geometry, micrometres
from ..libraries import library
from .arrays import ArraySource
from .raw import RawSource
from .source import ImageSource

_CODECS = {"raw": None, "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}


def open_nrrd(path: Path) -> ImageSource:
    nrrd = library("nrrd", "nrrd", path)
    with open(path, "rb") as file:
        header, start = nrrd.read_header(file), file.tell()
    fields = {name.replace(" ", ""): value for name, value in header.items()}
    shape, skip = tuple(map(int, header["sizes"][::-1])), fields.get("byteskip", 0)
    codec = _CODECS.get(header["encoding"], "text")
    source: ImageSource
    if codec == "text" or fields.get("lineskip") or (codec and skip) or skip < -1:
        source = ArraySource(nrrd.read(str(path))[0].T)
    else:
        empty = {"dimension": 1, "sizes": np.zeros(1, int), "encoding": "gzip"}
        kind = {name: header[name] for name in ("type", "endian") if name in header}
        dtype = nrrd.read_data(empty | kind, BytesIO(gzip.compress(b""))).dtype
        if "datafile" in fields:
            path, start = path.parent / fields["datafile"], 0
        last = path.stat().st_size - prod(shape) * dtype.itemsize
        offset = 0 if codec else max(0, last) if skip < 0 else start + skip
        source = RawSource(path, shape, RawArray.dense(offset, shape, dtype), codec, start)
        source.length = prod(shape) * dtype.itemsize
    axes = _axes(header)
    source.permute(reversed(range(len(shape))), axes)
    source.geometry = _geometry(header, axes)
    return source


def _axes(header: Any) -> str:
    kinds = header.get("kinds") or ["domain"] * header["dimension"]
    is_space = [kind in ("domain", "space", "???", "none") for kind in kinds]
    if "space directions" in header:
        is_space = [np.isfinite(np.array(row, float)).all() for row in header["space directions"]]
    space, others = iter("XYZ"), iter("C")
    return "".join([
        next(space, "T") if spatial else "T" if kind == "time" else next(others, "Q")
        for kind, spatial in zip(kinds, is_space)
    ])  # fmt: skip


def _geometry(header: Any, axes: str) -> Geometry:
    units = [each for each in header.get("space units", header.get("units", ())) if each]
    unit = units[0] if units and micrometres(units[0]) else "mm"
    unit = "µm" if micrometres(unit) == 1 else unit
    if "space directions" not in header:
        sizes = dict(zip(axes, header.get("spacings", ())))
        return Geometry.of_sizes({axis: sizes.get(axis) for axis in "XYZ"}, unit)
    affine = np.eye(4)
    for axis, direction in zip(axes, header["space directions"]):
        if axis in "XYZ":
            affine[: len(direction[:3]), "XYZ".index(axis)] = direction[:3]
    origin = np.nan_to_num(header.get("space origin", np.zeros(3)))[:3]
    affine[: len(origin), 3] = origin
    space = header.get("space", "").lower()  # As in ITK, any other space is taken for DICOM's.
    is_right = space.startswith(("right", "ras"))
    is_anterior = "anterior" in space or space.startswith(("ras", "las"))
    signs = np.diag([1 if is_right else -1, 1 if is_anterior else -1, 1, 1])
    return Geometry.of_affine(signs @ affine, unit)
