"""The engine's observer: it samples memory, tells steps apart, and gives the warnings."""

import logging
from bisect import bisect
from threading import get_ident
from time import perf_counter
from typing import ClassVar

import torch

from ..dispatch.calls.op_info import OpCall
from ..dispatch.engine.engine import Engine
from ..dispatch.execute.lazy import Built
from ..dispatch.pytorch import torch_private
from ..ir.node import Node, next_serial
from ..sizes import format_size
from .backward_lines import BackwardLines
from .input_size import LAYERS, Inputs, operands
from .leaks import LeakDetector
from .op_stats import OpStats
from .overrun import OverrunWatch
from .timeline import FINEST, Point, Timeline
from .unused_graphs import UnusedGraphs
from .warn import Notice

# A budget with this many steps or forward passes at most may be one of many around a loop's body.
_BRIEF = 2


class Monitor:
    """Implements the engine's `Observer`, and holds what a report is made from."""

    # A brief budget leaves its detectors here, so that the next one can go on with them.
    _handed_on: ClassVar[tuple[LeakDetector, UnusedGraphs] | None] = None

    def __init__(self, engine: Engine, overrun: OverrunWatch) -> None:
        self._engine, self.storages, self.pool = engine, engine.storages, engine.pool
        engine.executor.timers.on_task = self._before_task
        self.op_stats, self.timeline, self.inputs = OpStats(), Timeline(), Inputs()
        self.locate = BackwardLines().locate
        self.leaks, self.graphs = Monitor._handed_on or (LeakDetector(), UnusedGraphs())
        Monitor._handed_on = None
        self.notices: list[Notice] = []
        self.backward_passes = 0
        self.plain_peak = 0  # These are the most bytes of tensors that plain PyTorch would hold.
        self.in_backward: bool | None = None
        self._overrun, self._warned_of_peak = overrun, False
        self._used_at_entry = self.pool.probe.used()
        self._began = self._next_sample = perf_counter()
        self._in_backward = self._ends_step = self._ended = self._told_price = False
        self._tracing = self.leaks.is_tracing
        self._trainer: int | None = None  # Other threads, such as a loader's, make no steps.
        self._plain_since_sample = 0
        # The work of a backward pass is done long after its ops are called. For each op this holds
        # the serial of its first node and the bytes alive, so that the timeline can show them then.
        self._called: list[tuple[int, int]] = []
        self._replayed = self._looks = 0
        # A GPU's ops are queued within microseconds, so that most need no look at the clock.
        self._looks_per_reading = 16 if engine.backend.is_asynchronous else 1
        self._counts_at_entry = self.leaks.step, self.graphs.passes

    @staticmethod
    def of(engine: Engine) -> "Monitor":
        """Return the monitor of an engine that `fullres.budget` made."""
        assert isinstance(engine.observer, Monitor)
        return engine.observer

    def deferred(self, built: Built) -> None:
        self.op_stats.ran_tiled(built)

    def ran_untiled(self, op: str, nbytes: int) -> None:
        self.op_stats.ran_untiled(self.locate(op), nbytes)

    def memory_changed(self) -> None:
        self._look()

    def backward_ended(self) -> None:
        """Tell the price once, when the first steps are over and later ones have been timed."""
        engine = self._engine
        if not self._told_price and engine.pace.timed_steps > 2:
            self._told_price, usage = True, engine.usage()
            places = {"RAM": usage.peak_host_bytes, "disk": usage.peak_disk_bytes}
            held = "".join(f" and {format_size(n)} of {name}" for name, n in places.items() if n)
            logging.getLogger("fullres").warning(
                "fullres: training in a budget of %s%s, about %.1f times as long as with enough "
                "memory", format_size(engine.limit), held, engine.pace.quickest().slowdown,
            )  # fmt: skip

    def passed_unseen(self) -> None:
        self.backward_passes += 1

    def before_op(self, call: OpCall) -> None:
        alive, name = self._look(), call.info.name
        if self._overrun.sighting is not None and not self._warned_of_peak:
            self._review_peak()
        in_backward = torch_private.backward_pass() >= 0
        if not in_backward:
            if name in LAYERS and torch.is_grad_enabled():
                self._trainer = get_ident()
            elif self._trainer not in (None, get_ident()):
                return
        if in_backward is not self.in_backward:
            if in_backward is not self._in_backward:
                self._turn(in_backward)
            if self._tracing:
                self.leaks.trace(self.storages, name)
                self._tracing = self.leaks.is_tracing
            self.in_backward = None if self._tracing else in_backward
        if in_backward:
            if self.storages.virtual_bytes:
                self._called.append((next_serial(), alive))
            return
        graphs, recording = self.graphs, torch.is_grad_enabled()
        if recording and graphs.current is not None:
            graphs.follow(graphs.current, call, alive)
        if name in LAYERS:
            data, weight = operands(call)
            if not data.is_nested:
                self.inputs.see(name, data, weight)
                if recording:
                    self._tell(graphs.see_layer(name, weight, alive, self.pool.limit))

    def close(self) -> None:
        self.sample()
        if not self._ended:
            self._review_loop()
        self._review_peak()

    def sample(self) -> None:
        """Add a point to the timeline."""
        now, pool, storages = perf_counter(), self.pool, self.storages
        plain = max(self._plain_since_sample, storages.nbytes + storages.virtual_bytes)
        self.timeline.add(Point(now - self._began, max(0, pool.probe.used()), plain, pool.away))
        self.plain_peak = max(self.plain_peak, plain)
        self._next_sample, self._plain_since_sample = now + FINEST, 0

    def age(self) -> float:
        """Return the seconds since the engine was made, which the timeline counts from."""
        return perf_counter() - self._began

    def end_program(self, failed: bool) -> None:
        """Note that no backward pass is to come. What this finds goes to the report only."""
        self._ended = True
        if not failed and (notice := self.graphs.review(final=True)):
            self.notices.append(notice)
        self._review_peak(warn=False)

    def note_failure(self) -> None:
        """Note that an error ends the budget. Graphs that it leaves unused are no leak."""
        self._ended = True

    def _look(self) -> int:
        """Take a sample if one is due, and return the bytes of the large tensors that are alive."""
        storages = self.storages
        if (alive := storages.nbytes + storages.virtual_bytes) > self._plain_since_sample:
            self._plain_since_sample = alive
        self._looks += 1
        if not self._looks % self._looks_per_reading and perf_counter() >= self._next_sample:
            self.sample()
        return alive

    def _review_peak(self, warn: bool = True) -> None:
        """Warn of the first overrun, and keep the highest for the report."""
        notice = self._overrun.review(self._engine, self._used_at_entry)
        if notice is None:
            self._overrun.sighting = None  # The limit was not known yet when that was seen.
            return
        self.notices = [*(other for other in self.notices if other.kind != notice.kind), notice]
        is_first, self._warned_of_peak = not self._warned_of_peak, True
        if is_first and warn:
            notice.warn()

    def _review_loop(self) -> None:
        if self._in_backward:
            self._turn(False)
        # If there was no backward pass so far, one may be meant to come after the budget.
        self._tell(self.graphs.review(final=self.backward_passes > 0))
        steps, passes = self._counts_at_entry
        if max(self.leaks.step - steps, self.graphs.passes - passes) <= _BRIEF:
            self.leaks.leave()
            self.graphs.leave()
            Monitor._handed_on = self.leaks, self.graphs

    def _before_task(self, node: Node) -> None:
        if self._called:
            if place := bisect(self._called, (node.serial, 0)):
                self._replayed = self._called[place - 1][1]
            alive = self._replayed or self._called[0][1]
            self._plain_since_sample = max(self._plain_since_sample, alive)
        self._look()

    def _turn(self, in_backward: bool) -> None:
        """Change from the forward phase to the backward phase, or back."""
        self._in_backward, self._called, self._replayed = in_backward, [], 0
        if in_backward:
            self.backward_passes += 1
            # With `create_graph`, a backward pass is part of a larger forward pass.
            self._ends_step = not torch.is_grad_enabled()
            self.inputs.begin_step()
            self._tell(self.graphs.begin_backward())
        elif self._ends_step:
            notice = self.leaks.end_step(self.storages)
            self._tracing = self.leaks.is_tracing
            self._tell(notice)

    def _tell(self, notice: Notice | None) -> None:
        if notice is not None:
            self.notices.append(notice)
            notice.warn()
