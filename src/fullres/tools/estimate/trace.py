"""Gets the profile of a step: from its shapes, or from one real step under a budget."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from ...api import Run, budget
from ...diagnostics.source_location import SourceLocation
from ...dispatch.session import Session
from ...errors import UsageError
from ...sizes import format_size
from ..dry_run.fake_cuda import FakeCuda
from ..dry_run.step_hooks import MOST_PASSES, FirstStep
from .fake_run import FakeRun
from .memory_trace import MemoryTrace
from .profile import Profile
from .summary import profile_of, short_location

_TILE = "8MiB"  # forced, since a resident tensor that a lazy op reads would live too long
# These are the functions as they were before `FakeCuda` replaced them.
_has_gpu = torch.cuda.is_available


class Measurement:
    """Traces one step. `finish` gets the profile when the step ends, and does not return."""

    def __init__(self, finish: Callable[[Profile], NoReturn], wants_card: bool) -> None:
        self._trace, self._wants_card = MemoryTrace(), wants_card
        self._step = FirstStep(
            "update", lambda: finish(self.profile()), after_backward=self._trace.mark_gradients
        )
        self._fake_run: FakeRun | None = None
        self._notes: list[str] = []

    @property
    def used_dummies(self) -> bool:
        """Tells whether a failure might be due to the dummy values."""
        return self._fake_run is not None and self._fake_run.used_dummies

    @property
    def passes(self) -> int:
        return self._step.passes

    @contextmanager
    def from_shapes(self, give_up: Callable[[str], NoReturn]) -> Iterator[None]:
        """Traces a step with fake tensors, and calls `give_up` if it needs their values."""

        def needs_values(location: SourceLocation) -> NoReturn:
            give_up(depends_on_data(location))

        if Session.in_a_budget():
            raise UsageError("An estimate cannot be made inside a budget. Call it before.")
        self._fake_run = FakeRun(self._trace, needs_values)
        with ExitStack() as exits:
            if not torch.cuda.is_initialized():  # else the model may be on the GPU already
                available = self._wants_card or torch.cuda.is_available()
                exits.enter_context(FakeCuda(self._trace, available).active())
            exits.enter_context(self._fake_run.active())
            exits.enter_context(self._step.installed())
            yield

    @contextmanager
    def for_real(self, why: str) -> Iterator[None]:
        """Traces a step with real values. Enter it inside `real_budget`."""
        self._notes.append(real_step_note(why))
        with ExitStack() as exits:
            if not torch.cuda.is_available():
                exits.enter_context(FakeCuda(self._trace, self._wants_card).active())
            exits.enter_context(self._trace.recording())
            exits.enter_context(self._step.installed())
            yield

    def profile(self) -> Profile:
        trace, step, notes = self._trace, self._step, self._notes
        trace.close(step.stepped)
        if not step.passes and not step.stepped:
            notes.append("There was no backward pass, so this is not a training step.")
        elif not step.stepped:
            sizes = [life.nbytes for life in trace.lives if life.kind == "gradients"]
            within = f" within {MOST_PASSES} backward passes" if step.passes >= MOST_PASSES else ""
            notes.append(
                f"No optimiser stepped{within}. Momentum would add {format_size(sum(sizes))}, "
                "and Adam twice that."
            )
        if self._fake_run is not None and self._fake_run.dummy_reads:
            first = self._fake_run.dummy_reads[0]
            notes.append(
                f"The step reads its own results at {short_location(first.file, first.line)}, and "
                "got dummy values. If they choose what runs next, a real step may differ."
            )
        if self._wants_card and not any(life.on_gpu for life in trace.lives):
            notes.append("The step put nothing on a GPU, so all its tensors were counted.")
        return profile_of(trace, "shapes" if self._fake_run else "real step", notes)


def depends_on_data(location: SourceLocation) -> str:
    place = short_location(location.file, location.line)
    return f"The shape of what `{location.op}` returns at {place} depends on the data"


def real_step_note(why: str) -> str:
    return f"{why}, so these figures come from one real step under a budget."


def real_budget(options: dict[str, Any]) -> Run:
    """Returns the budget for a real step. `options` name no device, since the GPU may be fake."""
    return budget(**options, tile=_TILE)


def gpu_memory_here() -> int | None:
    """Asks the runtime, since the rest of `torch.cuda` may be answering for a fake GPU."""
    return torch.cuda.cudart().cudaMemGetInfo(0)[1] if _has_gpu() else None
