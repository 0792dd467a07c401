"""Lets `DistributedDataParallel` train in a budget, whether it was built before or inside it.

DDP's reducer is C++ that compares the address of each gradient with that of its bucket, without an
op. So the buckets stay resident for good, and a gradient while the reducer copies it. Afterwards
the gradient may spill. Every PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped, wrapped_at

aten = torch.ops.aten
_HAS_DDP = torch.distributed.is_available()


@patch(
    "DistributedDataParallel",
    [*torch_private.BUCKET_ALLOCATORS, torch_private.BUCKET_READER] * _HAS_DDP,
    "It stops with an error once a gradient or a bucket has spilled.",
)
@contextmanager
def guarding_the_reducer(session: Session) -> Iterator[None]:
    """Patch DDP for a session."""
    if not _HAS_DDP:
        yield
        return
    known: WeakSet[DistributedDataParallel] = WeakSet()

    def hold(weight: Tensor) -> None:
        """Keep this gradient resident until the next one is ready. The reducer runs between."""
        held.close()
        if (gradient := _dense_gradient(weight)) is not None and session.idle_engine():
            with session.working("DistributedDataParallel") as engine:
                held.enter_context(engine.materializer.exposed([gradient]))

    def forward(original: Any, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
        held.close()
        weights = [weight for weight in parallel.parameters() if weight.requires_grad]
        if parallel not in known and hasattr(parallel, "reducer"):
            known.add(parallel)
            with torch_private.Mode(_export_buckets).pushed():
                torch_private.zeros_like_buckets(parallel.reducer)
            # With a static graph, the reducer reads all gradients at the end of the first pass.
            hook = _export_gradient if parallel.static_graph else hold
            for weight in weights:
                undo.callback(weight.register_post_accumulate_grad_hook(hook).remove)
        if parallel.find_unused_parameters or parallel.static_graph:
            for weight in weights:  # The reducer reads an unused weight's old gradient unannounced.
                _export_gradient(weight)
        return original(parallel, *args, **kwargs)

    def allocate_buckets(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.Mode(_export_buckets).pushed():
            return original(*args, **kwargs)

    with ExitStack() as undo, ExitStack() as held:
        undo.enter_context(wrapped(DistributedDataParallel, "forward", forward))
        for name in torch_private.BUCKET_ALLOCATORS:
            undo.enter_context(wrapped_at(name, allocate_buckets))
        yield


def _export_buckets(op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op of the reducer, and keep any bucket that it shows at its address for good."""
    # No call returns the buckets, but one passes each to `zeros_like`. Its result is not needed.
    result = args[0] if op is aten.zeros_like.default else op(*args, **kwargs)
    if op in (aten.zeros_like.default, aten.empty.memory_format):
        result.data_ptr()
    return result


def _export_gradient(weight: Tensor) -> None:
    if (gradient := _dense_gradient(weight)) is not None:
        gradient.data_ptr()


def _dense_gradient(weight: Tensor) -> Tensor | None:
    return None if weight.grad is None or weight.grad.is_sparse else weight.grad
