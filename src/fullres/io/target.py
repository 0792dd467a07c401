"""Checks that a file or folder can be written, and gives it its name only once it is complete."""

import glob
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import psutil

from ..errors import ImageFileError
from ..sizes import format_size
from .zarr_arrays import METADATA


def check_target(path: Path, nbytes: int, shrinks: int) -> None:
    """Refuse a path that cannot be written, or a disk that will not hold the file.

    Compression is not expected to make its `nbytes` more than `shrinks` times smaller.
    """
    if not path.parent.is_dir():
        raise ImageFileError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir() and not (path.suffix.lower() == ".zarr" and _is_replaceable(path)):
        raise ImageFileError(f"Cannot write {path}: a folder of that name holds other files.")
    free, packing = shutil.disk_usage(path.parent).free, " before compression" * (shrinks > 1)
    problem = f"takes {format_size(nbytes)}{packing}, and its disk has {format_size(free)} free"
    if nbytes > free * shrinks:
        raise ImageFileError(f"Cannot write {path}: it {problem}. Free space, or write elsewhere.")
    if nbytes > free:
        warnings.warn(f"fullres: the disk may not hold {path}, which {problem}.", stacklevel=3)


def _is_replaceable(folder: Path) -> bool:
    return any((folder / name).exists() for name in METADATA) or not any(folder.iterdir())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If that succeeds it replaces `path`, or else it is removed."""
    prefix = f".{path.name}.partial-"
    for left in path.parent.glob(f"{glob.escape(prefix)}*"):  # by a process that was killed
        process = left.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(left, ignore_errors=True)
    folder = Path(mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=path.parent))
    new, old = folder / "new", folder / "old"
    try:
        yield new
        if new.is_dir() and path.exists():  # No call replaces a folder that has files in it.
            path.rename(old)
        os.replace(new, path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(folder, ignore_errors=True)
