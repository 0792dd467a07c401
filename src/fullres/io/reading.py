"""`fullres.imread`, which tells formats apart and makes a lazy tensor of each."""

import os
import sys
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..compat import loaders
from ..dispatch import standby
from ..dispatch.file_tensor import FileTensor, read_whole
from ..errors import ImageFileError, MissingFileError, UsageError
from ..ir.box import dense_strides
from ..ir.node import Node
from ..memory.file_data import FileData
from ..ops.primitives.movement import permute, reshape
from ..sizes import MIB
from .arrays import ArraySource
from .hdf5 import Hdf5Source, open_hdf5
from .nifti import NiftiSource
from .npy import open_memmap, open_npy
from .pictures import open_picture
from .slides import SlideSource
from .source import ImageSource, blaming, choose_level
from .tiff import open_tiff
from .zarr_arrays import METADATA, ZarrSource, open_zarr

_SMALL = 16 * MIB  # Outside a budget, such an image is simply read.
# Some of these are TIFF inside, but only OpenSlide puts their tiles together as the scanner meant.
_SLIDES = (".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".scn", ".svslide", ".vms", ".vmu")
_TIFF = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_HDF5 = b"\x89HDF"


def imread(source: "str | os.PathLike[str] | Any", level: int = 0) -> Tensor:
    """Return an image as a tensor whose values stay in the file until a tile needs them.

    The tensor is on the CPU, with the axes and the type that the format's usual reader gives.
    Writing to it does not change the file, and the file must not change while the tensor is used.

    Args:
        source: The path of a TIFF, a slide, a Zarr folder, an HDF5, NIfTI or `.npy` file, or a
            picture such as a PNG. A path may go on inside HDF5 and Zarr: "cells.h5/raw". Or any
            array that can be sliced, such as one of Zarr, h5py or Dask.
        level: The level of a pyramid, from 0 for the full resolution to -1 for the smallest.
    """
    if not isinstance(level, Integral):
        raise UsageError(f"level must be a whole number, such as 0, and not {level!r}.")
    if isinstance(source, (str, bytes, os.PathLike)):
        path = Path(os.fsdecode(source)).expanduser().absolute()
        with blaming(path):
            return _tensor(_open_path(path, int(level)))
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise UsageError(
            f"imread needs a path or an array that can be sliced, not a {type(source).__name__}."
        )
    choose_level(f"The {type(source).__name__} given to imread", int(level), 1)
    if isinstance(source, Tensor):
        return source.detach().to("cpu", copy=True)
    with blaming(f"the {type(source).__name__} given to imread"):
        return _tensor(_open_array(source))


def _open_path(path: Path, level: int) -> ImageSource:
    if not path.exists():
        file = next(filter(Path.exists, path.parents))
        if file.is_file() and _is_hdf5(file):
            return open_hdf5(file, level, path.relative_to(file).as_posix())
        raise MissingFileError(f"Cannot read {path}: there is no such file.")
    name = path.name.lower()
    if any((path / each).is_file() for each in METADATA) or name.endswith(".zarr.zip"):
        return open_zarr(path, level)
    if path.is_dir():
        raise ImageFileError(f"Cannot read {path}: it is a folder, but holds no Zarr array.")
    if name.endswith(_SLIDES):
        return SlideSource(path, level)
    if name.endswith((".nii", ".nii.gz")):
        return NiftiSource(path, level)
    if (magic := _magic(path)) in _TIFF:
        return open_tiff(path, level)
    if magic == b"\x93NUM":
        return open_npy(path, level)
    return open_hdf5(path, level) if _is_hdf5(path) else open_picture(path, level)


def _magic(path: Path, offset: int = 0) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(4)


def _is_hdf5(path: Path) -> bool:
    return _HDF5 in (_magic(path), _magic(path, 512))  # MATLAB puts a header of its own first.


def _open_array(array: Any) -> ImageSource:
    def is_a(module: str, kind: str) -> bool:
        return module in sys.modules and isinstance(array, getattr(sys.modules[module], kind))

    if is_a("h5py", "Dataset"):
        return Hdf5Source(array, keep=True)
    if is_a("zarr", "Array") and hasattr(array, "store_path"):
        return ZarrSource(array)
    if isinstance(array, np.memmap):
        return open_memmap(array) or ArraySource(array)
    return ArraySource(np.array(array) if isinstance(array, np.ndarray) else array)


def _tensor(source: ImageSource) -> Tensor:
    shape, dtype = source.image_shape, torch.from_numpy(np.empty(0, source.dtype)).dtype
    axes = list(range(len(shape)))[:: -1 if source.is_fortran else 1]
    if not prod(shape):
        return torch.empty([shape[axis] for axis in axes], dtype=dtype, device="cpu")
    node = Node(source.shape, dtype)
    node.data = FileData(source)
    node = permute(reshape(node, shape), axes)
    tensor = loaders.lazy_tensor(node, dense_strides(node.shape, axes))
    is_small = node.nbytes <= (standby.TILE if get_worker_info() else _SMALL)
    return read_whole(tensor) if is_small and isinstance(tensor, FileTensor) else tensor
