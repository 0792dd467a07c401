"""Zarr 2 and 3, and the pyramids of OME-NGFF."""

import time
from itertools import product
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..errors import UsageError
from ..ir.box import Box, ceil_div, slices
from .source import ImageSource, choose_level, library

METADATA = "zarr.json", ".zarray", ".zgroup"
COMPLETE = "fullres_complete"  # An attribute of arrays that `imwrite` wrote, which lack no chunk.


def open_zarr(path: Path, level: int) -> ImageSource:
    zarr = library("zarr", "zarr", path)
    item = zarr.open(zarr.storage.ZipStore(path) if path.is_file() else path, mode="r")
    while isinstance(item, zarr.Group):
        attributes = item.attrs.get("ome", item.attrs)
        if scales := attributes.get("multiscales"):
            levels = scales[0]["datasets"]
            return ZarrSource(item[levels[choose_level(path, level, len(levels))]["path"]])
        names = ["0"] if "bioformats2raw.layout" in attributes else sorted(item.keys())
        if len(names) != 1:
            choice = (
                f" Name one as in {path / names[0]}. It has: {', '.join(names[:20])}"
                if names
                else ""
            )
            raise UsageError(f"{path} holds {len(names)} arrays or groups.{choice}")
        item = item[names[0]]
    choose_level(path, level, 1)
    return ZarrSource(item)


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
                self.refuse_change()
            if nearest != file:
                if self.array.attrs.get(COMPLETE):
                    raise ValueError(f"the chunk {file.relative_to(self.folder)} is missing")
                self.warn_of_gap(self.array.fill_value)
