"""Writes OME-Zarr, as version 0.4 of OME-NGFF on Zarr 2, which the most viewers open."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...ir.box import Box, slices
from .. import ngff
from ..geometry import ZarrAxis
from .pyramid import Pyramid


class OmeZarrWriter:
    """`zarr_format=3` gives version 0.5, for labels in a store of that version."""

    def __init__(
        self, zarr: Any, name: str, attributes: dict[str, Any], pyramid: Pyramid, path: Path,
        zarr_format: int = 2,
    ) -> None:  # fmt: skip
        axes = [ngff.axis(letter, pyramid.geometry) for letter in pyramid.axes]
        multiscale = _multiscale(name, axes, pyramid)
        if zarr_format == 2:
            attributes = attributes | {"multiscales": [multiscale | {"version": "0.4"}]}
            options: dict[str, Any] = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
        else:
            attributes = {"ome": attributes | {"version": "0.5", "multiscales": [multiscale]}}
            options = {"dimension_names": [axis.description["name"] for axis in axes]}
        group = zarr.open_group(path, mode="w", zarr_format=zarr_format, attributes=attributes)
        self._levels = [
            group.create_array(
                str(number), shape=level.shape, dtype=pyramid.dtype, fill_value=0,
                chunks=tuple(map(min, level.shape, pyramid.chunks)),
                config={"write_empty_chunks": True}, **options,
            )
            for number, level in enumerate(pyramid.levels)
        ]  # fmt: skip

    def write(self, box: Box, values: NDArray[Any], level: int = 0) -> None:
        self._levels[level][slices(box)] = values

    def read(self, level: int, box: Box) -> NDArray[Any]:
        return self._levels[level][slices(box)]

    def finish(self) -> None:
        """Do nothing, since each chunk is a file of its own."""

    close = finish


def _multiscale(name: str, axes: list[ZarrAxis], pyramid: Pyramid) -> dict[str, Any]:
    datasets = []
    for number, level in enumerate(pyramid.levels):
        frame = list(map(ZarrAxis.resampled, axes, level.factors, level.shifts))
        steps = [{"type": "scale", "scale": [axis.scale for axis in frame]}]
        if any(shifts := [axis.translation for axis in frame]):
            steps.append({"type": "translation", "translation": shifts})
        datasets.append({"path": str(number), "coordinateTransformations": steps})
    method = "nearest" if pyramid.holds_labels else "mean"
    return {
        "name": name,
        "axes": [axis.description for axis in axes],
        "datasets": datasets,
        "type": method,
        "metadata": {"method": method},
    }
