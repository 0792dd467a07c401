"""`fullres.verify`."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

import torch
from torch import nn

from ...dispatch.session import Session
from ...errors import UsageError
from ...memory.oom import is_oom
from ...sizes import parse_size
from ..dry_run.snapshot import Snapshot
from ..dry_run.step_hooks import StepOver
from .budgeted import Budgeted
from .record import Observed, StepRecorder
from .result import Verification
from .runs import PLAIN, FailedInFloat64, Way, too_large, verification


def verify(
    model: nn.Module, step: Callable[[], object], *, tile: int | str | None = None
) -> Verification:
    """Check that a step gives the same loss, gradients and buffers in tiles as without fullres.

    The step runs three times from the present random state, in float64 if it can: twice without
    fullres and once with tiles forced. On a GPU, a fourth run swaps and recomputes untiled tensors.
    The step must fit without fullres. The model, its gradients, optimisers and the random state are
    left as they were.

    Args:
        model: The module whose gradients and buffers to compare. Others that run are compared too.
        step: Returns the loss, or calls `backward` itself and is stopped there.
        tile: The size of the tiles. By default, a small part of the largest activation.
    """
    if not isinstance(model, nn.Module) or isinstance(step, nn.Module) or not callable(step):
        raise UsageError(
            "`verify` takes a module and a function that gives its loss. For example: "
            "fullres.verify(model, lambda: criterion(model(x), y))"
        )
    if Session.in_a_budget():
        raise UsageError("`verify` needs plain runs, so call it outside the budget.")
    size = None if tile is None else parse_size(tile, "tile", relative=False).nbytes
    snapshot, first = Snapshot(), True
    device = next((weight.device for weight in model.parameters() if weight.is_cuda), None)

    def run(float64: bool, way: Way = "without fullres", tile: int | None = None) -> Observed:
        nonlocal first
        may_narrow, first = first, False
        recorder = StepRecorder("backward", _stop, float64, perturbed=way == "again")
        budgeted = None if way in PLAIN else Budgeted(tile=tile, device=device)
        try:
            return _observe(model, step, snapshot, recorder, budgeted)
        except Exception as error:
            if way in PLAIN and isinstance(error, RuntimeError) and is_oom(error):
                raise too_large() from error
            if not may_narrow:
                raise
            said = str(error).strip().partition("\n")[0]
            raise FailedInFloat64(f"{type(error).__name__}: {said}") from None
        finally:
            snapshot.restore()

    return verification(run, size)


def _stop() -> NoReturn:
    raise StepOver


def _observe(
    model: nn.Module, step: Callable[[], object], snapshot: Snapshot, recorder: StepRecorder,
    budgeted: Budgeted | None,
) -> Observed:  # fmt: skip
    with ExitStack() as exits:
        if budgeted:
            exits.enter_context(budgeted.active())
        exits.enter_context(snapshot.copying_on_write())
        exits.enter_context(recorder.active())
        recorder.adopt(model, name="")
        with suppress(StepOver), torch.enable_grad():
            loss = step()
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                # A plain sum would give every element the same gradient, and hide a mix-up.
                weights = torch.arange(loss.numel(), device=loss.device).cos().view(loss.shape)
                loss.backward(weights.to(loss.dtype))
        observed = recorder.observed()
        observed["strategies"] = tuple(budgeted.work()) if budgeted else ()
    return observed
