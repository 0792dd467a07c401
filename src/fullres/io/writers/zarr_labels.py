"""Adds a label image to an OME-Zarr that exists, on the levels of its scan."""

from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UsageError
from ...ir.box import Shape
from .. import ngff
from ..geometry import Geometry
from ..libraries import blaming, library
from ..readers.zarr_arrays import METADATA
from .axes import NamedImage
from .feeding import feed
from .ome_zarr import OmeZarrWriter
from .pyramid import Pyramid, PyramidLevel
from .target import check_target, check_writable

_SHRINKS = 100


def scan_of(path: Path) -> Path | None:
    """Return the Zarr in whose folder of labels `path` lies."""
    scan = path.parent.parent
    is_zarr = any((scan / name).is_file() for name in METADATA)
    return scan if path.parent.name == "labels" and is_zarr else None


def add_labels(
    path: Path, scan: Path, image: NamedImage, dtype: np.dtype[Any], where: Geometry
) -> None:
    if dtype.kind not in "biu":
        raise UsageError(
            f"Cannot write {path}: labels are whole numbers, but these are {dtype}. Convert them "
            "with .int(), or write them to an .ome.zarr of their own."
        )
    zarr, folder = library("zarr", "zarr", path), path.parent
    with blaming(scan):
        group = zarr.open_group(scan, mode="r")
        scale = (ngff.attributes(group).get("multiscales") or [{"datasets": []}])[0]
        shapes = [group[each["path"]].shape for each in scale["datasets"]]
        frames = ngff.frames(scale, shapes) if shapes else []
    if not frames:
        raise UsageError(f"Cannot write {path}: {scan} is no OME-Zarr image with named axes.")
    axes, version = "".join(frames[0]), group.metadata.zarr_format
    lengths = zip(image.letters.replace("S", "C"), image.tensor.shape)
    if any(letter not in axes and n > 1 for letter, n in lengths):
        raise UsageError(
            f"Cannot write {path}: it has the axes {image.letters!r}, but its scan only {axes!r}."
        )
    tensor, dtype = (
        image.arranged(axes, axes).tensor,
        np.dtype("u1") if dtype.kind == "b" else dtype,
    )
    pyramid = Pyramid(_levels(tuple(tensor.shape), shapes, frames), dtype, axes, where, True)
    label = {"source": {"image": "../../"}} | ({"version": "0.4"} if version == 2 else {})
    writer = partial(
        OmeZarrWriter, zarr, path.name, {"image-label": label}, pyramid, zarr_format=version
    )
    is_new = not folder.exists()
    check_writable(path, [scan] if is_new else [folder, *filter(Path.is_file, folder.iterdir())])
    try:
        with blaming(path, "write"):
            folder.mkdir(exist_ok=True)
        check_target(path, pyramid.nbytes, _SHRINKS)
        feed(path, tensor, dtype, pyramid.chunks, writer, pyramid)
    finally:
        if is_new:
            with suppress(OSError):  # It stays if it holds anything.
                folder.rmdir()
    with blaming(path, "write"):
        _list(zarr, path, version)
        if group.metadata.consolidated_metadata is not None:  # Readers trust that summary.
            zarr.consolidate_metadata(scan, zarr_format=version)


def _levels(shape: Shape, shapes: list[Shape], frames: list[ngff.Frame]) -> list[PyramidLevel]:
    """Return levels that shrink as those of the scan do."""
    levels, full = [], list(frames[0].values())
    for lengths, frame in zip(shapes, frames):
        pairs = list(zip(frame.values(), full))
        factors = tuple([axis.scale / first.scale for axis, first in pairs])
        shifts = tuple([(a.translation - first.translation) / first.scale for a, first in pairs])
        sizes = zip(shape, shapes[0], lengths, factors)
        own = tuple(
            [there if n == whole else ceil(n / factor) for n, whole, there, factor in sizes]
        )
        levels.append(PyramidLevel(own, factors, shifts))
    return levels


def _list(zarr: Any, path: Path, version: int) -> None:
    """Add the labels' name to the list by which viewers find them."""
    labels = zarr.open_group(path.parent, mode="a", zarr_format=version, use_consolidated=False)
    names = {"labels": list(dict.fromkeys([*ngff.attributes(labels).get("labels", ()), path.name]))}
    ome = {"version": "0.5"} | labels.attrs.get("ome", {}) | names
    labels.attrs.update(names if version == 2 else {"ome": ome})
