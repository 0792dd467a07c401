"""Gives memory to the sizes and offsets that some of PyTorch's composite ops read from C++.

Such an op is expanded above the mode, and reads them through a pointer as it does so. Every PyTorch
version needs this.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..dispatch.calls.op_info import READ_BY_POINTER
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..ops.registry import aten
from .declaration import patch


@patch(
    "offsets and lengths in tensors", torch_private.COMPOSITE_NEEDS,
    "`tensor_split` and its kin raise an error if theirs have spilled.",
)  # fmt: skip
@contextmanager
def reading_sizes(session: Session) -> Iterator[None]:
    """Replace the definitions that autograd expands. Without autograd, the session sees the ops."""
    with ExitStack() as patches:
        for name in READ_BY_POINTER:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            patches.enter_context(
                torch_private.replacing_composite(name, partial(_expand, session, op))
            )
        yield


def _expand(session: Session, op: Any, *args: Any, **kwargs: Any) -> Any:
    with session.sizes_in_memory(op, args) as resident:
        return torch_private.call_decomposed(op, resident, kwargs)
