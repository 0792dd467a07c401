"""Tells when a program's first training step is over."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ...compat import cumprod
from ...compat.patch import wrapped

T = TypeVar("T")
MOST_PASSES = 64  # of gradient accumulation, or of steps that a gradient scaler skips


class StepOver(BaseException):
    """Ends a function early. No `except Exception` in it can swallow this."""


def instances(kind: type[T]) -> list[T]:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]


class FirstStep:
    """Calls `finish`, which does not return, when the step has come as far as `until`:

    - "backward": one backward pass has ended.
    - "gradients": every optimiser has some. A GAN takes two passes for that.
    - "update": every optimiser has stepped. With none, the second backward pass is the end.

    The step is also over when an optimiser has stepped twice.
    """

    def __init__(
        self,
        until: Literal["backward", "gradients", "update"],
        finish: Callable[[], None],
        before_backward: Callable[[list[Tensor]], None] = lambda losses: None,
        after_backward: Callable[[], None] = lambda: None,
    ) -> None:
        self._until, self._finish = until, finish
        self._before, self._after = before_backward, after_backward
        self.passes = 0
        self.stepped: list[Optimizer] = []
        self._served: set[int] = set()  # weights, since trainers wrap one optimiser in another
        self._optimizers: list[Optimizer] | None = None
        self._in_backward = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as exits:
            exits.enter_context(wrapped(torch.autograd, "backward", self._backward))
            exits.enter_context(cumprod.in_linear_time())
            exits.enter_context(register_optimizer_step_post_hook(self._optimizer_stepped))
            yield

    def _backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._in_backward:  # a checkpoint, or a mode that calls on
            return original(tensors, *args, **kwargs)
        if self.passes and self._until == "update" and not self._all_optimizers():
            self._finish()
        given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        self._before([tensor for tensor in given if isinstance(tensor, Tensor)])
        self._in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        self._backward_ended()

    def _all_optimizers(self) -> list[Optimizer]:
        if self._optimizers is None:
            self._optimizers = [each for each in instances(Optimizer) if weights_of(each)]
        return self._optimizers

    def _all_served(self) -> bool:
        optimizers = self._all_optimizers()
        return all(not self._served.isdisjoint(map(id, weights_of(each))) for each in optimizers)

    def _backward_ended(self) -> None:
        self.passes += 1
        self._after()
        if self._until == "backward" or self.passes >= MOST_PASSES:
            self._finish()
        if self._until == "gradients":
            for optimizer in self._all_optimizers():
                self._served.update(id(w) for w in weights_of(optimizer) if w.grad is not None)
            if self._all_served():
                self._finish()

    def _optimizer_stepped(self, optimizer: Optimizer, *unused: Any) -> None:
        weights = weights_of(optimizer)
        # Warm-up schedules step once before training, and some optimisers step inside backward.
        if self._in_backward or all(weight.grad is None for weight in weights):
            return
        again = optimizer in self.stepped
        self.stepped.append(optimizer)
        self._served.update(map(id, weights))
        if again or self._all_served():
            self._finish()
