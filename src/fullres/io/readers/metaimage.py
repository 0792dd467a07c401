"""ITK's MetaImage volumes (`.mha` and `.mhd`), through SimpleITK, with their axes in its order."""

import sys
from math import prod
from pathlib import Path

import numpy as np

from ...memory.raw_file import RawArray
from ..geometry import LPS_TO_RAS, Geometry
from ..libraries import library
from .arrays import ArraySource
from .raw import RawSource
from .source import ImageSource


def open_metaimage(path: Path) -> ImageSource:
    """Open the pixels where they lie, since SimpleITK reads no box of a compressed file."""
    itk = library("SimpleITK", "metaimage", path)
    reader = itk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    rank, colours = reader.GetDimension(), reader.GetNumberOfComponents()
    shape = (*reader.GetSize()[::-1], *[colours] * (colours > 1))
    dtype = itk.GetArrayFromImage(itk.Image([1, 1], reader.GetPixelID())).dtype
    source = _stored(path, shape, dtype) or ArraySource(itk.GetArrayFromImage(reader.Execute()))
    source.axes = "QTZYX"[-rank:] + "S" * (colours > 1)
    affine, n = np.eye(4), min(rank, 3)
    affine[:n, :n] = (np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing())[:n, :n]
    affine[:n, 3] = reader.GetOrigin()[:n]
    source.geometry = Geometry.of_affine(LPS_TO_RAS @ affine, "mm")
    return source


def _stored(path: Path, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> ImageSource | None:
    """Return the pixels if they are one binary block, after the header or in a file beside it."""
    fields = dict[str, str]()
    with open(path, "rb") as file:
        while "ElementDataFile" not in fields and (line := file.readline()):
            name, _, value = line.decode(sys.getfilesystemencoding(), "replace").partition("=")
            fields[name.strip()] = value.strip()
        start = file.tell()

    def says(name: str, default: str = "False") -> bool:
        return fields.get(name, default).startswith(("T", "t", "1"))

    if fields["ElementDataFile"].upper() != "LOCAL":
        path, start = path.parent / fields["ElementDataFile"], 0
    if not path.is_file() or not says("BinaryData", "True"):
        return None
    is_big = says("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False"))
    dtype, skip = dtype.newbyteorder(">" if is_big else "<"), int(fields.get("HeaderSize", 0))
    start = skip if skip > 0 else start
    if says("CompressedData"):
        return RawSource(path, shape, RawArray.dense(0, shape, dtype), "zlib", start)
    if skip < 0:
        start = max(0, path.stat().st_size - prod(shape) * dtype.itemsize)
    return RawSource(path, shape, RawArray.dense(start, shape, dtype))
