"""NIfTI, Analyze, MGH and MINC volumes, through nibabel.

Each gives what `numpy.asarray(image.dataobj)` does, with the header's scaling applied.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, slices
from ...memory.raw_file import RawArray
from ..geometry import Geometry, seconds
from ..libraries import library
from .raw import RawSource, codec_of
from .source import ImageSource

_UNITS = {1: "m", 3: "µm"}  # by NIfTI's code. All others mean millimetres in practice.
_TIME_UNITS = {8: "s", 16: "ms"}


class NiftiSource(RawSource):
    def __init__(self, path: Path) -> None:
        image = library("nibabel", "nifti", path).load(path, mmap=False)
        proxy, file = image.dataobj, Path(image.file_map["image"].filename)
        if not hasattr(image, "affine"):
            raise NotImplementedError("it holds values on a surface, and no volume")
        rank, colours = len(proxy.shape), len(proxy.dtype.names or ())
        shape = (*proxy.shape[::-1], *[colours] * bool(colours))
        layout = RawArray.dense(proxy.offset, shape, proxy.dtype[0] if colours else proxy.dtype)
        super().__init__(file, shape, layout, codec_of(file))
        self.scaling = np.asarray(proxy.slope), np.asarray(proxy.inter)
        self.dtype = np.dtype(self._scaled(np.zeros(1, self.dtype)).dtype.str)
        axes = "XYZTCQQ"[:rank] + "S" * bool(colours)
        self.permute([*reversed(range(rank)), *range(rank, len(shape))], axes)
        self.geometry = _geometry(image)

    def decode(self, box: Box) -> NDArray[Any]:
        return self._scaled(super().decode(box))

    def _scaled(self, values: NDArray[Any]) -> NDArray[Any]:
        return library("nibabel.volumeutils", "nifti", self.path).apply_read_scaling(
            values, *self.scaling
        )


def _geometry(image: Any) -> Geometry:
    header = image.header
    if not hasattr(header, "get_qform"):
        return Geometry.of_affine(image.affine, "mm")
    forms = {"qform": header.get_qform(coded=True), "sform": header.get_sform(coded=True)}
    forms = {name: (m if code else image.affine, int(code)) for name, (m, code) in forms.items()}
    units = int(header["xyzt_units"])
    interval = seconds(header["pixdim"][4], _TIME_UNITS.get(units & 56))
    unit = _UNITS.get(units & 7, "mm")
    return Geometry.of_affine(image.affine, unit, nifti_forms=forms, interval=interval)


class MincSource(ImageSource):
    """Each slice has a scaling of its own, which nibabel applies."""

    def __init__(self, path: Path) -> None:
        self.path, self._images = path, dict[int, Any]()  # by process
        image = self._image()
        corner = image.dataobj[(slice(1),) * image.ndim]
        super().__init__(path, image.shape, corner.dtype, files=[path])
        self.axes = "QTZYX"[-image.ndim :]
        self.geometry = Geometry.of_affine(image.affine[:, [2, 1, 0, 3]], "mm")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_images": {}}

    def decode(self, box: Box) -> NDArray[Any]:
        return np.array(self._image().dataobj[slices(box)])

    def _image(self) -> Any:
        if os.getpid() not in self._images:
            self._images[os.getpid()] = library("nibabel", "nifti", self.path).load(self.path)
        return self._images[os.getpid()]
