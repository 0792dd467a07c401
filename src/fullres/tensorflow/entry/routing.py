"""Decides who runs a graph: TensorFlow, as it would without a budget, or the interpreter."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ...dispatch.engine.engine import Engine
from ...dispatch.session import Session
from ...sizes import KIB, MIB
from ..core import op_types
from ..core.attributes import is_floating
from ..core.values import Value
from ..graph.peak_estimate import NativePeak, native_peak
from ..graph.schedule import Instruction, Schedule
from ..interpreter.containers import elements
from ..interpreter.placement import large_size
from ..resources import gpu, host_memory

_OP_BYTES = 24 * KIB  # This is an op's share of a graph, its copies and its executors.
_MARGIN = 1.25  # TensorFlow runs ops side by side and in an order of its own.


def engine_of(session: Session) -> Engine:
    """Return the engine. It is made when TensorFlow first has work that may be large."""
    engine = session.engine or session.engine_on(gpu.device_for(session))
    host_memory.report_libraries(session, engine)
    if not engine.backend.is_host:
        host_memory.keep_freed_batches()
    return engine


def smallest_concern(session: Session) -> int:
    """Return the bytes below which a tensor is never the engine's business."""
    return large_size(session.engine) if session.engine else min(session.settings.tile or MIB, MIB)


class GraphRoute:
    """Holds what is known about one graph. Once it has been interpreted, it always is."""

    def __init__(self, session: Session, schedule: Schedule) -> None:
        self.session, self.schedule = session, schedule
        self.is_interpreted = self._is_required = False
        self._fitting: dict[tuple[Any, ...], None] = {}  # the latest shapes that have fitted
        self._reference: tuple[list[int], NativePeak] | None = None  # with its inputs' bytes

    @cached_property
    def inputs(self) -> list[Instruction]:
        """Return the ops that fetch a batch and can run first, so that its shapes are known."""
        instructions, found = self.schedule.instructions, []
        for each in instructions:
            if op_types.is_input(each.op.type) and not each.op.controls:
                sources = [op for op, _ in each.op.inputs]
                has_no_inputs = all(not op.controls and not op.inputs for op in sources)
                if has_no_inputs or all(op.type == "IteratorFromStringHandleV2" for op in sources):
                    found.append(each)
        return found

    @cached_property
    def _fills_a_queue(self) -> bool:
        return any(each.op.type.startswith("QueueEnqueue") for each in self.schedule.instructions)

    @cached_property
    def _indexes(self) -> bool:
        """Tell whether the graph has an op that would accept more indices on a GPU."""
        return not self._fills_a_queue and any(
            op_types.is_indexing(op.type)
            and is_floating(op.attrs)
            and "CPU" not in op.node_def.device
            for op in self.schedule.all_ops()
        )

    def may_be_large(self, sizes: Callable[[], Sequence[int]]) -> bool:
        """Return False for a graph that is clearly no network's, given its arguments' sizes."""
        if self.schedule.has_layers or self._is_required:
            return True
        if self._indexes and gpu.is_in_use(self.session):
            return True
        return not self._fills_a_queue and max(sizes(), default=0) >= smallest_concern(self.session)

    def require_interpreter(self) -> None:
        """Never leave the graph to TensorFlow again, however small it is."""
        self.is_interpreted = self._is_required = True
        self._fitting.clear()

    def has_fitted(self, shapes: tuple[Any, ...]) -> bool:
        return shapes in self._fitting

    def leaves_room(self) -> bool:
        """Return whether a tape's backward pass will still have room after this forward call.

        The tape holds every activation in TensorFlow's memory, beside those of its other calls.
        """
        engine = self.session.engine
        if engine is None or self._reference is None or not engine.backend.is_host:
            return True
        pool, peak = engine.pool, self._reference[1]
        if peak.largest < large_size(engine) or pool.probe.used() + 2 * peak.nbytes <= pool.limit:
            return True
        with self.session.working("a graph"):
            host_memory.trim(engine)
        return 2 * (pool.held + peak.nbytes) <= pool.limit

    def fits(
        self, shapes: tuple[Any, ...], arguments: Sequence[Any],
        given: Mapping[Instruction, list[Value]],
    ) -> bool:  # fmt: skip
        """Return whether TensorFlow should run the graph on inputs of these `shapes`."""
        if not self.is_interpreted and shapes not in self._fitting:
            if self._fits(arguments, given):
                self._fitting[shapes] = None
                if len(self._fitting) > 256:
                    del self._fitting[next(iter(self._fitting))]
            else:
                self.is_interpreted = True
                self._fitting.clear()
        return not self.is_interpreted

    def _fits(self, arguments: Sequence[Any], given: Mapping[Instruction, list[Value]]) -> bool:
        engine = engine_of(self.session)
        on_gpu = not engine.backend.is_host
        ops = self.schedule.all_ops()
        if on_gpu and (self._indexes or any(op_types.is_spatial(op.type) for op in ops)):
            return False
        values = [v for group in (arguments, *given.values()) for a in group for v in elements(a)]
        sizes = [value.nbytes for value in values]
        if self._reference is not None and not (engine.forced or on_gpu):
            # Inference takes as long as a small step. Attention grows with the square.
            before, known = self._reference
            growth = max([1, *[now / max(then, 1) for now, then in zip(sizes, before)]])
            if growth == 1 or self._has_room(engine, known.nbytes * growth**2):
                return True
        peak = native_peak(self.schedule, arguments, given)
        if peak is None:
            return False
        self._reference = sizes, peak
        with self.session.working("a graph"):
            host_memory.exempt(self.session, engine, self._graph_bytes(peak))
        if peak.largest < large_size(engine):
            return True
        if on_gpu:
            return not (engine.forced or self.schedule.has_layers)
        return not engine.forced and self._has_room(engine, peak.nbytes)

    def _graph_bytes(self, peak: NativePeak) -> int:
        """Return about what TensorFlow holds for the graph's definition and its executors."""
        ops = list(self.schedule.all_ops())
        # A session keeps the initial values of the weights, but not of their slots, as constants.
        constants = peak.variables // 2 if any(op.in_session for op in ops) else 0
        return constants + _OP_BYTES * len(ops)

    def _has_room(self, engine: Engine, nbytes: float) -> bool:
        with self.session.working("a graph"):
            host_memory.trim(engine)
            return _MARGIN * nbytes <= engine.pool.limit - engine.pool.held
