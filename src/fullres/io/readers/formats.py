"""Tells formats apart, by what a file begins with or else by its name."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import UnidentifiedImageError

from ...errors import ImageFileError, MissingFileError, UsageError
from ..libraries import blaming
from .arrays import ArraySource
from .choice import Choice
from .czi import open_czi
from .dicom import open_dicom
from .folders import open_slices
from .hdf5 import Hdf5Source, open_hdf5
from .metaimage import open_metaimage
from .mrc import open_mrc
from .nifti import MincSource, NiftiSource
from .npy import open_memmap, open_npy
from .nrrd_files import open_nrrd
from .pictures import open_picture
from .slides import open_slide
from .source import ImageSource
from .tiff import open_tiff
from .zarr_arrays import METADATA, ZarrSource, open_zarr

# Formats with one image, by the end of their names before any ".gz" or ".bz2".
_BY_NAME: dict[tuple[str, ...], Callable[[Path], ImageSource]] = {
    (".nii", ".mgh", ".mgz"): NiftiSource,
    (".mnc", ".mnc2"): MincSource,
    (".mha", ".mhd"): open_metaimage,
    (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali"): open_mrc,
}
_SLIDES = ".mrxs", ".svslide", ".vms", ".vmu"
_SLICES = ".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".jp2", ".pgm", ".npy", ".mrc"
_KNOWN = *_SLICES, ".svs", ".scn", ".ndpi", ".bif", ".czi", ".h5", ".hdf5", ".nrrd", ".gif"
_TIFF = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_HDF5 = b"\x89HDF"
_DICOM_SLIDE = b"1.2.840.10008.5.1.4.1.1.77.1.6"


def open_source(given: Any, choice: Choice) -> ImageSource:
    """Open a path or an array. Whatever goes wrong, the error names it."""
    if isinstance(given, (str, bytes, os.PathLike)):
        name: object = Path(os.fsdecode(given)).expanduser().absolute()
    elif all(hasattr(given, each) for each in ("shape", "dtype", "__getitem__")):
        name = f"the {type(given).__name__} given to imread"
    else:
        raise UsageError(
            f"imread needs a path or an array that can be sliced, not a {type(given).__name__}."
        )
    with blaming(name):
        source = _open_path(name, choice) if isinstance(name, Path) else _open_array(given)
    if len(source.series) == 1:
        choice.image_of(name, source.series)
    choice.level_of(name, len(source.levels) or 1)
    return source


def _open_path(path: Path, choice: Choice) -> ImageSource:
    if not path.exists():
        file = next(filter(Path.exists, path.parents))
        if file.is_file() and _is_hdf5(_start(file)):
            return open_hdf5(file, choice, path.relative_to(file).as_posix())
        raise MissingFileError(f"Cannot read {path}: there is no such file.")
    name = path.name.lower()
    if any((path / each).is_file() for each in METADATA) or name.endswith(".zarr.zip"):
        return open_zarr(path, choice)
    if path.is_dir():
        return _open_folder(path, choice)
    start, plain = _start(path), name.removesuffix(".gz").removesuffix(".bz2")
    if _is_dicom(path, start):  # Its preamble may look like a TIFF.
        is_slide = _DICOM_SLIDE in start
        return open_slide(path, choice) if is_slide else open_dicom(path, [path], choice)
    if start.startswith(_TIFF):
        return open_tiff(path, choice)
    for suffixes, opener in _BY_NAME.items():
        if plain.endswith(suffixes):
            return opener(path)
    if plain.endswith((".hdr", ".img")) and _has_both_halves(path):
        return NiftiSource(path)
    if name.endswith(_SLIDES):
        return open_slide(path, choice)
    if start.startswith(b"ZISRAWFILE"):
        return open_czi(path, choice)
    if start.startswith(b"NRRD"):
        return open_nrrd(path)
    if start.startswith(b"\x93NUM"):
        return open_npy(path)
    if _is_hdf5(start):
        return open_hdf5(path, choice)
    try:
        return open_picture(path, choice)
    except UnidentifiedImageError:
        raise ImageFileError(f"Cannot read {path}: {_why_unknown(path, start)}") from None


def _open_folder(folder: Path, choice: Choice) -> ImageSource:
    entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    files = list(filter(Path.is_file, entries))
    if dicoms := [file for file in files if _is_dicom(file, _start(file))]:
        slides = [file for file in dicoms if _DICOM_SLIDE in _start(file)]
        if slides:  # OpenSlide finds the other levels beside any one file.
            return open_slide(max(slides, key=os.path.getsize), choice)
        if any(file.name.upper() != "DICOMDIR" for file in dicoms):
            return open_dicom(folder, dicoms, choice)
    if slices := [file for file in files if file.suffix.lower() in _SLICES]:
        return open_slices(folder, slices, choice, open_source)
    inside = ", ".join([each.name for each in entries if each.is_dir()][:10])
    raise ImageFileError(
        f"Cannot read {folder}: it is a folder, but holds no Zarr, DICOM series or slices."
        + f" Name one of the folders in it: {inside}" * bool(inside)
    )


def _why_unknown(path: Path, start: bytes) -> str:
    if not start:
        return "it is empty."
    if path.suffix.lower() in _KNOWN:
        return f"it does not begin as a {path.suffix} file does. It is damaged, or misnamed."
    return (
        "fullres does not know its format. It reads TIFF, slides, Zarr, HDF5, NIfTI, DICOM, MRC, "
        "NRRD, MetaImage, CZI, .npy and ordinary pictures. For any other, give imread an array "
        "from that format's own library."
    )


def _start(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(1024)


def _is_dicom(path: Path, start: bytes) -> bool:
    return start[128:132] == b"DICM" or path.suffix.lower() in (".dcm", ".ima")


def _is_hdf5(start: bytes) -> bool:
    return _HDF5 in (start[:4], start[512:516])  # MATLAB puts a header of its own first.


def _has_both_halves(path: Path) -> bool:
    """Return whether this is Analyze's pair of files. Other formats have the same suffixes."""
    stem, packing = (path.with_suffix(""), ".gz") if path.suffix == ".gz" else (path, "")
    case = str.upper if stem.suffix.isupper() else str.lower
    header, pixels = (stem.with_suffix(case(each) + packing) for each in (".hdr", ".img"))
    return header.is_file() and pixels.is_file() and not _start(header).startswith(b"ENVI")


def _open_array(array: Any) -> ImageSource:
    def is_a(module: str, kind: str) -> bool:
        return module in sys.modules and isinstance(array, getattr(sys.modules[module], kind))

    if is_a("torch", "Tensor"):
        raise UsageError(
            "A tensor does not know the file that it came from. Give the path of that file, or "
            "what fullres.iminfo returns for it."
        )
    if is_a("h5py", "Dataset"):
        return Hdf5Source(array, keep=True)
    if is_a("zarr", "Array") and hasattr(array, "store_path"):
        return ZarrSource(array)
    if isinstance(array, np.memmap):
        return open_memmap(array) or ArraySource(array)
    return ArraySource(np.array(array) if isinstance(array, np.ndarray) else array)
