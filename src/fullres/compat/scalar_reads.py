"""Lets `torch.tensor([x[0], x[1]])` read elements of a virtual tensor.

PyTorch turns every mode off while it builds a tensor from a list, and then converts each element
to a Python number. Every PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..dispatch.files import unbounded
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped

_CONVERSIONS = "__float__", "__int__", "__index__", "__bool__", "__complex__"


@patch("tensors made of elements")
@contextmanager
def reading_elements(session: Session) -> Iterator[None]:
    """Patch the conversions for a session."""
    with ExitStack() as patches:
        for name in _CONVERSIONS:
            patches.enter_context(wrapped(Tensor, name, partial(_converted, session)))
        yield


def _converted(session: Session, convert: Any, tensor: Tensor) -> Any:
    if unbounded.engines and tensor.numel() == 1 and not session.is_inside():
        tensor = unbounded.exposed(tensor, "__float__")
    record = session.engine.storages.find(tensor) if session.engine else None
    if record is None or not record.is_virtual or tensor.numel() != 1 or not session.idle_engine():
        return convert(tensor)
    with ExitStack() as during:
        with session.working("item") as engine:
            tensor = engine.materializer.excerpt(tensor)
            during.enter_context(engine.materializer.exposed([tensor]))
        return convert(tensor)
