"""Tells the budget where steps end, so that it can stand aside while they fit.

No mode can leave the stack from within an op, so this wraps `Tensor.backward`. It also spares an
optimiser's update the function mode, which would see each look at a weight's attributes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped


@patch(
    "standing aside while steps fit", torch_private.FUNCTION_MODE_NEEDS,
    "Such steps run somewhat slower, and torch.compile has no effect.",
)  # fmt: skip
@contextmanager
def standing_aside(session: Session) -> Iterator[None]:
    """Patch the end of a step, and the optimisers, for a session."""
    running: list[None] = []  # Another function mode calls `backward` a second time.
    has_state: WeakSet[Optimizer] = WeakSet()
    update = ExitStack()

    def backward(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if running or (aside := session.standing_aside()) is None:
            return original(*args, **kwargs)
        update.close()
        running.append(None)
        try:
            aside.before_backward()
            with aside.pausing():
                original(*args, **kwargs)
        finally:
            running.pop()
        with session.holding_signals():
            aside.after_backward()

    def zero_grad(original: Any, /, *args: Any, **kwargs: Any) -> None:
        aside = session.aside and session.standing_aside()
        with aside.pausing() if aside else nullcontext():
            original(*args, **kwargs)

    def before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        if optimizer in has_state and not has_closure and (aside := session.standing_aside()):
            update.enter_context(aside.pausing())
            # If the update raises, the next forward pass ends the pause.
            update.enter_context(register_module_forward_pre_hook(lambda *_: end_update()))

    def after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_state.add(optimizer)
        end_update()

    def end_update() -> None:
        if session.standing_aside():
            update.close()

    with (
        wrapped(Tensor, "backward", backward),
        wrapped(Optimizer, "zero_grad", zero_grad),
        register_optimizer_step_pre_hook(before_update),
        register_optimizer_step_post_hook(after_update),
        update,
    ):
        yield
