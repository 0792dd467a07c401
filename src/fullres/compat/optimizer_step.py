"""Finishes an optimiser's update when its `step` returns, since fullres defers parts of it."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..dispatch.session import Session
from .declaration import patch


@patch("optimisers' updates")
def finishing_updates(session: Session) -> AbstractContextManager[Any]:
    """Run what is left of each update, in one pass over the parameters that are tiled."""

    def finish(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        engine = session.idle_engine()
        if engine is not None and engine.storages.virtual_bytes:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            states = [state for state in optimizer.state.values() if isinstance(state, dict)]
            buffers = [x for state in states for x in state.values() if isinstance(x, Tensor)]
            with session.working("the optimiser's step") as engine:
                engine.evaluate([*weights, *buffers])

    return register_optimizer_step_post_hook(finish)
