"""`fullres.imwrite`, which checks what it can before the work begins, and then feeds a writer."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from . import ngff
from .geometry import Geometry
from .info import ImageInfo
from .libraries import library
from .readers.choice import Choice
from .readers.formats import open_source
from .reading import describe
from .writers import zarr_labels
from .writers.axes import NamedImage, name_axes
from .writers.cog import CogWriter, missing_value
from .writers.feeding import feed
from .writers.nifti import NiftiWriter
from .writers.npy import NpyWriter
from .writers.ome_tiff import OmeTiffWriter
from .writers.ome_zarr import OmeZarrWriter
from .writers.pyramid import Pyramid, flat_chunks
from .writers.target import check_target

_TIFF, _NIFTI = (".tif", ".tiff", ".btf", ".tf8"), (".nii", ".nii.gz")
# TIFF and NIfTI lack the types on the left, or their viewers do not show them.
_STORED_AS = {"bool": "uint8", "float16": "float32", "int64": "int32", "uint64": "uint32"}
_LABELS_SHRINK, _OTHERS_SHRINK = 100, 2  # Compression can hardly be expected to do better.


def imwrite(
    path: str | os.PathLike[str],
    tensor: Tensor,
    *,
    like: "str | os.PathLike[str] | ImageInfo | None" = None,
    pixel_size: float | Sequence[float] | None = None,
    axes: str | None = None,
    labels: bool | None = None,
    nodata: float | None = None,
) -> None:
    """Write a tensor to a file. Under a budget it is computed as it goes, and never held whole.

    The file appears only when it is complete, and until then an older one stays as it is. If that
    holds more than one image, or is read-only, it is not replaced.

    Args:
        path: Ends in ".ome.tif" or ".tif" for a pyramidal OME-TIFF, in ".ome.zarr" or ".zarr" for
            OME-Zarr, in ".nii" or ".nii.gz" for NIfTI, or in ".npy". A ".tif" that is like a map
            is a cloud-optimised GeoTIFF. "scan.ome.zarr/labels/nuclei" adds labels to that scan.
        tensor: The image, on any device.
        like: The image that it was made from, as a path or as what `iminfo` returns. The result
            gets its axes and covers its extent, even if it has another number of pixels.
        pixel_size: One number, or one for each of Z, Y and X in the tensor's order. It is in
            micrometres, and for NIfTI in millimetres.
        axes: A letter for each axis: T (time or batch), C, Z, Y, X, or S for colours that come
            last. It is needed where neither `like` nor the shape leaves only one choice.
        labels: Whether the values are classes, which a smaller level must not average. By
            default all whole numbers are, except those of a colour image.
        nodata: The value that marks a GeoTIFF's missing pixels.
    """
    if not isinstance(path, (str, os.PathLike)) or not isinstance(tensor, (Tensor, np.ndarray)):
        given = f"{type(path).__name__}, {type(tensor).__name__}"
        raise UsageError(f"imwrite takes a path and then a tensor, but got ({given}).")
    if labels not in (None, True, False):
        raise UsageError(f"labels must be True or False, not {labels!r}.")
    path = Path(os.path.realpath(os.path.expanduser(path)))
    name, tensor = path.name.lower(), torch.as_tensor(tensor).detach()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
        tensor = tensor.float()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if name.endswith(".npy"):
        if any(each is not None for each in (like, pixel_size, axes, nodata)):
            raise UsageError(f"Cannot write {path}: .npy has no place for axes or a position.")
        check_target(path, tensor.nbytes, 1)
        writer = partial(NpyWriter, shape=tuple(tensor.shape), dtype=dtype)
        return feed(path, tensor, dtype, flat_chunks(tuple(tensor.shape)), writer)
    scan = None if name.endswith((*_TIFF, *_NIFTI)) else zarr_labels.scan_of(path)
    if not scan and not name.endswith((*_TIFF, *_NIFTI, ".zarr")):
        raise UsageError(
            f"Cannot write {path}: its name must end in .ome.tif, .tif, .ome.zarr, .nii.gz or "
            ".npy, or go on from an OME-Zarr that exists, as in scan.ome.zarr/labels/nuclei."
        )
    source = _described(like if like is not None else scan)
    sizes = _pixel_sizes(pixel_size)
    image = name_axes(path, tensor, axes, source, len(sizes) == 3, name.endswith(_NIFTI))
    if scan:
        source = _described(scan)
    where = _geometry(path, image, source, sizes, "mm" if name.endswith(_NIFTI) else "µm")
    is_map = where.is_on_a_map and name.endswith(_TIFF) and not Path(name).stem.endswith(".ome")
    if nodata is not None and not is_map:
        raise UsageError(f"Cannot write {path}: nodata is for a .tif that is like= a map.")
    if scan:
        if sizes or labels is False:
            raise UsageError(f"Cannot write {path}: it holds labels, on the pixels of its scan.")
        return zarr_labels.add_labels(path, scan, image, dtype, where)
    if not name.endswith(".zarr"):
        dtype = np.dtype(_STORED_AS.get(dtype.name, dtype))
    if name.endswith(_NIFTI):
        return _write_nifti(path, image, dtype, where)
    if labels is None:
        labels = dtype.kind in "biu" and not (image.is_rgb and dtype.itemsize <= 2)
    if is_map:
        assert source is not None
        where = replace(where, nodata=missing_value(path, nodata, source, image, dtype, labels))
    _write_pyramid(path, image, dtype, where, labels, is_map)


def _write_nifti(path: Path, image: NamedImage, dtype: np.dtype[Any], where: Geometry) -> None:
    """Write X fastest, as NIfTI does. Channels are its fourth axis, unless time is."""
    if where.is_uneven:
        raise UsageError(
            f"Cannot write {path}: the slices of its source are unevenly spaced, which NIfTI "
            "cannot describe. Find the missing slices, or write it without like=."
        )
    is_deep = "Z" in image.letters or bool(set(image.letters) - set("YX"))
    tensor = image.arranged("CTZYX", needed="Z" * is_deep).tensor
    shape, is_packed = tuple(tensor.shape), path.suffix.lower() == ".gz"
    check_target(path, prod(shape) * dtype.itemsize, 1)
    where = where if "T" in image.letters else replace(where, interval=None)
    writer = partial(NiftiWriter, library("nibabel", "nifti", path), shape, dtype, where, is_packed)
    feed(path, tensor, dtype, flat_chunks(shape), writer)


def _write_pyramid(
    path: Path, image: NamedImage, dtype: np.dtype[Any], where: Geometry, labels: bool,
    is_map: bool,
) -> None:  # fmt: skip
    writer: Any
    if is_map:
        stored = image.as_bands(path)
        writer = partial(CogWriter, library("rasterio", "geotiff", path), image.is_rgb)
    elif path.suffix.lower() == ".zarr":
        stored = image.arranged(ngff.ORDER)
        is_as_given = stored.letters == image.letters or path.name.lower().endswith(".ome.zarr")
        extra = {} if is_as_given else {ngff.WRITTEN_AXES: image.letters}
        writer = partial(OmeZarrWriter, library("zarr", "zarr", path), path.name, extra)
    else:
        stored = image.as_pages()
        writer = partial(OmeTiffWriter, library("tifffile", "tiff", path), path.name)
    shape = tuple(stored.tensor.shape)
    pyramid = Pyramid.halving(shape, dtype, stored.letters, where, labels)
    check_target(path, pyramid.nbytes, _LABELS_SHRINK if labels else _OTHERS_SHRINK)
    smaller = None if is_map else pyramid  # GDAL makes a map's, and leaves out missing values.
    feed(path, stored.tensor, dtype, pyramid.chunks, partial(writer, pyramid), smaller)


def _described(like: Any) -> ImageInfo | None:
    if like is None or isinstance(like, ImageInfo):
        return like
    return describe(open_source(like, Choice()))


def _geometry(
    path: Path, image: NamedImage, source: ImageInfo | None, sizes: list[float], unit: str
) -> Geometry:
    where = Geometry()
    if source is not None:
        before = dict(zip(source.axes, source.shape))
        after = dict(zip(image.letters, image.tensor.shape))
        # An axis that the source does not name has not changed, as far as anyone can tell.
        where = source._geometry.resized(after | before, after)
    if not sizes:
        return where
    if where.affine is not None or where.is_on_a_map:
        raise UsageError(f"Cannot write {path}: like= gives its position, so give no pixel_size.")
    space = [letter for letter in image.letters if letter in "ZYX"[-len(sizes) :]]
    if len(sizes) == 1:
        space = [letter for letter in image.letters if letter in ("ZYX" if unit == "mm" else "YX")]
        sizes = sizes * len(space)
    if len(space) < len(sizes):
        raise UsageError(f"pixel_size has three numbers, but the axes {image.letters!r} have no Z.")
    known = where.in_micrometres() if unit == "µm" else {}
    return Geometry(known | dict(zip(space, sizes)), unit, where.interval)


def _pixel_sizes(pixel_size: Any) -> list[float]:
    if pixel_size is None:
        return []
    try:
        sizes = np.asarray(pixel_size, float).ravel().tolist()
    except (TypeError, ValueError):
        sizes = []
    if not 0 < len(sizes) <= 3 or not all(isfinite(size) and size > 0 for size in sizes):
        raise UsageError(f"pixel_size must be one to three positive numbers, not {pixel_size!r}.")
    return sizes
