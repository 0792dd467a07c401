"""What `fullres.iminfo` returns."""

from dataclasses import dataclass
from typing import Any

import torch

from .geometry import Affine, Geometry


@dataclass(frozen=True, repr=False, eq=False)
class ImageInfo:
    """What a file says about one of its images, at one level. What it does not say is None.

    Attributes:
        shape: That of the tensor from `imread`.
        dtype: Its type.
        axes: A letter for each axis, as in tifffile: T is time, Z depth, C channels, Y rows,
            X columns, and S a pixel's colours or bands. Q and I are axes without a name.
        levels: The shape of each level of the pyramid.
        series: The names of all images in the file.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: str
    levels: tuple[tuple[int, ...], ...]
    series: tuple[str, ...]
    _geometry: Geometry

    @property
    def pixel_size(self) -> tuple[float, ...] | None:
        """The size along Z, Y and X, in the order of `axes`. Z is left out if it has none."""
        sizes = self._geometry.sizes
        return tuple([sizes[axis] for axis in self.axes if axis in sizes]) or None

    @property
    def unit(self) -> str | None:
        """Of `pixel_size` and `affine`: "µm" in microscopy, "mm" in radiology, or a map's own."""
        return self._geometry.unit

    @property
    def affine(self) -> Affine | None:
        """A 4×4 matrix from indices in space, in the order of `axes`, to RAS coordinates."""
        if self._geometry.affine is None:
            return None
        order = dict.fromkeys([axis for axis in self.axes + "XYZ" if axis in "XYZ"])
        return self._geometry.affine[:, [*map("XYZ".index, order), 3]]

    @property
    def crs(self) -> Any:
        """A map's coordinate reference system, as in rasterio."""
        return self._geometry.crs

    @property
    def transform(self) -> Any:
        """From a map's (column, row) to its coordinates, as in rasterio."""
        return self._geometry.transform

    @property
    def nodata(self) -> float | None:
        """The value of a map's missing pixels."""
        return self._geometry.nodata

    def __repr__(self) -> str:
        names = "shape dtype axes levels series pixel_size unit affine crs transform nodata"
        values = {name: getattr(self, name) for name in names.split()}
        known = [f"{name}={value!r}" for name, value in values.items() if value is not None]
        return f"ImageInfo({', '.join(known)})"
