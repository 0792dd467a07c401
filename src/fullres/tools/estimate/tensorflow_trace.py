"""Gets the profile of a TensorFlow step, from the ATen ops that it is translated into.

Tiles are forced, so that every op on a large tensor is translated. The variables stay in
TensorFlow, where the trace does not see them, and are added from their shapes.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NoReturn

from ...api import Run
from ...compat.patch import wrap
from ...diagnostics.source_location import SourceLocation
from ...dispatch.calls.op_info import OpCall
from ...dispatch.session import Session
from ...tensorflow.core.kernel import Kernel
from ...tensorflow.core.tf_private import tf
from ...tensorflow.interpreter import placement
from ...tensorflow.interpreter.placement import Placement
from ..dry_run.tensorflow_step import TensorFlowStep
from .memory_trace import Kind, Lifetime, MemoryTrace
from .profile import Profile
from .summary import profile_of

_SIZED_BY_DATA = re.compile(r"NonMaxSuppression|^Where$|^Unique|^DynamicPartition$")


class TensorFlowTrace:
    """`finish` gets the profile when the step ends, and does not return."""

    def __init__(
        self, trace: MemoryTrace, run: Run, why_real: str | None, wants_card: bool,
        finish: Callable[[Profile], NoReturn],
    ) -> None:  # fmt: skip
        self._trace, self._run, self._why_real = trace, run, why_real
        self._wants_card, self._finish = wants_card, finish
        self._step = TensorFlowStep(self._after_gradients)
        self._shapes: set[tuple[int, ...]] = set()
        self._counted, self._has_trained = 0, False
        self._step.install()
        wrap(tf.GradientTape, "__enter__", self._begin_tape)
        wrap(placement, "is_gpu", lambda original, engine: False)  # It would keep the variables.

    def watch_shapes(
        self, has_dummies: Callable[[], bool], give_up: Callable[[SourceLocation], NoReturn]
    ) -> None:
        """Call `give_up` where dummy values could decide the shape of a result in TensorFlow."""

        def checked(run: Any, owner: Placement, kernel: Kernel, inputs: Any) -> Any:
            results = run(owner, kernel, inputs)  # This is what reads the values.
            if _SIZED_BY_DATA.search(kernel.type) and has_dummies():
                give_up(kernel.location)
            return results

        wrap(Placement, "in_tensorflow", checked)

    def register_weights(self, call: OpCall) -> None:
        """Mark the operands that came from TensorFlow and have the shape of a variable."""
        if len(variables := self._step.variables) != self._counted:
            self._counted, self._shapes = len(variables), set(map(_shape, variables.values()))
        for tensor in call.tensors:
            if tensor.dim() and tuple(tensor.shape) in self._shapes:
                life = self._trace.life(tensor)
                if life is not None and life.place is None:
                    life.kind = "weights"
                    if self._trace.began is None:
                        self._trace.began = len(self._trace.ops)

    def end(self) -> NoReturn:
        """Finish with the step as far as it has come."""
        trace, notes = self._trace, [self._why_real] if self._why_real else []
        trace.close([])
        variable_bytes, gradient_bytes = self._add_variables()
        if not self._has_trained:
            notes.append("There was no backward pass, so this is not a training step.")
        profile = profile_of(trace, "real step" if self._why_real else "shapes", notes)
        for whole in self._run.report().ops_whole:
            if whole.largest_bytes > profile.unsplit:
                place = f"`{whole.op}` at {whole.where}"
                profile = replace(profile, unsplit=whole.largest_bytes, unsplit_op=place)
        if not (self._wants_card or profile.on_card):
            # On a CPU, TensorFlow's own memory is in the budget: variables, graphs and queues.
            own = max(_memory_outside_the_engine(), variable_bytes)
            weight_bytes = profile.at_most.weights_bytes  # Every budget has room for these anyway.
            profile = replace(
                profile,
                unspillable=profile.unspillable + own + gradient_bytes - weight_bytes,
                with_workspaces=profile.with_workspaces + own - variable_bytes,
            )
        self._finish(profile)

    def _after_gradients(self, session: Any) -> None:
        self._has_trained = True
        if not self._step.is_eager:  # else the optimiser is yet to step
            self.end()

    def _begin_tape(self, original: Any, tape: Any) -> Any:
        if self._has_trained and tf.executing_eagerly():
            self.end()
        return original(tape)

    def _add_variables(self) -> tuple[int, int]:
        """Put the variables and their gradients in place of the trace's copies of them."""
        trace, variables = self._trace, [*self._step.variables.values()]
        trained = [variable for variable in variables if variable.trainable]
        shapes, on_gpu = set(map(_shape, trained)), any(life.on_gpu for life in trace.lives)
        sizes, last = set(map(_nbytes, trained)), max(0, len(trace.ops) - 1)
        births, kept = defaultdict[int, list[int]](list), []
        for life in trace.lives:
            if life.born >= (trace.backward_began or last + 1) and life.nbytes in sizes:
                births[life.nbytes].append(life.born)
            elif life.kind != "weights":
                kept.append(life)
        for variable in variables:
            # An optimiser's slot has its weight's shape, as the statistics of a batch norm do too.
            is_slot = not variable.trainable and _shape(variable) in shapes
            kind: Kind = "optimizer" if is_slot and "moving_" not in variable.name else "weights"
            kept.append(Lifetime(_nbytes(variable), 0, on_gpu, kind=kind))
        gradients = [*map(_nbytes, trained)] if self._has_trained else []
        for nbytes in gradients:
            born = births[nbytes].pop(0) if births[nbytes] else last
            kept.append(Lifetime(nbytes, born, on_gpu, kind="gradients"))
        trace.lives = kept
        return sum(map(_nbytes, variables)), sum(gradients)


def _memory_outside_the_engine() -> int:
    session = Session.current
    if session is None or session.engine is None:
        return 0
    with session.working("an estimate") as engine:
        engine.pool.measure()
        return engine.pool.untracked


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.shape.as_list()) if variable.shape.is_fully_defined() else ()


def _nbytes(variable: Any) -> int:
    return prod(_shape(variable)) * int(variable.dtype.base_dtype.size)
