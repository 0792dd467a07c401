"""What `fullres verify` does in the process of a dry run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from ..dry_run.child import Child
from ..dry_run.fake_cuda import FakeCuda
from .budgeted import Budgeted
from .record import Observed, StepRecorder


def observe(
    child: Child, float64: bool, perturbed: bool, options: dict[str, Any] | None, file: str
) -> NoReturn:
    """Record the program's first step in `file`. With `options`, it runs under that budget."""

    def finish(observed: Observed) -> NoReturn:
        observed["strategies"] = tuple(budgeted.work()) if budgeted else ()
        observed["faked_cuda"] = fake_cuda.used
        torch.save(observed, file)
        child.finish({})

    fake_cuda, faking_cuda = FakeCuda(None, available=False), not torch.cuda.is_available()
    with ExitStack() as exits:
        budgeted = None if options is None else exits.enter_context(Budgeted(**options).active())
        if child.framework == "tensorflow":
            _observe_tensorflow(child, float64, perturbed, finish)
        if faking_cuda:
            exits.enter_context(fake_cuda.active())
        recorder: StepRecorder = StepRecorder(
            "gradients", lambda: finish(recorder.observed()), float64, perturbed
        )
        exits.enter_context(recorder.active())
        child.launch(faking_cuda)
        finish(recorder.observed())


def _observe_tensorflow(
    child: Child, float64: bool, perturbed: bool, finish: Callable[[Observed], NoReturn]
) -> NoReturn:
    def begin(_: Any) -> None:
        from .tensorflow_record import TensorFlowRecorder

        TensorFlowRecorder(finish, float64, perturbed).install()

    child.on_tensorflow(begin)
    child.launch(faking_cuda=False)
    child.fail("The step made no gradients, so there is nothing to compare.")
