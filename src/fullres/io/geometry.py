"""Where an image's pixels lie: their size, and their position in a patient or on a map."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Affine = NDArray[np.float64]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # DICOM and ITK count to the left and the back.
_SPELLINGS = {
    1e-6: "pm picometer",
    1e-4: "å angstrom",
    1e-3: "nm nanometer nanometre",
    1.0: "μm um \\u00b5m micron micrometer micrometre",
    1e3: "mm millimeter millimetre",
    1e4: "cm centimeter centimetre",
    25400.0: "in inch",
    304800.0: "ft foot",
    1e6: "m meter metre",
    1e9: "km kilometer kilometre",
}
_MICROMETRES = {word: size for size, words in _SPELLINGS.items() for word in words.split()}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3, "s": 1.0, "sec": 1.0, "second": 1.0}
_SECONDS |= {"min": 60.0, "minute": 60.0, "h": 3600.0, "hr": 3600.0, "hour": 3600.0}


def micrometres(unit: object) -> float | None:
    """Return the length of a unit as files spell it, or None if it is no length."""
    word = str(unit).strip().casefold()
    return _MICROMETRES.get(word) or _MICROMETRES.get(word.removesuffix("s"))


def seconds(value: Any, unit: object) -> float | None:
    return float(value) * _SECONDS[unit] if value and unit in _SECONDS else None


class ZarrAxis(NamedTuple):
    """An axis of OME-Zarr in the file's own unit, since viewers do not convert between units."""

    description: dict[str, str]
    scale: float = 1.0
    translation: float = 0.0  # of the first pixel's centre

    def resampled(self, factor: float, shift: float) -> "ZarrAxis":
        return ZarrAxis(
            self.description, self.scale * factor, self.translation + self.scale * shift
        )


@dataclass(frozen=True, eq=False)
class Geometry:
    sizes: Mapping[str, float] = field(default_factory=dict)  # by axis, in `unit`
    unit: str | None = None
    interval: float | None = None  # seconds from one time point to the next
    affine: Affine | None = None  # from the indices X, Y and Z to right, anterior and superior
    is_uneven: bool = False  # Its slices have positions, but no affine describes them.
    nifti_forms: Mapping[str, tuple[Affine, int]] = field(default_factory=dict)  # with their codes
    zarr_axes: Mapping[str, ZarrAxis] = field(default_factory=dict)
    crs: Any = None  # These are rasterio's objects.
    transform: Any = None
    control_points: tuple[Any, ...] = ()
    nodata: float | None = None

    @classmethod
    def of_sizes(cls, sizes: Mapping[str, Any], unit: str | None, **others: Any) -> "Geometry":
        """Leave out the sizes by which files say that they have none."""
        known = {a: float(n) for a, n in sizes.items() if n and isfinite(n) and n > 0}
        return cls(known, unit, **others) if {"Y", "X"} <= set(known) else cls(**others)

    @classmethod
    def of_affine(cls, affine: Any, unit: str | None, **others: Any) -> "Geometry":
        sizes = np.linalg.norm(affine[:3, :3], axis=0)
        return cls.of_sizes(dict(zip("XYZ", sizes)), unit, affine=np.array(affine, float), **others)

    @property
    def is_on_a_map(self) -> bool:
        return self.transform is not None or bool(self.control_points)

    def in_micrometres(self) -> dict[str, float]:
        length = micrometres(self.unit)
        return {axis: size * length for axis, size in self.sizes.items()} if length else {}

    def resized(self, before: Mapping[str, int], after: Mapping[str, int]) -> "Geometry":
        """Return the geometry of an image that covers the same extent with other lengths."""
        factors = {axis: before.get(axis, 1) / after.get(axis, 1) for axis in "XYZT"}
        x, y, z, t = factors.values()
        shifts = {axis: (factor - 1) / 2 for axis, factor in factors.items()}
        to_before = np.diag([x, y, z, 1.0])
        to_before[:3, 3] = [shifts[axis] for axis in "XYZ"]  # An affine counts from centres.
        return replace(
            self,
            sizes={axis: size * factors[axis] for axis, size in self.sizes.items()},
            interval=self.interval and self.interval * t,
            affine=None if self.affine is None else self.affine @ to_before,
            nifti_forms={k: (m @ to_before, code) for k, (m, code) in self.nifti_forms.items()},
            zarr_axes={
                axis: each.resampled(factors.get(axis, 1), shifts.get(axis, 0))
                for axis, each in self.zarr_axes.items()
            },
            transform=self.transform and _scaled(self.transform, x, y),
            control_points=tuple(
                type(p)(p.row / y, p.col / x, p.x, p.y, p.z, p.id) for p in self.control_points
            ),
        )


def _scaled(t: Any, x: float, y: float) -> Any:
    return type(t)(t.a * x, t.b * y, t.c, t.d * x, t.e * y, t.f)
