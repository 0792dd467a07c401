"""Writes a pyramidal OME-TIFF, whose tiles may come in any order.

tifffile lays out the file with empty tiles. Each tile is then appended, and the tags that say
where the tiles lie are filled in at the end.
"""

import threading
import zlib
from itertools import repeat
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.box import Box, Shape, ceil_div, extent, slices, whole
from .pyramid import Pyramid

_MICROMETRES_PER_CENTIMETRE = 1e4


class OmeTiffWriter:
    def __init__(self, tifffile: Any, path: Path, pyramid: Pyramid, name: str) -> None:
        self.tifffile, self.path, self.pyramid = tifffile, path, pyramid
        self._chunks = pyramid.chunks
        counts = [tuple(map(ceil_div, shape, self._chunks)) for shape in pyramid.levels]
        self._places = [np.zeros((*each, 2), np.int64) for each in counts]  # offset and length
        self._lay_out(counts, name)
        self._file, self._lock = open(path, "r+b"), threading.Lock()  # noqa: SIM115

    def write(self, box: Box, values: NDArray[Any], level: int = 0) -> None:
        tile = np.zeros(self._chunks, self.pyramid.dtype)
        tile[slices(whole(values.shape))] = values
        data = zlib.compress(tile.data, 1)
        with self._lock:
            self._place(level, box)[:] = self._file.seek(0, 2), len(data)
            self._file.write(data)

    def read(self, level: int, box: Box) -> NDArray[Any]:
        with self._lock:
            offset, length = self._place(level, box)
            self._file.seek(offset)
            data = self._file.read(length)
        tile = np.frombuffer(zlib.decompress(data), self.pyramid.dtype).reshape(self._chunks)
        return tile[slices(whole(extent(box)))]

    def finish(self) -> None:
        self._file.close()
        with self.tifffile.TiffFile(self.path, mode="r+b", is_ome=False) as file:
            pages = list(file.pages)
            for level, places in enumerate(self._places):
                for page, tiles in zip(pages, places.reshape(len(pages), -1, 2), strict=True):
                    tags = (page.pages[level - 1] if level else page).tags
                    tags["TileOffsets"].overwrite(tiles[:, 0].tolist(), dtype="Q")
                    tags["TileByteCounts"].overwrite(tiles[:, 1].tolist(), dtype="Q")

    def close(self) -> None:
        self._file.close()

    def _place(self, level: int, box: Box) -> NDArray[np.int64]:
        return self._places[level][tuple([lo // n for (lo, _), n in zip(box, self._chunks)])]

    def _lay_out(self, counts: list[Shape], name: str) -> None:
        pyramid, sizes = self.pyramid, self.pyramid.pixel_size
        axes = pyramid.axes
        metadata: dict[str, Any] = {"axes": axes, "Name": name}
        for axis, size in sizes.items():
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": "µm"}
        with self.tifffile.TiffWriter(self.path, bigtiff=True, ome=True) as writer:
            for level, shape in enumerate(pyramid.levels):
                first: dict[str, Any] = {"subifds": len(counts) - 1 or None, "metadata": metadata}
                options = {"subfiletype": 1, "metadata": None} if level else first
                if sizes:
                    per_centimetre = [
                        _MICROMETRES_PER_CENTIMETRE / sizes[a] / 2**level for a in "XY"
                    ]
                    options |= {"resolution": per_centimetre, "resolutionunit": "CENTIMETER"}
                writer.write(
                    repeat(b"", prod(counts[level])), shape=shape, dtype=pyramid.dtype,
                    tile=[n for n, axis in zip(self._chunks, axes) if axis in "YX"],
                    compression="zlib", photometric="rgb" if pyramid.is_rgb else "minisblack",
                    planarconfig="contig" if axes[-1] == "S" and shape[-1] > 1 else None, **options,
                )  # fmt: skip
