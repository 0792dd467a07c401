"""HDF5 files, through h5py."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..errors import UsageError
from ..ir.box import Box, slices
from .source import ImageSource, choose_level, library


def open_hdf5(path: Path, level: int, inside: str = "") -> ImageSource:
    """Open the file's only image, or the one that `inside` names."""
    h5py, found = library("h5py", "hdf5", path), dict[str, Any]()
    choose_level(path, level, 1)
    with h5py.File(path, "r") as file:
        item = file.get(inside or "/")
        if isinstance(item, h5py.Dataset):
            return Hdf5Source(item, keep=False)
        (file if item is None else item).visititems(lambda _, each: found.update({each.name: each}))
        names = [name for name, each in found.items() if getattr(each, "ndim", 0) > 1]
        if len(names) == 1 and item is not None:
            return Hdf5Source(file[names[0]], keep=False)
    problem = f"has no dataset {inside}" if item is None else f"holds {len(names)} images"
    choice = f" Name one as in {path}{names[0]}. It has: {', '.join(names[:20])}" if names else ""
    raise UsageError(f"{path} {problem}.{choice}")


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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": None}

    def decode(self, box: Box) -> NDArray[Any]:
        if self._dataset and self._process == os.getpid():
            return self._dataset[slices(box)]
        with library("h5py", "hdf5", self.path).File(self.path, "r") as file:
            return file[self.inside][slices(box)]
