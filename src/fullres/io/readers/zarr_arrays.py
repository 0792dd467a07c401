"""Zarr 2 and 3, and the pyramids of OME-NGFF."""

import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...ir.box import Box, ceil_div, slices
from .. import ngff
from ..libraries import library
from .choice import Choice
from .folders import natural_order
from .source import ImageSource, usual_axes

METADATA = "zarr.json", ".zarray", ".zgroup"


def open_zarr(path: Path, choice: Choice) -> ImageSource:
    zarr = library("zarr", "zarr", path)
    store = zarr.storage.ZipStore(path) if path.is_file() else path
    images = list(_images(zarr.open(store, mode="r")))
    names = [item.path or "0" for item, _, _ in images]
    item, scale, _ = images[choice.image_of(path, names, [minor for _, _, minor in images])]
    source = ZarrSource(item) if scale is None else _open_level(path, item, scale, choice)
    source.series = names
    return source


def _images(item: Any, is_minor: bool = False) -> Iterator[tuple[Any, Any, bool]]:
    """Yield each array, and each pyramid's group with its description."""
    if hasattr(item, "shape"):
        yield item, None, is_minor or item.ndim < 2
    elif scales := ngff.attributes(item).get("multiscales"):
        for number, scale in enumerate(scales):  # The first is the specification's default.
            yield item, scale, is_minor or number > 0
        if (labels := item.get("labels")) is not None:
            for name in filter(labels.__contains__, ngff.attributes(labels).get("labels", ())):
                yield from _images(labels[name], True)
    else:
        for _, member in sorted(item.members(), key=lambda each: natural_order(each[0])):
            yield from _images(member, is_minor)


def _open_level(path: Path, group: Any, scale: Any, choice: Choice) -> ImageSource:
    arrays = [group[each["path"]] for each in scale["datasets"]]
    source = ZarrSource(arrays[level := choice.level_of(path, len(arrays))])
    if frames := ngff.frames(scale, [array.shape for array in arrays]):
        source.axes, source.geometry = "".join(frames[level]), ngff.geometry(frames[level])
    if written := group.attrs.get(ngff.WRITTEN_AXES):
        source.permute(map(source.axes.index, written.replace("S", "C")), written)
    source.levels = [tuple([array.shape[axis] for axis in source.order]) for array in arrays]
    return source


class ZarrSource(ImageSource):
    """Zarr takes a missing chunk for a blank one, so in a folder this looks at each one's file."""

    def __init__(self, array: Any) -> None:
        root = getattr(array.store, "root", None)
        self.folder = (root / array.path).absolute() if isinstance(root, Path) else None
        files = [self.folder / name for name in METADATA] if self.folder else []
        name = self.folder or array.store_path
        super().__init__(
            name, array.shape, array.dtype, array.chunks, list(filter(Path.exists, files))
        )
        self.array, self.opened = array, time.time_ns()
        names = getattr(array.metadata, "dimension_names", None)
        self.axes = usual_axes(self.shape, names or array.attrs.get("_ARRAY_DIMENSIONS", ()))

    def decode(self, box: Box) -> NDArray[Any]:
        return self.array[slices(box)]

    def check_unchanged(self, box: Box) -> None:
        super().check_unchanged(box)
        if self.folder is None:
            return
        sizes = self.array.shards or self.array.chunks
        for index in product(*[range(lo // n, ceil_div(hi, n)) for (lo, hi), n in zip(box, sizes)]):
            file = self.folder / self.array.metadata.encode_chunk_key(index)
            # Removing a chunk changes the folder around it.
            nearest = next(filter(Path.exists, (file, *file.parents)))
            if self.opened < nearest.stat().st_mtime_ns <= time.time_ns():
                self.reject_change()
            if nearest != file:
                self.warn_of_gap(self.array.fill_value)
