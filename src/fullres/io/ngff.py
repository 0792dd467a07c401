"""The metadata of OME-Zarr, whose specification is called OME-NGFF."""

from collections.abc import Sequence
from typing import Any

from ..ir.box import Shape
from .geometry import Geometry, ZarrAxis, micrometres, seconds

ORDER = "TCZYX"
WRITTEN_AXES = "fullres_axes"  # The order in which `imread` gives back what `imwrite` was given.
_KINDS = {"time": "T", "channel": "C"}

Frame = dict[str, ZarrAxis]  # of one level, by letter


def attributes(group: Any) -> Any:
    """Return a group's OME attributes, which version 0.5 keeps under a key of their own."""
    return group.attrs.get("ome", group.attrs)


def frames(scale: Any, shapes: Sequence[Shape]) -> list[Frame]:
    """Return the frame of each level of a pyramid, or none if its axes have no usual names."""
    given = scale.get("axes") or ("tczyx" if len(shapes[0]) == 5 else ())
    axes = [axis(each.upper()).description if isinstance(each, str) else each for each in given]
    letters = [_KINDS.get(each.get("type", ""), each["name"].upper()) for each in axes]
    if len(letters) != len(shapes[0]) or len(set(letters) & set(ORDER)) != len(letters):
        return []
    found = []
    for dataset, shape in zip(scale["datasets"], shapes):
        steps = dataset.get("coordinateTransformations")
        steps = steps or [{"scale": [m / max(1, n) for m, n in zip(shapes[0], shape)]}]
        scales, shifts = [1.0] * len(axes), [0.0] * len(axes)
        for step in [*steps, *(scale.get("coordinateTransformations") or ())]:
            for place, factor in enumerate(step.get("scale", ())):
                scales[place], shifts[place] = scales[place] * factor, shifts[place] * factor
            for place, shift in enumerate(step.get("translation", ())):
                shifts[place] += shift
        found.append(dict(zip(letters, map(ZarrAxis, axes, scales, shifts))))
    return found


def geometry(frame: Frame) -> Geometry:
    space = {letter: each for letter, each in frame.items() if letter in "ZYX"}
    lengths = {letter: micrometres(each.description.get("unit")) for letter, each in space.items()}
    unit = "µm" if lengths.get("X") else None
    sizes = {a: each.scale * ((lengths[a] or 0) if unit else 1) for a, each in space.items()}
    time = frame.get("T")
    interval = seconds(time.scale, time.description.get("unit")) if time else None
    is_calibrated = unit or any(size != 1 for size in sizes.values())
    return Geometry.of_sizes(
        sizes if is_calibrated else {}, unit, interval=interval, zarr_axes=frame
    )


def axis(letter: str, where: Geometry | None = None) -> ZarrAxis:
    """Return an axis as it is written for an image with that geometry."""
    kind = {"T": "time", "C": "channel"}.get(letter, "space")
    description, where = {"name": letter.lower(), "type": kind}, where or Geometry()
    if letter in where.zarr_axes:
        return where.zarr_axes[letter]
    if letter == "T" and where.interval:
        return ZarrAxis(description | {"unit": "second"}, where.interval)
    if size := where.in_micrometres().get(letter):
        return ZarrAxis(description | {"unit": "micrometer"}, size)
    return ZarrAxis(description, where.sizes.get(letter, 1.0))
