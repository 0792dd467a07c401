"""What `fullres verify` does in the process of a dry run."""

from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from ..dry_run.child import Child
from ..dry_run.fake_cuda import FakeCuda
from .budgeted import Budgeted
from .record import StepRecorder


def observe(
    child: Child, float64: bool, perturbed: bool, options: dict[str, Any] | None, file: str
) -> NoReturn:
    """Records the program's first step in `file`. With `options`, it runs under that budget."""

    def finish() -> NoReturn:
        observed = recorder.observed()
        observed["remedies"] = tuple(budgeted.remedies()) if budgeted else ()
        observed["faked_cuda"] = fake_cuda.used
        torch.save(observed, file)
        child.finish({})

    recorder = StepRecorder("gradients", finish, float64, perturbed)
    fake_cuda, faking_cuda = FakeCuda(None, available=False), not torch.cuda.is_available()
    with ExitStack() as exits:
        budgeted = None if options is None else exits.enter_context(Budgeted(**options).active())
        if faking_cuda:
            exits.enter_context(fake_cuda.active())
        exits.enter_context(recorder.active())
        child.launch(faking_cuda)
        finish()
