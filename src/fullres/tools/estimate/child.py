"""What `fullres estimate` does in the process of a dry run."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ...api import Run, budget
from ...diagnostics.source_location import SourceLocation
from ...dispatch.calls.op_info import OpCall
from ...dispatch.pytorch import torch_private
from ...dispatch.storage.table import TRACKED
from ...memory.host_memory import host_memory
from ...sizes import MIB
from ..dry_run.child import Child
from ..dry_run.op_observer import observing, run
from .fake_run import FakeRun
from .memory_trace import MemoryTrace
from .profile import Profile
from .trace import Measurement, depends_on_data, gpu_memory_here, real_budget, real_step_note

if TYPE_CHECKING:
    from .tensorflow_trace import TensorFlowTrace


def from_shapes(child: Child, wants_card: bool) -> NoReturn:
    if child.framework == "tensorflow":
        _tensorflow_from_shapes(child, wants_card)
    finish = partial(_finish, child)
    measurement = Measurement(finish, wants_card)
    child.facts = lambda: {"used_dummies": measurement.used_dummies}
    with measurement.from_shapes(lambda why: child.finish({"needs_values": why})):
        child.launch(faking_cuda=True)
        finish(measurement.profile())


def for_real(
    child: Child, wants_card: bool, why: str, options: dict[str, Any], largest: int
) -> NoReturn:
    """`largest` is the size of the largest tensor that the run from shapes has come to."""
    if child.framework == "tensorflow":
        # A graph whose tensors are all smaller than a tile would be left to TensorFlow.
        tiled, trace = (
            budget(**options, tile=min(max(largest // 16, TRACKED), 8 * MIB)),
            MemoryTrace(),
        )
        with tiled, trace.recording():
            _trace_tensorflow(child, trace, tiled, wants_card, real_step_note(why), lambda _: None)
    finish = partial(_finish, child)
    measurement, faking_cuda = Measurement(finish, wants_card), not torch.cuda.is_available()
    with real_budget(options), measurement.for_real(why):
        child.launch(faking_cuda)
        finish(measurement.profile())


def _tensorflow_from_shapes(child: Child, wants_card: bool) -> NoReturn:
    def give_up(location: SourceLocation) -> NoReturn:
        child.finish({"needs_values": depends_on_data(location), **child.facts()})

    def past_the_engine(call: OpCall) -> Any:
        with torch_private.below_the_mode():
            return run(call)

    # The budget only makes TensorFlow's ops turn into ATen's. Its limit is a number, like the one
    # that the estimate names, so that it counts TensorFlow's own memory in the same way.
    tiled, trace = budget(host_memory().available, device="cpu", tile=TRACKED), MemoryTrace()
    fake_run = FakeRun(trace, give_up)
    child.facts = lambda: {
        "used_dummies": fake_run.used_dummies,
        "largest": max((life.nbytes for life in trace.lives), default=0),
        "touched": sum(op.nbytes for op in trace.ops),
    }
    with tiled, observing(past_the_engine), fake_run.active():
        _trace_tensorflow(
            child, trace, tiled, wants_card, None,
            lambda step: step.watch_shapes(lambda: bool(fake_run.dummy_reads), give_up),
        )  # fmt: skip


def _trace_tensorflow(
    child: Child, trace: MemoryTrace, tiled: Run, wants_card: bool, why_real: str | None,
    prepare: Callable[["TensorFlowTrace"], None],
) -> NoReturn:  # fmt: skip
    """Launches the program. It must import TensorFlow itself, after it has set its environment."""
    steps: list[TensorFlowTrace] = []

    def begin(_: Any) -> None:
        from .tensorflow_trace import TensorFlowTrace

        steps.append(TensorFlowTrace(trace, tiled, why_real, wants_card, partial(_finish, child)))
        prepare(steps[0])

    def on_op(call: OpCall) -> Any:
        for step in steps:
            step.register_weights(call)
        return run(call)

    child.on_tensorflow(begin)
    with observing(on_op, on_op):
        child.launch(faking_cuda=False)
        steps[0].end()


def _finish(child: Child, profile: Profile) -> NoReturn:
    child.finish({"profile": asdict(profile), "card": gpu_memory_here(), **child.facts()})
