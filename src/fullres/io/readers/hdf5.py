"""HDF5 files, through h5py."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...errors import UsageError
from ...ir.box import Box, slices
from ..geometry import Geometry
from ..libraries import library
from .choice import Choice
from .source import ImageSource, usual_axes


def open_hdf5(path: Path, choice: Choice, inside: str = "") -> ImageSource:
    """Open an image of the file, or of the group or dataset that `inside` names."""
    h5py, found = library("h5py", "hdf5", path), dict[str, Any]()
    with h5py.File(path, "r") as file:
        item = file.get(inside or "/")
        if isinstance(item, h5py.Dataset):
            return Hdf5Source(item, keep=False)
        (file if item is None else item).visititems(lambda _, each: found.update({each.name: each}))
        names = [name for name, each in found.items() if getattr(each, "ndim", 0) > 1]
        if item is None:
            raise UsageError(f"{path} has no dataset {inside}. It has: {', '.join(names[:20])}")
        source = Hdf5Source(file[names[choice.image_of(path, names)]], keep=False)
    source.series = names
    return source


class Hdf5Source(ImageSource):
    """Opens the file anew for each read, since a handle neither pickles nor survives a fork.

    With `keep`, this process reads through the caller's dataset for as long as that is open.
    """

    def __init__(self, dataset: Any, keep: bool) -> None:
        self.path, self.inside = Path(dataset.file.filename).absolute(), dataset.name
        if dataset.file.mode != "r":
            dataset.file.flush()
        # Closing a file that is open for writing changes it, and not its pixels.
        files = [self.path] if dataset.file.mode == "r" and self.path.is_file() else []
        name = f"{self.path}{self.inside}"
        super().__init__(name, dataset.shape, dataset.dtype, dataset.chunks, files)
        self._dataset, self._process = dataset if keep else None, os.getpid()
        self.axes = usual_axes(self.shape, [each.label for each in dataset.dims])
        if len(sizes := dataset.attrs.get("element_size_um", ())) == 3:  # Fiji's and ilastik's
            self.axes = "ZYX" if self.axes == "QYX" else self.axes
            self.geometry = Geometry.of_sizes(dict(zip("ZYX", sizes)), "µm")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": None}

    def decode(self, box: Box) -> NDArray[Any]:
        if self._dataset and self._process == os.getpid():
            return self._dataset[slices(box)]
        with library("h5py", "hdf5", self.path).File(self.path, "r") as file:
            return file[self.inside][slices(box)]
