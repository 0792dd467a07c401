"""Lets `torch.jit.save` and the TorchScript exporter to ONNX write virtual tensors.

They read a module's weights and a graph's constants from C++. Every PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped_at


@patch("saving TorchScript", torch_private.SCRIPT_WRITERS, "Save scripted models after the budget.")
@contextmanager
def saving_scripts(session: Session) -> Iterator[None]:
    """Patch the writers for a session."""
    with ExitStack() as patches:
        for name in torch_private.SCRIPT_WRITERS:
            patches.enter_context(wrapped_at(name, partial(_write, session)))
        yield


def _write(session: Session, write: Any, *args: Any, **kwargs: Any) -> Any:
    """Bring back the state and then the rest, since Python cannot list what the writer reads."""
    for activations in (False, True):
        try:
            return write(*args, **kwargs)
        except RuntimeError as error:
            if not torch_private.is_refused_read(error) or session.idle_engine() is None:
                raise
        with session.working("torch.jit.save") as engine:
            records = engine.storages.virtual_records()
            engine.materializer.materialize_all([r for r in records if r.activation == activations])
    return write(*args, **kwargs)
