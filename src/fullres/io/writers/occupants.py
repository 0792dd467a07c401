"""Finds what lies at a path beside one image, and so would be lost if `imwrite` replaced it."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ...errors import MissingReaderError
from ..libraries import library

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # File managers leave these anywhere.
_ZARR_FILES = {".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json"}
_CHUNK = re.compile(r"(c|\d+)([./]\d+)*")
_LAYOUT = {"multiscales", "version", "image-label", "_ARRAY_DIMENSIONS"}
_PLAIN_TIFFS = {"generic", "uniform", "shaped", "imagej", "ome"}
_IMAGEJ_NOTES = {"ROI", "Overlays", "Info", "Labels", "Properties", "Plot"}


def more_than_an_image(path: Path) -> list[str]:
    """Return words for each thing at `path` that is no part of one image in its name's format."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            is_zarr = suffix not in _READERS
            return list(_in_a_folder(path)) if is_zarr else ["a folder with other files"]
        if not path.is_file():
            return ["something that is no ordinary file"]
        if not path.stat().st_size:
            return []
        return list(_READERS.get(suffix, _in_a_file)(path))
    except MissingReaderError:
        raise
    except Exception as error:
        return [f"something that cannot be read as one image ({str(error).rstrip('.')})"]


def _in_a_file(path: Path) -> Iterator[str]:
    yield "a single file, where a Zarr is a folder"


def _in_npy(path: Path) -> Iterator[str]:
    array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "biufc":
        yield f"a table or text of the type {array.dtype}"
    if array.offset + array.nbytes < path.stat().st_size:
        yield "more data after its first array"


def _in_nifti(path: Path) -> Iterator[str]:
    for extension in library("nibabel", "nifti", path).load(path).header.extensions:
        yield f"a header extension of the kind {extension.get_code()}"


def _in_tiff(path: Path) -> Iterator[str]:
    with library("tifffile", "tiff", path).TiffFile(path) as file:
        first = file.series[0]
        own = {page.offset for level in first.levels for page in level if page is not None}
        # tifffile takes any page of half the size for a level.
        count = len(file.series) + sum([not each.keyframe.is_reduced for each in first.levels[1:]])
        if count > 1 and first.kind in _PLAIN_TIFFS:
            yield f"{count} images"
        elif first.is_multifile:
            yield "a part of an image that goes on in other files"
        elif first.kind not in _PLAIN_TIFFS:
            yield f"a scan in the format {first.kind.upper()}"
        elif first.dataoffset is None and any(page.offset not in own for page in file.pages):
            yield "pages beside its image, such as a mask"
        notes = _IMAGEJ_NOTES & set(file.imagej_metadata or ())
        notes |= {key for each in file.shaped_metadata or () for key in each} - {"shape", "axes"}
        if file.is_ome:
            root = ElementTree.fromstring(file.ome_metadata)
            notes |= {each.tag.rpartition("}")[2] for each in root if len(each)} - {"Image"}
        yield from [f"the metadata {name}" for name in sorted(notes)]
    for suffix in (".ovr", ".msk"):  # GDAL would lay these over the new image.
        if (beside := path.with_name(path.name + suffix)).exists():
            yield f"an image to which {beside.name} belongs"


_READERS = {".npy": _in_npy, ".nii": _in_nifti, ".gz": _in_nifti}
_READERS |= dict.fromkeys((".tif", ".tiff", ".btf", ".tf8"), _in_tiff)


def _in_a_folder(folder: Path) -> Iterator[str]:
    """Allow one Zarr array, or one group of a pyramid's levels."""
    if not any((folder / name).is_file() for name in _ZARR_FILES):
        yield from sorted(set(os.listdir(folder)) - _LITTER)
        return
    is_array, attributes = _zarr_node(folder)
    scales = attributes.get("multiscales", [])
    if len(scales) > 1:
        yield f"{len(scales)} images"
    if attributes.get("image-label", {}).get("properties"):
        yield "the properties of its labels"
    levels = [each["path"] for scale in scales for each in scale["datasets"]]
    arrays = [folder] if is_array else [folder / name for name in levels]
    for each in {folder, *arrays}:
        names = set(_zarr_node(each)[1]) - _LAYOUT
        yield from [f"the attribute {n}" for n in sorted(names) if not n.startswith("fullres_")]
    yield from _strangers(folder, folder, arrays)


def _strangers(folder: Path, root: Path, arrays: list[Path]) -> Iterator[str]:
    """Yield the files and folders that are neither Zarr's metadata nor chunks of `arrays`."""
    array = next(filter(folder.is_relative_to, arrays), None)
    inside = "" if array in (None, folder) else f"{folder.relative_to(array or root).as_posix()}/"
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name in _LITTER or (entry.name in _ZARR_FILES and not inside):
            continue
        if array:
            is_own = bool(_CHUNK.fullmatch(inside + entry.name))
        else:
            is_own = any(each.is_relative_to(entry.path) for each in arrays)
        if not is_own:
            yield Path(entry.path).relative_to(root).as_posix()
        elif entry.is_dir(follow_symlinks=False):
            yield from _strangers(Path(entry.path), root, arrays)


def _zarr_node(folder: Path) -> tuple[bool, dict[str, Any]]:
    """Return whether a folder is an array, and its attributes, with those of OME among them."""
    if (file := folder / "zarr.json").exists():
        node = json.loads(file.read_bytes())
        attributes = node.get("attributes", {})
        return node["node_type"] == "array", attributes.pop("ome", {}) | attributes
    file = folder / ".zattrs"
    return (folder / ".zarray").exists(), json.loads(file.read_bytes()) if file.exists() else {}
