"""Checks that a file or folder can be written, and gives it its name only once it is complete."""

import glob
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from ...errors import ImageFileError, OccupiedPathError, ReadOnlyFileError
from ...sizes import format_size
from .occupants import more_than_an_image


def check_target(path: Path, nbytes: int, shrinks: int) -> None:
    """Reject a path that cannot be written, or a disk that will not hold the file.

    Compression is not expected to make its `nbytes` more than `shrinks` times smaller.
    """
    if not path.parent.is_dir():
        raise ImageFileError(f"Cannot write {path}: there is no folder {path.parent}.")
    _check_replaceable(path)
    free, packing = shutil.disk_usage(path.parent).free, " before compression" * (shrinks > 1)
    problem = f"takes {format_size(nbytes)}{packing}, and its disk has {format_size(free)} free"
    if nbytes > free * shrinks:
        raise ImageFileError(f"Cannot write {path}: it {problem}. Free space, or write elsewhere.")
    if nbytes > free:
        warnings.warn(f"fullres: the disk may not hold {path}, which {problem}.", stacklevel=3)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If that succeeds it replaces `path`, or else it is removed."""
    prefix = f".{path.name}.partial-"
    for left in path.parent.glob(f"{glob.escape(prefix)}*"):  # by a process that was killed
        process = left.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            _remove(left, path)
    folder = Path(mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=path.parent))
    new, before = folder / "new", _state(path)
    try:
        yield new
        try:
            if _state(path) != before:  # Hours may have passed since it was checked.
                _check_replaceable(path)
        except ImageFileError as error:
            kept = new.rename(path.with_name(f"new-{folder.name[-8:]}-{path.name}"))
            raise type(error)(f"{error} The result is in {kept}.") from None
        if path.exists():
            _copy_permissions(path, new)
            if new.is_dir():  # No call replaces a folder that has files in it.
                path.rename(folder / "old")
        os.replace(new, path)
    finally:
        _remove(folder, path)


def _remove(partial: Path, path: Path) -> None:
    """Remove a temporary folder, but first put back an older image that was moved into it."""
    if os.path.exists(partial / "old") and not path.exists():
        (partial / "old").rename(path)
    shutil.rmtree(partial, ignore_errors=True)


def _check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if others := more_than_an_image(path):
        listed = ", ".join(others[:10]) + f" and {len(others) - 10} more" * (len(others) > 10)
        raise OccupiedPathError(
            f"Cannot write {path}: it holds {listed}. imwrite replaces only a single image, so "
            "choose another name, or remove it yourself."
        )
    check_writable(path, _tree(path))


def check_writable(path: Path, files: list[Path]) -> None:
    """Raise an error about `path` if one of these files or folders is read-only."""
    by_effective_user = os.access in os.supports_effective_ids
    for each in files:
        # The mode counts too, since the system lets an administrator write to anything.
        may_write = os.access(each, os.W_OK, effective_ids=by_effective_user)
        if not may_write or not each.stat().st_mode & 0o222:
            raise ReadOnlyFileError(
                f"Cannot write {path}: {'it' if each == path else each} is read-only. Choose "
                "another name, or allow writing to it."
            )


def _tree(path: Path) -> list[Path]:
    return [path, *path.rglob("*")] if path.is_dir() else [path]


def _state(path: Path) -> list[tuple[int, ...]]:
    """Return numbers that change with anything at `path`."""
    statuses = map(os.stat, _tree(path) if path.exists() else [])
    return [(each.st_ino, each.st_size, each.st_mode, each.st_mtime_ns) for each in statuses]


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, the access list and, as far as this user may, the owners of `old`."""
    file = old if old.is_file() else next(filter(Path.is_file, old.iterdir()), None)
    for each in _tree(new):
        if model := old if each.is_dir() else file:
            if sys.platform != "win32":
                with suppress(OSError):
                    os.chown(each, -1, model.stat().st_gid)
                    os.chown(each, model.stat().st_uid, -1)
            with suppress(PermissionError):  # Some shared drives have no modes.
                shutil.copystat(model, each)
                os.utime(each)
