"""A folder with one numbered file for each slice."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ImageFileError
from ...ir.box import Box, extent
from ...sizes import MIB
from .choice import Choice
from .source import ImageSource, PlanesSource

Opener = Callable[[Path, Choice], ImageSource]
_NUMBER = re.compile(r"(\d+)")
_BAND = 4 * MIB  # of a slice's rows, which are read at once


def natural_order(name: str) -> list[Any]:
    """Return a key by which "slice 2" comes before "slice 10"."""
    return [int(part) if part.isdecimal() else part.lower() for part in _NUMBER.split(name)]


def open_slices(folder: Path, files: Sequence[Path], choice: Choice, opener: Opener) -> ImageSource:
    stacks = _stacks(folder, files)
    names = list(stacks)
    stack = stacks[names[choice.image_of(folder, names)]]
    numbers = sorted(stack)
    if len(set(steps := np.diff(numbers))) > 1:
        before = stack[numbers[int(steps.argmax())]]
        warnings.warn(
            f"fullres: the numbers of the slices in {folder} have a gap after {before.name}. The "
            "slices are stacked without it, which is wrong if one is missing.",
            stacklevel=2,
        )
    source = SlicesSource(folder, [stack[number] for number in numbers], opener)
    source.series = names
    return source


def _stacks(folder: Path, files: Sequence[Path]) -> dict[str, dict[int, Path]]:
    """Return each stack's files by their number, under a name such as "cell_z*_c1.tif"."""
    families = defaultdict[tuple[str, ...], dict[Path, list[str]]](dict)
    for file in sorted(files, key=lambda file: natural_order(file.name)):
        parts = _NUMBER.split(file.stem)
        families[(*[word.lower() for word in parts[::2]], file.suffix.lower())][file] = parts
    stacks = defaultdict[str, dict[int, Path]](dict)
    for family in families.values():
        first = next(iter(family.values()))
        counts = {n: len({int(p[n]) for p in family.values()}) for n in range(1, len(first), 2)}
        # The number behind a "z" counts the slices, or else the one that takes the most values.
        after_z = [n for n in counts if counts[n] > 1 and first[n - 1].lower().endswith("z")]
        counter = max(after_z or counts, key=counts.__getitem__, default=None)
        is_enough = counter is not None and counts[counter] == len(family)
        for file, parts in family.items():
            varying = [n for n in counts if n == counter or (is_enough and counts[n] > 1)]
            words = [parts[n] if n in counts else first[n] for n in range(len(parts))]
            name = "".join(["*" if n in varying else word for n, word in enumerate(words)])
            stack, number = (
                stacks[name + file.suffix.lower()],
                int(parts[counter]) if counter else 0,
            )
            if stack.setdefault(number, file) != file:
                raise ImageFileError(
                    f"Cannot read {folder}: {stack[number].name} and {file.name} have the same "
                    "number. Move one of them away."
                )
    return stacks


class SlicesSource(PlanesSource):
    def __init__(self, folder: Path, files: list[Path], opener: Opener) -> None:
        self.files, self.opener, self.stack = files, opener, (len(files),)
        first = opener(files[0], Choice())
        shape = first.tensor_shape
        if first.axes not in ("YX", "YXS", "SYX", "CYX"):
            raise ImageFileError(
                f"Cannot read {folder} as slices: {files[0].name} has the axes {first.axes}, so "
                "it is more than a slice. Give imread the path of that file."
            )
        for file in files[1:]:
            other = opener(file, Choice())
            if (other.tensor_shape, other.dtype) != (shape, first.dtype):
                raise ImageFileError(
                    f"Cannot read {folder} as slices: {file.name} is {other.tensor_shape} of "
                    f"{other.dtype}, but {files[0].name} is {shape} of {first.dtype}."
                )
        rows, chunks = first.axes.index("Y"), list(shape)
        if (stored := _stored_axes(first)) and shape[rows] > 1:
            step = first.chunks[stored[rows]] if first.chunks else 1
            nbytes = prod(shape) // shape[rows] * step * first.dtype.itemsize
            chunks[rows] = step * max(1, _BAND // nbytes)
        super().__init__(folder, (len(files), *shape), first.dtype, (1, *chunks), files)
        self.axes, self.geometry = "Z" + first.axes, first.geometry

    def files_of(self, box: Box) -> Iterable[Path]:
        return self.files[slice(*box[0])]

    def decode_plane(self, number: int, box: Box) -> NDArray[Any]:
        source = self.opener(self.files[number], Choice())
        inside = [(0, n) for n in source.shape]
        for axis, stored in _stored_axes(source).items():
            inside[stored] = box[axis]
        values = source.read(tuple(inside))
        in_order = values.reshape([extent(box)[axis] for axis in np.argsort(source.order)])
        return in_order.transpose(source.order)


def _stored_axes(source: ImageSource) -> dict[int, int]:
    """Return the axis of the source that holds each of its tensor's, unless that has length one."""
    long = [axis for axis, n in enumerate(source.image_shape) if n > 1]
    stored = dict(zip(long, [axis for axis, n in enumerate(source.shape) if n > 1], strict=True))
    return {place: stored[axis] for place, axis in enumerate(source.order) if axis in stored}
