"""`fullres.imread`, which makes a lazy tensor of an image, and `fullres.iminfo`."""

import os
from dataclasses import replace
from math import isfinite, log, prod
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..compat import loaders
from ..dispatch.files import unbounded
from ..dispatch.files.file_tensor import FileTensor, read_whole
from ..errors import UsageError
from ..ir.box import dense_strides
from ..ir.node import Node
from ..memory.file_data import FileData
from ..ops.primitives.movement import permute, reshape
from ..sizes import MIB
from .info import ImageInfo
from .libraries import blaming
from .readers.choice import Choice
from .readers.formats import open_source
from .readers.source import ImageSource

_SMALL = 16 * MIB  # Outside a budget, such an image is simply read.
_NEAR = 1.15  # Scanners' pixels at one magnification differ by less than this factor.


def imread(
    source: "str | os.PathLike[str] | Any",
    level: int = 0,
    *,
    series: int | str | None = None,
    pixel_size: float | None = None,
) -> Tensor:
    """Return an image as a tensor whose values stay in the file until a tile needs them.

    The tensor is on the CPU, with the axes and the type that the format's usual reader gives.
    Writing to it does not change the file, and the file must not change while the tensor is used.

    Args:
        source: The path of an image file, or of a folder that holds Zarr, a DICOM series or
            slices. A path may go on inside HDF5 and Zarr: "cells.h5/raw". Or any array that can
            be sliced, such as one of Zarr, h5py or Dask.
        level: The level of a pyramid, from 0 for the full resolution to -1 for the smallest.
        series: The number or the name of an image, if the file holds several.
        pixel_size: Chooses the level whose pixels have this width, within 15%, in the unit that
            `iminfo` gives. Nothing is resampled.
    """
    choice = _choice(level, series, pixel_size)
    if isinstance(source, Tensor):
        _open(np.empty(0), choice, pixel_size)  # It has one level, and no pixel size.
        return source.detach().to("cpu", copy=True)
    opened = _open(source, choice, pixel_size)
    with blaming(opened.name):
        return _tensor(opened.loaded())


def iminfo(
    source: "str | os.PathLike[str] | Any",
    level: int = 0,
    *,
    series: int | str | None = None,
    pixel_size: float | None = None,
) -> ImageInfo:
    """Describe the image that `imread` gives for the same arguments.

    If the file holds several images and `series` names none, this describes the first.
    """
    choice = replace(_choice(level, series, pixel_size), takes_first=True)
    return describe(_open(source, choice, pixel_size))


def describe(source: ImageSource) -> ImageInfo:
    shape = source.tensor_shape
    levels, series = tuple(source.levels or [shape]), tuple(source.series)
    return ImageInfo(shape, _dtype(source), source.axes, levels, series, source.geometry)


def _choice(level: Any, series: Any, pixel_size: Any) -> Choice:
    if not isinstance(level, Integral):
        raise UsageError(f"level must be a whole number, such as 0, and not {level!r}.")
    if not isinstance(series, (Integral, str, type(None))):
        raise UsageError(f"series must be the number or the name of an image, not {series!r}.")
    if pixel_size is not None:
        if not isinstance(pixel_size, Real) or not isfinite(pixel_size) or pixel_size <= 0:
            raise UsageError(f"pixel_size must be one positive number, not {pixel_size!r}.")
        if level:
            raise UsageError("level and pixel_size both choose a level. Give only one of them.")
    return Choice(int(level), int(series) if isinstance(series, Integral) else series)


def _open(given: Any, choice: Choice, pixel_size: float | None) -> ImageSource:
    source = open_source(given, choice)
    if pixel_size is None:
        return source
    if "X" not in source.geometry.sizes:
        raise UsageError(f"{source.name} does not say how large its pixels are. Give a level.")
    widths = [shape[source.axes.index("X")] for shape in describe(source).levels]
    sizes = [source.geometry.sizes["X"] * widths[0] / width for width in widths]
    level = int(np.argmin([abs(log(size / pixel_size)) for size in sizes]))
    if not 1 / _NEAR <= sizes[level] / pixel_size <= _NEAR:
        listed = ", ".join([f"{size:.4g}" for size in sizes])
        raise UsageError(
            f"{source.name} has no level with pixels of about {pixel_size:g}. Its levels have "
            f"{listed} {source.geometry.unit or 'without a unit'}. Read a finer one and shrink "
            "it, with torch.nn.functional.interpolate for example."
        )
    return open_source(given, replace(choice, level=level)) if level else source


def _dtype(source: ImageSource) -> torch.dtype:
    return getattr(torch, source.dtype.name)


def _tensor(source: ImageSource) -> Tensor:
    if not prod(source.shape):
        return torch.empty(source.tensor_shape, dtype=_dtype(source), device="cpu")
    node = Node(source.shape, _dtype(source))
    node.data = FileData(source)
    node = permute(reshape(node, source.image_shape), source.order)
    tensor = loaders.lazy_tensor(node, dense_strides(node.shape, np.argsort(source.order).tolist()))
    is_small = node.nbytes <= (unbounded.TILE if get_worker_info() else _SMALL)
    return read_whole(tensor) if is_small and isinstance(tensor, FileTensor) else tensor
