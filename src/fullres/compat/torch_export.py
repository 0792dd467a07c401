"""Runs a strict `torch.export.export` outside the budget's mode, on resident weights.

A strict export traces with the compiler, which refuses to run under a dispatch mode. Every PyTorch
version needs this for `strict=True`, which is the default in 2.7.
"""

import inspect
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..dispatch.calls.op_info import map_tensors
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped


@patch("torch.export", ["torch.export.export"], "A strict export must run outside the budget.")
def outside_the_mode(session: Session) -> AbstractContextManager[None]:
    """Return the patch for a session."""
    return wrapped(torch.export, "export", partial(_export, session))


def _export(session: Session, export: Any, /, *args: Any, **kwargs: Any) -> Any:
    strict = kwargs.get("strict", inspect.signature(export).parameters["strict"].default)
    if not strict or session.idle_engine() is None:
        return export(*args, **kwargs)
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, (args, kwargs))
    for model in (*args, *kwargs.values()):
        if isinstance(model, nn.Module):
            tensors += [*model.parameters(), *model.buffers()]
    with ExitStack() as during:
        with session.working("torch.export") as engine:
            during.enter_context(engine.materializer.exposed(tensors))
        during.enter_context(torch_private.without_mode(session.mode))
        during.enter_context(torch.compiler.set_stance("default"))
        return export(*args, **kwargs)
