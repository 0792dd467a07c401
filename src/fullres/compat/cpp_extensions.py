"""Materializes the tensors that a function of a C++ extension is given.

Such functions read through raw pointers, without an op. Extensions that bind their functions with
pybind11 need this, on every PyTorch version. Those that register ops pass the mode instead.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ..dispatch.calls.op_info import tensors_in
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .addresses import lend, lending
from .declaration import patch
from .patch import wrapped

# pybind11 puts each function's signature in its docstring.
_TAKES_TENSORS = re.compile(r"\b(torch\.|at::)Tensor\b")


@patch("C++ extensions")
@contextmanager
def guarding_extensions(session: Session) -> Iterator[None]:
    """Patch the extensions that are loaded already, and those that the program loads later."""

    def guard(module: ModuleType) -> None:
        for owner, name in _entry_points(module):
            patches.enter_context(wrapped(owner, name, partial(_call, session)))

    def load(original: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if isinstance(module, ModuleType):
            guard(module)

    with ExitStack() as patches, wrapped(ExtensionFileLoader, "exec_module", load):
        for module in _loaded(len(sys.modules), id(next(reversed(sys.modules.values())))):
            guard(module)
        yield


def _call(session: Session, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function like an op that has no rule and may write to any argument.

    Nothing says how large its results will be, and it cannot be tried twice. So each tensor that it
    makes gets room and memory as it is asked for.
    """
    if session.idle_engine() is None:
        return function(*args, **kwargs)
    session.step_in("an extension is called")

    def resident(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        returned = op(*args, **kwargs)
        lend(session, function.__name__, tensors_in((returned,)))
        return returned

    with lending(session, function.__name__, tensors_in((*args, *kwargs.values()))):
        with torch_private.Mode(resident).pushed():
            returned = function(*args, **kwargs)
        lend(session, function.__name__, tensors_in((returned,)))  # if it made them without an op
        return returned


@lru_cache(maxsize=1)
def _loaded(count: int, newest: int) -> list[ModuleType]:
    """Return the extension modules. The arguments make the cache last until the next import."""
    # Subclasses are left out, since one may import something when it is asked for an attribute.
    plain = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [m for m in plain if isinstance(vars(m).get("__loader__"), ExtensionFileLoader)]


@cache
def _entry_points(module: ModuleType) -> list[tuple[ModuleType, str]]:
    if module.__name__.partition(".")[0] in ("torch", "functorch"):
        return []
    found = []
    for name, member in list(vars(module).items()):
        if type(member) is ModuleType and member.__name__ == f"{module.__name__}.{name}":
            found += _entry_points(member)
        elif type(member) is BuiltinFunctionType and _TAKES_TENSORS.search(member.__doc__ or ""):
            found.append((module, name))
    return found
