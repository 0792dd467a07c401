"""Names the axes of a tensor that is to be written, or asks for them where there is a choice."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...errors import UsageError
from ...ir.box import Shape
from ..info import ImageInfo

_FEW = 4  # So short an axis beside longer ones holds colours or classes.


class NamedImage(NamedTuple):
    tensor: Tensor
    letters: str  # of TCZYXS, with Y and X, and not with both C and S

    @property
    def is_rgb(self) -> bool:
        return self.letters[-1] == "S" and self.tensor.shape[-1] in (3, 4)

    def arranged(self, order: str, needed: str = "") -> "NamedImage":
        """Return it with its axes in that order, and one of length one for each that is `needed`.

        An axis that `order` lacks must have length one. S counts as C, unless `order` has it.
        """
        tensor, letters = self.tensor, self.letters.replace("S", "S" if "S" in order else "C")
        for letter in [letter for letter in needed if letter not in letters]:
            tensor, letters = tensor[None], letter + letters
        for letter in [letter for letter in letters if letter not in order]:
            tensor, letters = tensor.squeeze(letters.index(letter)), letters.replace(letter, "")
        wanted = "".join([letter for letter in order if letter in letters])
        return NamedImage(tensor.permute(list(map(letters.index, wanted))), wanted)

    def as_pages(self) -> "NamedImage":
        """Return it as TIFF has it: any stack, then the plane, then the colours."""
        stack = "".join([letter for letter in self.letters if letter not in "YXS"])
        return self.arranged(stack + "YXS")

    def as_bands(self, path: Path) -> "NamedImage":
        lengths = dict(zip(self.letters, self.tensor.shape))
        bands = [letter for letter, n in lengths.items() if letter not in "YX" and n > 1]
        if len(bands) > 1:
            raise UsageError(
                f"Cannot write {path}: a GeoTIFF has one axis of bands, but the tensor has the "
                f"axes {self.letters!r}. Join them with flatten(), or write several files."
            )
        tensor = self.arranged("".join(bands) + "YX").tensor
        return NamedImage(tensor if bands else tensor[None], "CYX")


def name_axes(
    path: Path, tensor: Tensor, axes: object, like: ImageInfo | None, is_volume: bool,
    is_nifti: bool,
) -> NamedImage:  # fmt: skip
    """Return the tensor with its letters. Axes of length one that have no letter are left out."""
    shape = tuple(tensor.shape)
    if axes is not None:
        letters: str | None = str(axes).upper()
    elif len(shape) < 2 or 0 in shape:
        letters = ""
    elif like is not None:
        letters = _as_in(like, shape)
    else:
        letters = _of_a_nifti(shape) if is_nifti else _of_a_shape(shape, is_volume)
    if letters is None or (axes is None and set(letters) - set("TCZYXS1")):
        source = f", and its source has {like.shape} with the axes {like.axes!r}" if like else ""
        raise UsageError(
            f"Cannot write {path}: it is not clear what the axes of the shape {shape} are{source}. "
            "Name them, as in axes='ZYX' or axes='CYX', with T for time, C for channels and Z for "
            "depth." + " Or give the image that it was made from as like=." * (like is None)
        )
    if axes is None:
        tensor = tensor[tuple([0 if letter == "1" else slice(None) for letter in letters])]
        letters = letters.replace("1", "")
    channels = letters.replace("S", "C")
    is_distinct = len(set(channels)) == len(letters) == tensor.dim()
    if not is_distinct or not set("YX") <= set(letters) <= set("TCZYXS") or 0 in shape:
        raise UsageError(
            f"Cannot write {path}: the shape {shape} is no image with the axes {letters!r}. Give "
            "axes a letter for each: Y, X, and any of T, Z and C or S. Or write .npy."
        )
    return NamedImage(tensor, channels[:-1] + channels[-1].replace("C", "S"))


def _of_a_shape(shape: Shape, is_volume: bool) -> str | None:
    """Allow few channels before the plane or after it, and a depth that has a pixel size."""
    has_colours = len(shape) > 2 and shape[-1] <= _FEW < shape[-2]
    stack = shape[: -2 - has_colours]
    letters = "TZ" if has_colours else "TCZ"
    letters = letters if is_volume or len(stack) >= len(letters) else letters[:-1]
    letters = ("1" * len(stack) + letters)[len(letters) :]
    lengths = dict(zip(letters, stack))
    for letter, n in zip(letters, stack):
        is_beside_longer = lengths.get("Z", 1) == 1 or lengths["Z"] > _FEW
        is_channels = letter == "C" and n <= _FEW and is_beside_longer
        if n > 1 and not is_channels and not (letter == "Z" and is_volume):
            return None
    if is_volume and not has_colours and lengths.get("Z") == 1 and max(stack) > 1:
        return None
    return letters + "YX" + "S" * has_colours


def _of_a_nifti(shape: Shape) -> str | None:
    """Keep the order, as nibabel does."""
    if len(shape) <= 3:
        return "XYZ"[: len(shape)]
    space = iter("XYZ")
    letters = "".join(["1" if n == 1 else next(space, "Q") for n in shape])
    return letters if "Z" in letters else None


def _as_in(like: ImageInfo, shape: Shape) -> str | None:
    """Return the letters under which the shape differs least from its source's, if none tie."""
    source = like.axes if "C" in like.axes else like.axes.replace("S", "C")
    if not {"Y", "X"} <= set(source):
        return None
    if shape == like.shape:
        unknown = [letter not in "TCZYX" and n == 1 for letter, n in zip(source, shape)]
        return "".join(["1" if skip else letter for letter, skip in zip(source, unknown)])
    lengths = {a: n for a, n in zip(source, like.shape) if n > 1 or a in "YX"}
    long = [n for n in shape if n > 1 or len(shape) == 2]
    candidates = map("".join, permutations(dict.fromkeys([*lengths, "C"]), len(long)))
    ranked = sorted(
        (_difference(letters, long, lengths), letters)
        for letters in candidates
        if "YX" in letters or "XY" in letters
    )
    if not ranked or (len(ranked) > 1 and ranked[0][0] == ranked[1][0]):
        return None
    best = ranked[0][1]
    if ("YX" in best) != (source.index("Y") < source.index("X")) and "Z" not in best:
        return None  # It may have been transposed or turned.
    named, is_same_rank = iter(best), len(shape) == len(source)
    spare = [a if is_same_rank and a in "TCZ" and a not in best else "1" for a in source + "1" * 9]
    return "".join([next(named) if n in long else letter for n, letter in zip(shape, spare)])


def _difference(letters: str, shape: Sequence[int], source: dict[str, int]) -> tuple[float, ...]:
    """Return how much must have happened to the source, if the result has these letters."""
    lengths = dict(zip(letters, shape))
    scales = {axis: lengths[axis] / source[axis] for axis in lengths if axis in source}

    def is_to_scale(axis: str) -> bool:
        rounding = 1 / source[axis] + 1 / source["X"]
        return abs(scales[axis] - scales["X"]) <= rounding + 0.02 * scales["X"]

    kept, order = letters.replace("C", ""), [axis for axis in source if axis in lengths]
    is_reordered = kept != "".join(order).replace("C", "")
    cost = 0.0 if is_to_scale("Y") else 0.25
    # Rows do not shrink to a handful, and another order must fit exactly.
    cost += 4 * any(lengths[axis] <= _FEW < source[axis] for axis in "YX")
    cost += 4 * (is_reordered and any(scales[axis] != 1 for axis in kept))
    for axis in set(letters) - set("YX"):
        if scales.get(axis) == 1 or (axis == "Z" and scales["X"] != 1 and is_to_scale(axis)):
            continue
        could_be_classes = lengths[axis] <= _FEW and letters[-1] != axis
        is_resampled = axis == "Z" and set(letters) == set(source) and not could_be_classes
        cost += 0.5 if is_resampled else 1
    if "C" in letters:  # Models put channels before the axes of space, and files after them.
        before, _, after = letters.partition("C")
        is_inside = bool(set(before) & set("ZYX") and set(after) & set("ZYX"))
        cost += 0.125 * (is_inside and letters != "".join(order))
    return cost, is_reordered, cost == 0 and letters != "".join(order)
