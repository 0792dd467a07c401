"""Materializes a tensor before a method such as `numpy` or `data_ptr` reaches its memory.

These methods dispatch no op, so the mode does not see them. Every PyTorch version needs this.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ..dispatch.engine.engine import Engine
from ..dispatch.files import unbounded
from ..dispatch.files.file_tensor import read_only
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped, wrapped_at
from .serialization import is_saving
from .tensor_repr import corners

# A guard is given the method's name, its tensors, and whether their address leaves PyTorch for
# good. It yields the tensors on which to call the method.
Guard = Callable[[str, list[Tensor], bool], AbstractContextManager[list[Tensor]]]

_PRINTS = torch_private.PRINTER.rpartition(".")[2]
_CROP = "fullres_crop"  # marks the copy of a small part of a file, which stands in for a view


@patch("NumPy and DLPack")
def materializing(session: Session) -> AbstractContextManager[None]:
    """Return the patch for a session."""
    return guarding_raw_access(partial(_resident, session))


@patch(
    "printing large tensors", [torch_private.PRINTER, *torch_private.PRINT_OPTIONS],
    "Printing one that has spilled raises an error.",
)  # fmt: skip
def printing(session: Session) -> AbstractContextManager[None]:
    return guarding_prints(partial(_resident, session))


@contextmanager
def guarding_raw_access(guard: Guard) -> Iterator[None]:
    """Call every such method inside `guard`. Which of them exist depends on PyTorch's version."""
    places: list[tuple[Any, str]] = [
        (Tensor, name) for name in torch_private.EXPORTS + torch_private.PEEKS
    ]
    with ExitStack() as patches:
        for owner, name in [*places, (torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")]:
            if hasattr(owner, name):
                patches.enter_context(wrapped(owner, name, partial(_guarded, guard, name)))
        yield


def guarding_prints(guard: Guard) -> AbstractContextManager[None]:
    return wrapped_at(torch_private.PRINTER, partial(_guarded, guard, _PRINTS))


def _guarded(guard: Guard, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = list(takewhile(torch.is_tensor, args))
    with guard(name, tensors, name in torch_private.EXPORTS) as resident:
        returned = method(*resident, *args[len(resident) :], **kwargs)
        return read_only(returned) if resident and hasattr(resident[0], _CROP) else returned


@contextmanager
def _resident(
    session: Session, name: str, tensors: list[Tensor], escapes: bool
) -> Iterator[list[Tensor]]:
    """Yield the tensors in real memory. A method that only reads may get copies of small parts."""
    # NumPy gets a copy of a GPU's tensor, which is made by an op, or else an error.
    is_copied = name in ("numpy", "__array__") and not tensors[0].is_cpu
    is_saved = name in torch_private.STORAGE_GETTERS and is_saving()
    if not is_copied and any(map(unbounded.record_of, tensors)) and not session.is_inside():
        with ExitStack() as during:
            tensors = _from_unbounded(session, name, tensors, during)
            if not any(session.engine and session.engine.storages.find(t) for t in tensors):
                yield tensors
                return
    if is_copied or is_saved or session.idle_engine() is None:
        yield tensors
        return
    with ExitStack() as during:
        with session.working(name) as engine:
            only_reads = name in ("tolist", _PRINTS)
            if name == _PRINTS:
                tensors = [_to_print(engine, tensors[0], during)]
            elif (record := engine.storages.find(tensors[0])) and unbounded.is_crop(
                tensors[0], record, name
            ):
                tensors = [_as_crop(engine.materializer.excerpt(tensors[0]))]
            if only_reads:
                tensors = [engine.materializer.excerpt(tensor) for tensor in tensors]
            for record in during.enter_context(engine.materializer.exposed(tensors)):
                if not only_reads:
                    engine.storages.copy_on_write(record)
            if escapes:
                engine.storages.escape(tensors)
        yield tensors


def _from_unbounded(
    session: Session, name: str, tensors: list[Tensor], during: ExitStack
) -> list[Tensor]:
    """Hand tensors that are still in their files to the budget, or else read their values."""
    if session.engine is not None:
        with session.working(name) as engine:
            if unbounded.adopt(tensors, engine):
                return tensors
    if name == _PRINTS:
        with unbounded.in_use():
            small = _to_print(unbounded.engines[tensors[0].device], tensors[0], during)
        return [unbounded.exposed(small, "tolist")]
    exposed = [unbounded.exposed(tensor, name) for tensor in tensors]
    return [new if new is old else _as_crop(new) for old, new in zip(tensors, exposed)]


def _to_print(engine: Engine, tensor: Tensor, during: ExitStack) -> Tensor:
    small = corners(engine.materializer, tensor)
    if small is not tensor:
        during.enter_context(torch_private.summarising())
    return small


def _as_crop(copy: Tensor) -> Tensor:
    setattr(copy, _CROP, True)
    return copy
