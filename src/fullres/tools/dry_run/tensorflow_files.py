"""Extends the file sandbox to TensorFlow, which writes its files from C++.

Its trainers save a checkpoint before their first step, and delete older ones as they do. Calls of
`tf.io.gfile` go to Python's own functions, which the sandbox guards. Checkpoints, logs and caches
go to the dry run's folder.
"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...compat.patch import wrap
from ...tensorflow.core import tf_private
from ...tensorflow.core.tf_private import tf
from .file_sandbox import routed

_IN_MEMORY = "ram://"


def guard_files(folder: Path) -> None:
    """Replace TensorFlow's file functions for good, since the process ends with the dry run."""
    (scratch := folder / "tensorflow").mkdir()
    divert = partial(_diverted, scratch)
    files = tf_private.file_functions()
    for name, count, change in (
        ("DeleteFile", 1, os.remove),
        ("DeleteRecursively", 1, shutil.rmtree),
        ("CreateDir", 1, partial(os.makedirs, exist_ok=True)),
        ("RecursivelyCreateDir", 1, partial(os.makedirs, exist_ok=True)),
        ("CopyFile", 2, shutil.copyfile),
        ("RenameFile", 2, os.replace),
    ):
        wrap(files, name, partial(_in_python, change, count))

    def writable(path: Any, mode: Any = "w") -> str:
        name = os.fsdecode(path)
        if "://" in name:
            return name if name.startswith(_IN_MEMORY) else divert(name)
        return _as_tensorflow_fails(routed, name, "ab" if "a" in os.fsdecode(mode) else "wb")

    def readable(path: Any) -> Any:
        return routed(os.fsdecode(path), "rb") if os.path.isfile(path) else path

    wrap(files, "WritableFile", lambda make, path, mode: make(writable(path, mode), mode))
    wrap(files, "BufferedInputStream", lambda make, path, size: make(readable(path), size))
    wrap(files, "Stat", lambda stat, path: stat(readable(path)))  # A read begins with the size.
    wrap(*tf_private.events_writer(), lambda make, prefix: make(divert(prefix)))
    record_writer = partial(_with_other_paths, ("", "path"), writable)
    wrap(tf.io.TFRecordWriter, "__init__", record_writer)
    for owner, name, paths in (
        *tf_private.writers(),
        (tf.io, "write_file", ("filename",)),
        (tf.compat.v1.train.Saver, "save", ("", "", "save_path")),
        (tf.data.Dataset, "cache", ("", "filename")),
    ):
        wrap(owner, name, partial(_with_other_paths, paths, divert))


def _in_python(change: Callable[..., object], count: int, original: Any, *args: Any) -> None:
    """Make a change to the first `count` arguments, which are paths. Remote files are left."""
    paths = [os.fsdecode(path) for path in args[:count]]
    if paths[-1].startswith(_IN_MEMORY):
        original(*args)
    elif all(path and "://" not in path for path in paths):
        _as_tensorflow_fails(change, *paths)


def _as_tensorflow_fails(function: Callable[..., Any], *args: str) -> Any:
    try:
        return function(*args)
    except FileNotFoundError as error:
        raise tf.errors.NotFoundError(None, None, str(error)) from None


def _with_other_paths(
    names: tuple[str, ...], change: Callable[[Any], Any], original: Any, /, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Call `original` with the arguments that have `names` changed. An empty name is no path."""
    first = [change(value) if name else value for name, value in zip(names, args)]
    kwargs |= {name: change(kwargs[name]) for name in names if name in kwargs}
    return original(*first, *args[len(first) :], **kwargs)


def _diverted(scratch: Path, path: Any) -> Any:
    """Return a path in `scratch` with the same last part. It may be a tensor, or several."""
    if isinstance(path, (str, bytes, os.PathLike)):
        name = os.fsdecode(path)
        is_harmless = not name or name.startswith(_IN_MEMORY)
        return name if is_harmless else str(scratch / (os.path.basename(name) or "unnamed"))
    last = tf.strings.regex_replace(path, r"^.*[/\\]", "")
    moved = tf.strings.join([os.path.join(scratch, ""), last])
    return tf.where(tf.strings.regex_full_match(path, f"{_IN_MEMORY}.*"), path, moved)
