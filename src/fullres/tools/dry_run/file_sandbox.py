"""Keeps a dry run from changing the user's files.

A file that was there before is never written, renamed or removed: the program gets a copy in the
dry run's folder. New files are real, so that other code can find them, and are removed afterwards.
Weights always go to that folder, since even a killed run must leave none to resume from.
"""

import builtins
import errno
import inspect
import io
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from ...compat.import_hooks import when_imported
from ...compat.patch import wrap

_JOURNAL = "new-files"
_TOO_LARGE_TO_COPY = 64 << 20
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "MPLCONFIGDIR")
_open, _os_open, _replace, _rmtree = io.open, os.open, os.replace, shutil.rmtree


def remove_new_files(folder: Path) -> None:
    """Remove what a dry run created. Its parent calls this, however the run ended."""
    journal = folder / _JOURNAL
    for line in reversed(journal.read_text("utf-8").splitlines() if journal.exists() else []):
        with suppress(OSError, ValueError):
            path = json.loads(line)
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)


def routed(path: Any, mode: str) -> str:
    """Return the file that `open` gives in a dry run, for code that opens files from C."""
    with open(path, mode) as file:
        return os.fsdecode(file.name)


class FileSandbox:
    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, count()
        self._journal = _os_open(folder / _JOURNAL, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._new: set[str] = set()
        self._copies: dict[str, str] = {}
        self._removed: set[str] = set()  # as far as the program knows
        self._clearing = False
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # Downloads of pretrained weights are worth keeping.
        free = [os.path.join(cache, name) for name in ("huggingface", "torch", "matplotlib")]
        free += [*filter(None, map(os.environ.get, _CACHES)), str(folder.parent)]
        free += [sys.pycache_prefix] if sys.pycache_prefix else []
        self._free = tuple(os.path.join(_resolved(path), "") for path in (*free, "/proc", "/sys"))

    def install(self) -> None:
        """Replace the file functions for good, since the process ends with the dry run."""
        torch: Any = import_module("torch")
        patched: Any = os
        builtins.open = io.open = self._open  # type: ignore[assignment]
        patched.open = self._os_open
        patched.remove = patched.unlink = self._removing(os.unlink)
        patched.rmdir, patched.mkdir = self._removing(os.rmdir), self._making(os.mkdir)
        patched.rename = patched.replace = self._rename
        patched.utime = self._changing_metadata(os.utime)
        patched.chmod = self._changing_metadata(os.chmod)
        patched.symlink, patched.link = self._linking(os.symlink), self._hard_linking
        shutil.rmtree = self._rmtree  # type: ignore[assignment]
        # From Python 3.12 on Windows, `shutil.copy2` and `Path.copy` hand both paths to the system.
        system = sys.modules.get("_winapi")
        if system is not None and hasattr(system, "CopyFile2"):
            system.CopyFile2 = self._copy_file  # type: ignore[attr-defined]
        if sys.version_info < (3, 11):  # its `pathlib` holds on to the originals
            paths: Any = Path
            paths.open = lambda path, *args, **kwargs: self._open(path, *args, **kwargs)
            paths.rename = paths.replace = lambda old, new: os.replace(old, new) or Path(new)
            paths.unlink = lambda path, missing_ok=False: (
                None if missing_ok and not os.path.lexists(path) else os.remove(path)
            )
        memmap: Any = import_module("numpy").memmap
        memmap.__new__ = staticmethod(self._mapping(memmap.__new__))
        # These write from C++ or Rust.
        torch.save = torch.serialization.save = self._saving(torch.save, "f")
        if hasattr(torch.jit, "save"):  # PyTorch 2.16 has no TorchScript.
            torch.jit.save = self._saving(torch.jit.save, "f")
            torch.jit.RecursiveScriptModule.save = lambda module, f, **more: torch.jit.save(
                module, io.BytesIO(), **more
            )
        if find_spec("safetensors"):
            library: Any = import_module("safetensors.torch")
            library.save_file = self._saving(library.save_file, "filename")
            library.load_file = self._loading(library.load_file)
        when_imported("h5py", self._guard_hdf5)
        sys.addaudithook(self._audit)

    def _is_free(self, path: str) -> bool:
        return path.startswith(self._free) or f"{os.sep}__pycache__" in path

    def _is_theirs(self, path: str) -> bool:
        return path not in self._new and not self._is_free(path) and os.path.lexists(path)

    def _note(self, path: str) -> None:
        """Record a path as new, ahead of the call that may create it."""
        if path not in self._new and not self._is_free(path) and not os.path.lexists(path):
            self._new.add(path)
            os.write(self._journal, json.dumps(path).encode() + b"\n")

    def _copy(self, path: str, filled: bool) -> str:
        if path not in self._copies:
            copy = str(self._folder / f"{os.getpid()}-{next(self._numbers)}-{Path(path).name}")
            if filled and path not in self._removed:
                shutil.copyfile(path, copy)
            self._copies[path] = copy
        return self._copies[path]

    def _route(self, file: Any, writes: bool, keeps: bool = True) -> Any:
        """Return the file to open in place of `file`."""
        if not isinstance(file, (str, bytes, os.PathLike)) or not (writes or self._copies):
            return file
        path = _resolved(file)
        if path in self._copies or (writes and os.path.isfile(path) and self._is_theirs(path)):
            return self._copy(path, keeps)
        return file

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        routed = self._route(file, not set(mode).isdisjoint("wax+"), "w" not in mode)
        return _open(routed, mode, *args, **kwargs)

    def _os_open(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None:
            afresh = flags & os.O_TRUNC and flags & os.O_CREAT
            path = self._route(path, bool(flags & _WRITING), not afresh)
        return _os_open(path, flags, *args, **kwargs)

    def _copy_file(self, source: str, destination: str, *flags: Any, **more: Any) -> None:
        shutil.copyfile(source, destination)  # through `open`
        shutil.copystat(source, destination)

    def _changing_metadata(self, change: Callable[..., None]) -> Callable[..., None]:
        """Leave the user's files their modes and dates. Trainers resume from the newest one."""

        @wraps(change)
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            by_name = isinstance(path, (str, bytes, os.PathLike)) and kwargs.get("dir_fd") is None
            if not by_name or not self._is_theirs(_resolved(path)):
                change(path, *args, **kwargs)

        return guarded

    def _linking(self, link: Callable[..., None]) -> Callable[..., None]:
        @wraps(link)
        def guarded(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
            if _named(dst) not in self._removed:  # else the user's entry still has that name
                self._note(_named(dst))
                link(src, dst, *args, **kwargs)

        return guarded

    def _hard_linking(self, src: Any, dst: Any, **options: Any) -> None:
        """Make a copy, since a write through a second name would reach the user's file."""
        if os.path.lexists(dst) and _named(dst) not in self._removed:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(dst))
        shutil.copyfile(src, dst)

    def _saving(self, save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @wraps(save)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            file = args[1] if len(args) > 1 else kwargs.get(keyword)
            if isinstance(file, (str, os.PathLike)) and not self._is_free(path := _resolved(file)):
                if not os.path.lexists(path):
                    _open(path, "wb").close()  # so that the program finds it
                file = self._copy(path, filled=False)
            if len(args) > 1:
                return save(args[0], file, *args[2:], **kwargs)
            return save(*args, **kwargs | {keyword: file})

        return diverted

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def diverted(filename: Any, *args: Any, **kwargs: Any) -> Any:
            return load(self._route(filename, writes=False), *args, **kwargs)

        return diverted

    def _mapping(self, new: Callable[..., Any]) -> Callable[..., Any]:
        """Map a data set copy-on-write, and do not copy it. NumPy's default mode is writable."""
        signature = inspect.signature(new)

        @wraps(new)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            file, mode = call.arguments["filename"], call.arguments["mode"]
            if mode in ("r+", "readwrite") and self._is_data_set(file):
                # The system may refuse a private mapping that is larger than its memory.
                for safe in ("c", "r"):
                    call.arguments["mode"] = safe
                    with suppress(OSError, ValueError):  # A file that has to grow needs a copy.
                        return new(*call.args, **call.kwargs)
            return new(*args, **kwargs)

        return guarded

    def _guard_hdf5(self, h5py: Any) -> None:
        wrap(h5py.File, "__init__", self._open_hdf5)

    def _open_hdf5(
        self, initialise: Any, file: Any, /, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(name, (str, bytes, os.PathLike)):
            exists = os.path.isfile(name)
            if mode == "w" or (mode in ("a", "x", "w-") and not exists):
                name, mode = routed(name, "wb"), "w"
            elif mode in ("a", "r+") and self._is_data_set(name):
                mode = "r"
            elif mode in ("a", "r+", "r") and exists:
                name = routed(name, "rb" if mode == "r" else "ab")
        initialise(file, name, mode, *args, **kwargs)

    def _is_data_set(self, file: Any) -> bool:
        if not isinstance(file, (str, bytes, os.PathLike)) or not os.path.isfile(file):
            return False
        path = _resolved(file)
        is_untouched = self._is_theirs(path) and path not in self._copies
        return is_untouched and os.path.getsize(path) >= _TOO_LARGE_TO_COPY

    def _removing(self, remove: Callable[..., None]) -> Callable[..., None]:
        def guarded(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is not None:
                return remove(path, dir_fd=dir_fd)
            self._copies.pop(name := _named(path), None)
            return self._removed.add(name) if self._is_theirs(name) else remove(path)

        return guarded

    def _making(self, make: Callable[..., None]) -> Callable[..., None]:
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is None:
                name = _named(path)
                gone = any(str(each) in self._removed for each in (name, *Path(name).parents))
                if gone and os.path.isdir(name):
                    return
            make(path, *args, **kwargs)

        return guarded

    def _rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_theirs(name := _named(path)):
            return self._removed.add(name)
        self._clearing = True
        try:
            _rmtree(path, *args, **kwargs)
        finally:
            self._clearing = False

    def _rename(self, src: Any, dst: Any, **folders: Any) -> None:
        if any(folder is not None for folder in folders.values()):
            return _replace(src, dst, **folders)
        old, new = _named(src), _named(dst)
        if not self._is_theirs(old) and not self._is_theirs(new):
            self._note(new)
            for inner in sorted(p for p in self._new if p.startswith(old + os.sep)):
                self._note(new + inner[len(old) :])
            _replace(src, dst)
            if old in self._copies:
                self._copies[new] = self._copies.pop(old)
        elif os.path.isfile(old):
            if not os.path.lexists(new):
                self._open(new, "wb").close()
            self._copy(old, filled=True)
            self._copies[new] = self._copies.pop(old)
            os.remove(old)
        else:
            self._removed.add(old)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Note new files, and reject what gets past the replacements, by an earlier import."""
        if event == "open" and args[2] & _WRITING:
            paths = [_resolved(args[0])] if not isinstance(args[0], int) else []
            for path in paths:
                self._note(path)
            paths = [path for path in paths if os.path.isfile(path)]
        elif event == "os.mkdir" and args[2] == -1:
            return self._note(_named(args[0]))
        elif event in ("os.remove", "os.truncate", "os.rename") and not self._clearing:
            given = args[:2] if event == "os.rename" else args[:1]
            paths = [_named(path) for path in given if not isinstance(path, int)]
        else:
            return
        for path in filter(self._is_theirs, paths):
            raise PermissionError(f"fullres does not let a dry run change {path}")


def _resolved(path: Any) -> str:
    """Return the file that a write would reach."""
    return os.path.normcase(os.path.realpath(os.fsdecode(path)))


def _named(path: Any) -> str:
    """Return the entry that a rename or a removal would reach: a link, and not its target."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(_resolved(folder), os.path.normcase(name))
