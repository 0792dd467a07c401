"""DICOM files and series, through pydicom. Values are rescaled, so a CT has Hounsfield units."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ImageFileError
from ...ir.box import Box, Shape, slices
from ..geometry import LPS_TO_RAS, Geometry
from ..libraries import blaming, library
from .choice import Choice
from .source import ImageSource, PlanesSource

_SAME_PLACE = 0.01  # millimetres
_EVEN = 0.1  # of the step between slices, by which one may lie off its place in the grid
_TIME = "TemporalPositionIdentifier", "EchoNumbers", "AcquisitionNumber", "InstanceNumber"
_RESCALING = "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"


class _DicomFrame(NamedTuple):
    path: Path
    frame: int | None  # in a file with several
    position: NDArray[np.float64] | None
    rescaling: Any  # a dataset with only that


def open_dicom(path: Path, files: Sequence[Path], choice: Choice) -> ImageSource:
    """Open one of the series in `files`, which are the file at `path` or those in that folder."""
    pydicom, groups = library("pydicom", "dicom", path), list[dict[Path, Any]]()
    seen = set[tuple[str, str]]()
    for file in files:
        with blaming(file):
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            if "Rows" not in header and "SOPClassUID" not in header and not _is_index(header):
                raise ValueError("it has no DICOM header")
        identity = (
            header.get("SOPInstanceUID") or str(file),
            str(header.get("ImagePositionPatient")),
        )
        if "Rows" in header and identity not in seen:  # A copy of a slice is left out.
            seen.add(identity)
            group = next((each for each in groups if _continues(header, each)), None)
            groups.append({file: header}) if group is None else group.update({file: header})
    groups.sort(key=lambda group: int(_first(group).get("SeriesNumber") or 0))
    names = [_name(_first(group)) for group in groups]
    is_scout = ["LOCALIZER" in (_first(group).get("ImageType") or ()) for group in groups]
    source = DicomSource(path, groups[choice.image_of(path, names, is_scout)])
    source.series = names
    return source


class DicomSource(PlanesSource):
    """The files of a series are sorted along its normal, and one file's frames keep their order."""

    def __init__(self, path: Path, headers: dict[Path, Any]) -> None:
        header = _first(headers)
        self.slices = [each for item in headers.items() for each in _slices(*item)]
        directions = _directions(header)
        if _frames(header) > 1 or path.is_file():
            self.stack, letters = (len(self.slices),) * (len(self.slices) > 1), _frame_axis(header)
        else:
            self.stack, letters = self._sort(path, headers, directions)
        sample = _pixels(self.slices[0])
        rescale = library("pydicom.pixels", "dicom", path).apply_modality_lut
        dtypes = {rescale(np.zeros(1, sample.dtype), each.rescaling).dtype for each in self.slices}
        shape, chunks = (*self.stack, *sample.shape), (*[1] * len(self.stack), *sample.shape)
        super().__init__(path, shape, np.result_type(*dtypes), chunks, list(headers))
        self.axes = letters[: len(self.stack)] + "YXS"[: sample.ndim]
        depth = self.stack[-1] if "Z" in self.axes else 1
        self.geometry = _geometry(path, header, directions, self.slices[:depth])

    def files_of(self, box: Box) -> Iterable[Path]:
        return {self.slices[number].path for number in self.planes(box)}

    def decode_plane(self, number: int, box: Box) -> NDArray[Any]:
        each = self.slices[number]
        rescale = library("pydicom.pixels", "dicom", each.path).apply_modality_lut
        return rescale(_pixels(each)[slices(box)], each.rescaling)

    def _sort(self, path: Path, headers: dict[Path, Any], directions: Any) -> tuple[Shape, str]:
        """Put the slices in order. Several at each position are time points, or echoes."""
        self.slices.sort(key=lambda each: [_number(headers[each.path], name) for name in _TIME])
        if directions is None or any(each.position is None for each in self.slices):
            return (len(self.slices),), "I"
        depths = np.array([each.position for each in self.slices]) @ directions[:, 2]
        order = np.argsort(depths)
        places = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE) + 1)
        if len(counts := {len(place) for place in places}) > 1:
            raise ImageFileError(
                f"Cannot read {path}: its series has from {min(counts)} to {max(counts)} slices at "
                "one position, so it is no volume. Some may be missing, or be of another scan."
            )
        table = np.sort(places).T
        self.slices = [self.slices[number] for number in table.ravel()]
        return (table.shape, "TZ") if len(table) > 1 else (table.shape[1:], "Z")


def _pixels(each: _DicomFrame) -> NDArray[Any]:
    pydicom = library("pydicom", "dicom", each.path)
    with blaming(each.path):
        data = pydicom.dcmread(each.path, force=True, stop_before_pixels=each.frame is not None)
        if "TransferSyntaxUID" not in data.file_meta:  # Files from before 1993 have no preamble.
            data.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        syntax = data.file_meta.TransferSyntaxUID
        if not (decoder := pydicom.pixels.get_decoder(syntax)).is_available:
            needed = "; ".join(decoder.missing_dependencies)
            raise NotImplementedError(f"its {syntax.name} needs one of these packages: {needed}")
        if each.frame is None:
            return data.pixel_array
        whole = pydicom.dcmread(each.path) if syntax.is_deflated else each.path
        return pydicom.pixels.pixel_array(whole, index=each.frame)


def _slices(path: Path, header: Any) -> Iterable[_DicomFrame]:
    count, offsets = _frames(header), header.get("GridFrameOffsetVector")
    for frame in range(count):
        place = _holder(header, frame, "PlanePositionSequence").get("ImagePositionPatient")
        position = np.array(place, float) if place else None
        if offsets and position is not None and (directions := _directions(header)) is not None:
            position += directions[:, 2] * (offsets[frame] - offsets[0])  # a dose of radiation
        holder = _holder(header, frame, "PixelValueTransformationSequence")
        rescaling = library("pydicom", "dicom", path).Dataset()
        for name in _RESCALING:
            if holder.get(name) is not None:
                rescaling.add(holder[name])
        rescaling.set_original_encoding(*header.original_encoding)
        yield _DicomFrame(path, frame if count > 1 else None, position, rescaling)


def _geometry(path: Path, header: Any, directions: Any, stack: list[_DicomFrame]) -> Geometry:
    measures = _holder(header, 0, "PixelMeasuresSequence")
    spacing = measures.get("PixelSpacing") or header.get("ImagerPixelSpacing") or (0, 0)
    sizes = dict(zip("YX", map(float, spacing)))
    if directions is None or not all(spacing) or any(each.position is None for each in stack):
        return Geometry.of_sizes(sizes, "mm")
    positions, affine = np.array([each.position for each in stack]), np.eye(4)
    affine[:3, :3] = directions * [sizes["X"], sizes["Y"], _number(measures, "SliceThickness") or 1]
    affine[:3, 3] = positions[0]
    if len(stack) > 1:  # A tilted gantry makes this step differ from the normal.
        step = affine[:3, 2] = (positions[-1] - positions[0]) / (len(stack) - 1)
        off = positions - np.linspace(positions[0], positions[-1], len(stack))
        if np.linalg.norm(off, axis=1).max() >= _EVEN * np.linalg.norm(step):
            gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
            warnings.warn(
                f"fullres: the slices of {path} are {gaps.min():.3g} to {gaps.max():.3g} mm apart, "
                "so the volume is not to scale and has no affine. Some may be missing.",
                stacklevel=2,
            )
            return Geometry.of_sizes(sizes, "mm", is_uneven=True)
    return Geometry.of_affine(LPS_TO_RAS @ affine, "mm")


def _holder(header: Any, frame: int, sequence: str) -> Any:
    """Return the dataset with a frame's attributes, which enhanced files keep in sequences."""
    own = header.get("PerFrameFunctionalGroupsSequence") or []
    for group in [*own[frame : frame + 1], *(header.get("SharedFunctionalGroupsSequence") or [])]:
        if group.get(sequence):
            return group.get(sequence)[0]
    return header


def _directions(header: Any) -> NDArray[np.float64] | None:
    """Return the directions of a row, a column and the normal, as a matrix's columns."""
    cosines = _holder(header, 0, "PlaneOrientationSequence").get("ImageOrientationPatient")
    if not cosines:
        return None
    x, y = np.array(cosines, float).reshape(2, 3)
    return np.stack([x, y, np.cross(x, y)], 1)


def _continues(header: Any, group: dict[Path, Any]) -> bool:
    first, names = _first(group), ("SeriesInstanceUID", "Rows", "Columns", "SamplesPerPixel")
    if any(header.get(name) != first.get(name) for name in names):
        return False
    own, theirs = _directions(header), _directions(first)
    is_parallel = own is theirs if own is None or theirs is None else abs(own - theirs).max() < 0.01
    return bool(is_parallel) and _frames(header) == _frames(first) == 1


def _frame_axis(header: Any) -> str:
    if "FrameTime" in header or "FrameTimeVector" in header:
        return "T"
    is_placed = "ImagePositionPatient" in _holder(header, 0, "PlanePositionSequence")
    return "Z" if is_placed else "I"


def _frames(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _number(header: Any, name: str) -> float:
    return float(np.ravel(header.get(name) or 0)[0])


def _name(header: Any) -> str:
    return str(header.get("SeriesDescription") or header.get("SeriesNumber") or 0)


def _first(group: dict[Path, Any]) -> Any:
    return next(iter(group.values()))


def _is_index(header: Any) -> bool:
    return "DirectoryRecordSequence" in header
