"""Follows `UntypedStorage.resize_`, with which FSDP frees a layer's weights and gets room for them.

That method dispatches no op, so the mode does not see it. Every PyTorch version needs this.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import UntypedStorage

from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped


@patch("FSDP")
def following_sizes(session: Session) -> AbstractContextManager[None]:
    """Return the patch for a session."""
    return wrapped(UntypedStorage, "resize_", partial(_resize, session))


def _resize(session: Session, resize: Any, storage: UntypedStorage, nbytes: int) -> Any:
    engine = None if session.is_inside() else session.idle_engine()
    if engine is None or storage.device != engine.device:
        return resize(storage, nbytes)
    with session.working("resize_") as engine:
        engine.materializer.resize(storage, nbytes, resize)
    return storage
