"""Wraps the methods that reach a tensor's memory without an op, so that they refill it first."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from . import internals

# Gets the method's name, its tensors, and whether their address leaves PyTorch for good.
# Gives the tensors on which to call it.
Guard = Callable[[str, list[Tensor], bool], AbstractContextManager[list[Tensor]]]
_ABSENT = object()


@contextmanager
def guarding_escapes(guard: Guard) -> Iterator[None]:
    places: list[tuple[Any, str]] = [(Tensor, name) for name in internals.EXPORTS + internals.PEEKS]
    places += [(torch, "to_dlpack"), (torch.utils.dlpack, "to_dlpack")]
    before = {(o, name): vars(o).get(name, _ABSENT) for o, name in places if hasattr(o, name)}
    for owner, name in before:
        setattr(owner, name, _guarded(name, getattr(owner, name), guard))
    try:
        yield
    finally:
        for (owner, name), method in before.items():
            if method is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, method)


def _guarded(name: str, method: Callable[..., Any], guard: Guard) -> Callable[..., Any]:
    exports = name not in internals.PEEKS

    @wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        tensors = list(takewhile(torch.is_tensor, args))
        with guard(name, tensors, exports) as real:
            return method(*real, *args[len(real) :], **kwargs)

    return guarded
