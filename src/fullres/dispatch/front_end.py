"""What another framework's front end needs from the engine, beside calling ATen ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import torch_private
from .dispatcher import Engine

T = TypeVar("T")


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
    storages.notice(adopted, activation)
    if (record := storages.find(adopted)) and adopted is tensor and not can_free:
        record.busy += 1
    return adopted
