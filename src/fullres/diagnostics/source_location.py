"""Finds the line of code behind an op."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from types import FrameType

import torch

from ..ir.node import SourceLocation as SourceLocation

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FULLRES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MODULE_CALL = os.path.join(_TORCH, "nn", "modules", "module.py")
_OPTIMISERS = os.path.join(_TORCH, "optim", "")
_COMMAND = os.path.join(_FULLRES, "cli", "main.py")  # What calls it is not the user's program.


class _Owner(Enum):
    PLATFORM = "Python, PyTorch or fullres"
    LIBRARY = "an installed library"
    USER = "the user"


class _Standing(threading.local):
    location: SourceLocation | None = None


_standing = _Standing()


class standing_at:
    """Gives the ops in its block the place of an op in a graph, which was made long before."""

    def __init__(self, location: SourceLocation | None) -> None:
        self._location = location

    def __enter__(self) -> None:
        self._before, _standing.location = _standing.location, self._location or _standing.location

    def __exit__(self, *_: object) -> None:
        _standing.location = self._before


def locate_in_stack(op: str, stack: Sequence[tuple[str, int]], name: str) -> SourceLocation:
    """Return the user's innermost line in a recorded stack, or else in the running one.

    The op's `name` in its graph tells the layers apart that one line has made.
    """
    own = [(file, line) for file, line in stack if _owner(file) is _Owner.USER]
    if own:
        return SourceLocation(op, *own[-1], name)
    return replace(users_line(op, sys._getframe(1)), called_from=name)


@lru_cache(maxsize=4096)
def _owner(file: str) -> _Owner:
    if file.startswith((_TORCH, _FULLRES, "<frozen")):
        return _Owner.PLATFORM
    if "-packages" in file:
        return _Owner.LIBRARY
    return _Owner.PLATFORM if file.startswith(_STANDARD) else _Owner.USER


def locate_op(op: str) -> SourceLocation:
    """Return the user's line behind the running op."""
    if _standing.location is not None:
        return replace(_standing.location, op=op)
    return users_line(op, sys._getframe(1))


def locate_layer(op: str) -> SourceLocation:
    """Return the layer that runs the op: the innermost line of the user's or of a `forward`.

    For a model from a library, the user's line would be the same `trainer.train()` for every op.
    """
    if _standing.location is not None:
        return replace(_standing.location, op=op)
    layer, user = _walk(sys._getframe(1))
    if user is None:
        return SourceLocation(op, "", 0)
    if layer is None or layer is user:
        return SourceLocation(op, user.f_code.co_filename, user.f_lineno)
    called_from = f"{user.f_code.co_filename}:{user.f_lineno}"
    return SourceLocation(op, layer.f_code.co_filename, layer.f_lineno, called_from)


def users_line(op: str, frame: FrameType | None) -> SourceLocation:
    """Return the user's innermost line from `frame` outwards, or failing that a library's."""
    _, user = _walk(frame)
    if user is None:
        return SourceLocation(op, "", 0)
    return SourceLocation(op, user.f_code.co_filename, user.f_lineno or 0)


def caller_of(op: str) -> SourceLocation | None:
    """Return the line of the training loop, outside all modules, or None inside an optimiser."""
    frame: FrameType | None = sys._getframe(1)
    start = frame
    updating = None  # An optimiser may call a closure, so the innermost frame that tells counts.
    while frame is not None:
        file = frame.f_code.co_filename
        if file == _MODULE_CALL:
            start, updating = frame, bool(updating)
        elif updating is None and file.startswith(_OPTIMISERS):
            updating = True
        frame = frame.f_back
    if updating:
        return None
    outside = users_line(op, start)
    return outside if outside.line else locate_op(op)


def library_call(frame: FrameType | None) -> str | None:
    """Return the name of the library function that the user's innermost line has called."""
    called = None
    while frame is not None and _owner(frame.f_code.co_filename) is not _Owner.USER:
        called, frame = frame, frame.f_back
    if called is None or _owner(called.f_code.co_filename) is not _Owner.LIBRARY:
        return None
    package = called.f_globals.get("__name__", "").partition(".")[0]
    return f"{package}.{called.f_code.co_name}"


def _walk(frame: FrameType | None) -> tuple[FrameType | None, FrameType | None]:
    """Return the innermost `forward` of a library, and the user's frame around it.

    If the user runs a library's own command, the innermost frame of a library stands for theirs.
    """
    layer = library = None
    while frame is not None and (file := frame.f_code.co_filename) != _COMMAND:
        owner = _owner(file)
        if owner is _Owner.USER:
            return layer, frame
        if owner is _Owner.LIBRARY and layer is None:
            library = library or frame
            if frame.f_code.co_name == "forward":
                layer = frame
        frame = frame.f_back
    return layer, layer or library
