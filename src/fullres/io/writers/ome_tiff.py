"""Writes a pyramidal OME-TIFF, whose tiles may come in any order.

tifffile takes tiles only in order, so it just compresses and makes the OME-XML. This is a BigTIFF:

    header | tiles, as they come | for each plane, from the last: its smaller levels' tags, its own
"""

import struct
import threading
import zlib
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, ceil_div, extent, slices, whole
from .pyramid import Pyramid

_HEADER = b"II+\0\x08\0\0\0"
_ASCII, _SHORT, _LONG, _RATIONAL, _LONG8, _IFD8 = 2, 3, 4, 5, 16, 18  # TIFF's types
_PACKED_AS = {
    _ASCII: "u1",
    _SHORT: "<u2",
    _LONG: "<u4",
    _RATIONAL: "<u4",
    _LONG8: "<u8",
    _IFD8: "<u8",
}
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3, "c": 6}
_DEFLATE, _CENTIMETRE, _MICROMETRES_PER_CENTIMETRE = 8, 3, 1e4


class OmeTiffWriter:
    def __init__(self, tifffile: Any, name: str, pyramid: Pyramid, path: Path) -> None:
        self.pyramid, self._rank = pyramid, pyramid.axes.index("Y")  # of the stack of planes
        self._tile, self._dtype = pyramid.chunks[self._rank :], pyramid.dtype.newbyteorder("<")
        self._deflate = tifffile.TIFF.COMPRESSORS[_DEFLATE]
        self._samples = prod(self._tile[2:])
        self._is_rgb = self._samples in (3, 4)
        self._description = self._ome_xml(tifffile, name)
        grid = (*[1] * self._rank, *self._tile[:2])
        counts = [map(ceil_div, level.shape, grid) for level in pyramid.levels]
        self._places = [np.zeros((*each, 2), np.int64) for each in counts]  # offset and length
        self._file, self._lock = open(path, "w+b"), threading.Lock()  # noqa: SIM115
        self._end = self._file.write(_HEADER + bytes(8))

    def write(self, box: Box, values: NDArray[Any], level: int = 0) -> None:
        stack = values.shape[: self._rank]
        tiles = np.zeros((*stack, *self._tile), self._dtype)
        tiles[slices(whole(values.shape))] = values
        packed = [self._deflate(tile, level=1) for tile in tiles.reshape(prod(stack), -1)]
        with self._lock:
            self._file.seek(self._end)
            places = [(self._append(data), len(data)) for data in packed]
            self._place(level, box)[...] = np.reshape(places, (*stack, 2))

    def read(self, level: int, box: Box) -> NDArray[Any]:
        with self._lock:
            offset, length = self._place(level, box).ravel().tolist()
            self._file.seek(offset)
            data = self._file.read(length)
        tile = np.frombuffer(zlib.decompress(data), self._dtype).reshape(self.pyramid.chunks)
        return tile[slices(whole(extent(box)))]

    def finish(self) -> None:
        self._file.seek(self._end)
        planes, following = prod(self.pyramid.shape[: self._rank]), 0
        shared = [self._level_tags(level) for level in range(len(self._places))]
        places = [each.reshape(planes, -1, 2) for each in self._places]
        for plane in reversed(range(planes)):
            smaller = [0]
            for tags, tiles in reversed(list(zip(shared, places))[1:]):
                smaller.insert(0, self._directory(tags, tiles[plane], smaller[0]))
            own = [self._tag(330, _IFD8, smaller[:-1])] if smaller[0] else []  # SubIFDs
            if plane == 0:
                own.append(self._tag(270, _ASCII, np.frombuffer(self._description, "u1")))
            following = self._directory(shared[0] + own, places[0][plane], following)
        self._file.seek(len(_HEADER))
        self._file.write(struct.pack("<Q", following))
        self._file.close()

    def close(self) -> None:
        self._file.close()

    def _place(self, level: int, box: Box) -> NDArray[np.int64]:
        tile = [lo // n for (lo, _), n in zip(box[self._rank :], self._tile[:2])]
        index: Any = *slices(box[: self._rank]), *tile
        return self._places[level][index]

    def _append(self, data: bytes) -> int:
        """Write at the end of the file, and return where. TIFF's offsets are even."""
        offset = self._end
        self._end += self._file.write(data + bytes(len(data) % 2))
        return offset

    def _tag(self, code: int, kind: int, values: Any) -> tuple[int, bytes]:
        array = np.asarray(values, _PACKED_AS[kind])
        data, count = array.tobytes(), array.size // 2 if kind == _RATIONAL else array.size
        field = data if len(data) <= 8 else struct.pack("<Q", self._append(data))
        return code, struct.pack("<HHQ8s", code, kind, count, field)

    def _directory(self, tags: list[tuple[int, bytes]], tiles: NDArray[Any], following: int) -> int:
        where = [self._tag(324, _LONG8, tiles[:, 0]), self._tag(325, _LONG8, tiles[:, 1])]
        entries = [entry for _, entry in sorted(tags + where)]
        count, link = struct.pack("<Q", len(entries)), struct.pack("<Q", following)
        return self._append(b"".join([count, *entries, link]))

    def _level_tags(self, level: int) -> list[tuple[int, bytes]]:
        height, width = self.pyramid.levels[level].shape[self._rank : self._rank + 2]
        samples, sizes = self._samples, self.pyramid.geometry.in_micrometres()
        tags: list[tuple[int, int, Any]] = [
            (254, _LONG, level > 0),  # NewSubfileType: of reduced resolution
            (256, _LONG, width),
            (257, _LONG, height),
            (258, _SHORT, [8 * self._dtype.itemsize] * samples),  # BitsPerSample
            (259, _SHORT, _DEFLATE),
            (262, _SHORT, 2 if self._is_rgb else 1),  # PhotometricInterpretation
            (277, _SHORT, samples),
            (284, _SHORT, 1),  # PlanarConfiguration: a pixel's samples lie together
            (296, _SHORT, _CENTIMETRE if sizes else 1),  # ResolutionUnit
            (322, _LONG, self._tile[1]),
            (323, _LONG, self._tile[0]),
            (339, _SHORT, [_SAMPLE_FORMATS[self._dtype.kind]] * samples),
        ]
        for code, axis in (282, "X"), (283, "Y"):
            pixels = _MICROMETRES_PER_CENTIMETRE / sizes[axis] / 2**level if sizes else 1
            per = max(1, int(2**31 / max(1, pixels)))
            tags.append((code, _RATIONAL, [min(round(pixels * per), 2**32 - 1), per]))
        if extra := samples - (3 if self._is_rgb else 1):
            tags.append((338, _SHORT, [2 if self._is_rgb else 0] * extra))  # alpha, or just more
        return [self._tag(*tag) for tag in tags]

    def _ome_xml(self, tifffile: Any, name: str) -> bytes:
        axes, shape, where = self.pyramid.axes, self.pyramid.shape, self.pyramid.geometry
        if self._samples == 1:
            axes, shape = axes[: self._rank + 2], shape[: self._rank + 2]
        metadata: dict[str, Any] = {"Name": "".join(filter(str.isprintable, name))}
        for axis, size in where.in_micrometres().items():
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": "µm"}
        if where.interval and "T" in axes:
            metadata |= {"TimeIncrement": where.interval, "TimeIncrementUnit": "s"}
        stored = prod(shape[: self._rank]), 1, 1, *shape[self._rank : self._rank + 2], self._samples
        xml = tifffile.OmeXml(Creator="fullres")
        xml.addimage(self.pyramid.dtype, shape, stored, axes=axes, **metadata)
        return xml.tostring(declaration=True).encode("ascii", "xmlcharrefreplace") + b"\0"
