"""The MRC files of electron microscopy, through mrcfile."""

from pathlib import Path

import numpy as np

from ...memory.raw_file import RawArray
from ..geometry import Geometry
from ..libraries import library
from .raw import RawSource, codec_of
from .source import ImageSource

_IMOD = 1146047817  # Its files say in a flag whether their bytes have a sign.


def open_mrc(path: Path) -> ImageSource:
    mrcfile = library("mrcfile", "mrc", path)
    # Many microscopes write headers that break the standard in small ways.
    with mrcfile.open(path, header_only=True, permissive=True) as file:
        header, voxel = file.header, file.voxel_size
    shape = mrcfile.utils.data_shape_from_header(header)
    dtype = mrcfile.utils.data_dtype_from_header(header)
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, 152)
    if dtype == np.int8 and stamp == _IMOD and not flags & 1:
        dtype = np.dtype(np.uint8)
    layout = RawArray.dense(header.nbytes + int(header.nsymbt), shape, dtype)
    source = RawSource(path, shape, layout, codec_of(path))
    source.axes = "IZYX"[-len(shape) :]
    sizes = np.array(voxel.tolist(), float)
    along = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
    along = along if sorted(along) == [0, 1, 2] else [0, 1, 2]
    if np.isfinite(sizes).all() and sizes[:2].all():
        affine = np.diag([*sizes[:2], sizes[2] or sizes[0], 1])[:, [*along, 3]]
        first, origin = [header[f"n{axis}start"] for axis in "xyz"], header.origin.tolist()
        affine[:3, 3] = origin if any(origin) else affine[:3, :3] @ first
        source.geometry = Geometry.of_affine(affine, "Å")
    return source
