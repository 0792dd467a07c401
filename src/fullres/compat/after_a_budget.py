"""Keeps a session that only serves leftover tensors in force, and ends it once they are gone.

A mode cannot leave the stack from within an op, so that waits for the next call of a module or of
`torch.cuda.empty_cache`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from . import signals
from .declaration import patch
from .patch import wrapped_at


def end_if_done(session: Session) -> None:
    """End the session if no storage is virtual any more, and its mode can be removed now."""
    engine = session.idle_engine()
    if engine is None or engine.storages.virtual_bytes or not session.can_exit():
        return
    if not torch.is_inference_mode_enabled() and torch_private.backward_pass() < 0:
        with signals.held():
            session.exit(None)


@patch("the end of leftover tensors")
def ending_at_a_module(session: Session) -> AbstractContextManager[Any]:
    return register_module_forward_pre_hook(lambda module, args: end_if_done(session))


@patch(
    "empty_cache after a budget", [torch_private.EMPTY_CACHE] * torch.backends.cuda.is_built(),
    "Tensors that did not fit may keep some memory until the next op.",
)  # fmt: skip
@contextmanager
def emptying_the_cache(session: Session) -> Iterator[None]:
    """Free the blocks and the sources of recipes first, which to the program are a cache too."""

    def empty_cache(original: Any) -> None:
        if session.idle_engine() is not None:
            with session.working("empty_cache") as engine:
                engine.collect()
                if not engine.backend.is_host:
                    engine.pool.spill_blocks()
            end_if_done(session)
        original()

    with ExitStack() as patches:
        if torch.backends.cuda.is_built():
            patches.enter_context(wrapped_at(torch_private.EMPTY_CACHE, empty_cache))
        yield


@patch(
    "budgets inside inference mode", [torch_private.END_OF_INFERENCE_MODE],
    "A result that did not fit can be read after that mode only inside another budget.",
)  # fmt: skip
def outliving_inference_mode(session: Session) -> AbstractContextManager[None]:
    """Keep the dispatch mode past the end of inference mode, which restores older keys."""

    def leave(original: Any, *args: Any) -> None:
        original(*args)
        if session.mode.is_innermost():
            torch_private.renew_dispatch_keys()

    return wrapped_at(torch_private.END_OF_INFERENCE_MODE, leave)
