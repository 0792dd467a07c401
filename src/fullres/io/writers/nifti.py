"""Writes NIfTI, with a header from nibabel."""

import gzip
import shutil
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, Shape
from ...memory.raw_file import RawArray
from ..geometry import Geometry, micrometres

_LONGEST = 32767  # of an axis in NIfTI-1
_UNITS = {"m": "meter", "µm": "micron", "mm": "mm"}
_SCANNER, _ALIGNED = 1, 2  # what an affine's coordinates are


class NiftiWriter:
    """Chunks come in any order, so a `.nii.gz` is compressed from a plain file at the end."""

    def __init__(
        self, nibabel: Any, shape: Shape, dtype: np.dtype[Any], where: Geometry, is_packed: bool,
        path: Path,
    ) -> None:  # fmt: skip
        header = _header(nibabel, shape[::-1], dtype, where)
        self._packed, self._lock = path if is_packed else None, threading.Lock()
        self._file = open(path.with_name("plain") if is_packed else path, "w+b")  # noqa: SIM115
        header.write_to(self._file)
        self._layout = RawArray.dense(header.get_data_offset(), shape, dtype)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        with self._lock:
            self._layout.write(self._file, box, values)

    def finish(self) -> None:
        if self._packed:
            self._file.seek(0)
            with open(self._packed, "wb") as file, gzip.GzipFile("", "wb", 1, file, 0) as packed:
                shutil.copyfileobj(self._file, packed)
        self._file.close()

    def close(self) -> None:
        self._file.close()


def _header(nibabel: Any, shape: Shape, dtype: np.dtype[Any], where: Geometry) -> Any:
    header = nibabel.Nifti2Header() if max(shape) > _LONGEST else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    unit, forms = where.unit if where.nifti_forms else "mm", where.nifti_forms
    if not forms:
        millimetres = (micrometres(where.unit) or 1e3) / 1e3
        grid = np.diag([*[where.sizes.get(axis, 1 / millimetres) for axis in "XYZ"], 1])
        affine = np.diag([*[millimetres] * 3, 1]) @ (grid if where.affine is None else where.affine)
        directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
        is_square = np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
        code = _ALIGNED if where.affine is None else _SCANNER
        forms = {
            "qform": (affine, code * is_square),
            "sform": (affine, code),
        }  # Only one can shear.
    header.set_qform(*forms["qform"])
    header.set_sform(*forms["sform"])
    header.set_xyzt_units(_UNITS[unit or "mm"], "sec" if where.interval else None)
    header["pixdim"][4] = where.interval or 1
    return header
