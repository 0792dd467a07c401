"""Wraps a function of another library for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pkgutil import resolve_name
from types import BuiltinFunctionType
from typing import Any

_ABSENT = object()


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send calls to `around(original, *args, **kwargs)`, until the returned function is called."""
    before, original = vars(owner).get(name, _ABSENT), getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if around is _ABSENT:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    def undo() -> None:
        nonlocal around
        # Whoever has kept the wrapper now gets the original.
        around = _ABSENT  # type: ignore[assignment]
        if vars(owner).get(name) is not installed:  # Someone else has wrapped it in turn.
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    # A built-in function does not become a method when a class keeps it.
    installed = staticmethod(wrapper) if isinstance(original, BuiltinFunctionType) else wrapper
    setattr(owner, name, installed)
    return undo


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Apply `wrap` for the length of a `with` block."""
    undo = wrap(owner, name, around)
    try:
        yield
    finally:
        undo()


def wrapped_at(dotted: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Do what `wrapped` does, to a name such as "torch.Tensor.numpy"."""
    owner, _, name = dotted.rpartition(".")
    return wrapped(resolve_name(owner), name, around)
