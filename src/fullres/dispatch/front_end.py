"""What another framework's front end needs from the engine, beside calling ATen ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from .engine.engine import Engine
from .pytorch import torch_private
from .session import Session

T = TypeVar("T")

past_the_engine = torch_private.no_dispatch  # In its block, ops go straight to their kernels.
VIEWS_NEED_NO_ENGINE = torch_private.CAN_SWAP  # Otherwise a virtual storage has no size.


def is_registered(engine: Engine, tensor: Tensor) -> bool:
    """Return whether the engine knows a tensor's storage, and so must see the ops that read it."""
    return torch_private.storage_key(tensor) in engine.storages.records


def is_short(engine: Engine) -> bool:
    """Return whether the engine is saving memory at present, for which it must see every op."""
    return engine.forced or engine.policy.under_pressure or engine.storages.virtual_bytes > 0


def is_resident(engine: Engine, tensor: Tensor) -> bool:
    record = engine.storages.find(tensor)
    return record is None or not record.is_virtual


def register(engine: Engine, tensor: Tensor, activation: bool) -> None:
    """Tell the engine of a tensor that was made past it, so that it can spill."""
    if tensor.nbytes >= engine.storages.smallest and not is_registered(engine, tensor):
        engine.storages.register(tensor, activation)


def in_this_thread() -> AbstractContextManager[None]:
    """Let the active budget see this thread's ops, also if the framework's C++ has started it."""
    session = Session.current
    if session is None or torch_private.is_under_a_mode():
        return nullcontext()
    return session.mode.pushed()


def as_backward_pass(work: Callable[[], T]) -> T:
    """Do `work` as one backward pass, although another framework has derived its ops.

    Its small results then wait and are computed together, and its end is the end of a step.
    """
    if torch_private.backward_pass() >= 0:
        return work()
    results: list[T] = []
    with torch.inference_mode(False), torch.enable_grad():
        start = torch.empty(0, device="cpu", requires_grad=True)
        end = _Callback.apply(start, lambda: results.append(work()))
    torch.autograd.backward(end, start)
    return results.pop()


class _Callback(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, start: Tensor, callback: Callable[[], None]) -> Tensor:
        context.callbacks = [callback]
        return start.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        context.callbacks.pop()()
        return None, None


def take_over(engine: Engine, tensor: Tensor, activation: bool, can_free: bool) -> Tensor:
    """Let tiles read another library's memory in place. That library must never write to it.

    Unless the tensor's end `can_free` that memory, spilling it would gain nothing.
    """
    storages = engine.storages
    adopted = storages.adopt(tensor)
    storages.register(adopted, activation)
    if (record := storages.find(adopted)) and adopted is tensor and not can_free:
        record.busy += 1
    return adopted
