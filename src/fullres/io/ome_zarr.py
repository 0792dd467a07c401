"""Writes OME-Zarr, as version 0.4 of OME-NGFF on Zarr 2, which the most viewers open."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..ir.box import Box, slices
from .pyramid import Pyramid
from .zarr_arrays import COMPLETE

_KINDS = {"t": "time", "c": "channel"}


class OmeZarrWriter:
    def __init__(self, zarr: Any, path: Path, pyramid: Pyramid, name: str) -> None:
        group, sizes = zarr.open_group(path, mode="w", zarr_format=2), pyramid.pixel_size
        self._levels = [
            group.create_array(
                str(level), shape=shape, dtype=pyramid.dtype, fill_value=0,
                chunks=tuple(map(min, shape, pyramid.chunks)), attributes={COMPLETE: True},
                chunk_key_encoding={"name": "v2", "separator": "/"},
                config={"write_empty_chunks": True},
            )
            for level, shape in enumerate(pyramid.levels)
        ]  # fmt: skip
        axes = [
            {"name": letter, "type": _KINDS.get(letter, "space")}
            | ({"unit": "micrometer"} if letter.upper() in sizes else {})
            for letter in pyramid.axes.replace("S", "C").lower()
        ]
        datasets = []
        for level in range(len(self._levels)):
            scale = [sizes.get(a, 1.0) * (2**level if a in "YX" else 1) for a in pyramid.axes]
            transforms = [{"type": "scale", "scale": scale}]
            datasets.append({"path": str(level), "coordinateTransformations": transforms})
        multiscale = {"version": "0.4", "name": name, "axes": axes, "datasets": datasets}
        group.attrs["multiscales"] = [multiscale]

    def write(self, box: Box, values: NDArray[Any], level: int = 0) -> None:
        self._levels[level][slices(box)] = values

    def read(self, level: int, box: Box) -> NDArray[Any]:
        return self._levels[level][slices(box)]

    def finish(self) -> None:
        """Do nothing, since each chunk is a file of its own."""

    close = finish
