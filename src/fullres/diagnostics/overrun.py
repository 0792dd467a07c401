"""Says when the measured peak has passed the budget: by how much, at which line and why.

A GPU's allocator is capped, but on the host any library can allocate between two ops and free the
memory before the next. So there a thread reads the process's memory, and notes the program's line.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import NamedTuple

from ..devices.cpu import ProcessProbe
from ..dispatch.engine.engine import Engine
from ..dispatch.session import Session
from ..sizes import format_size
from .source_location import SourceLocation, library_call, locate_op, users_line
from .warn import Notice

_INTERVAL = 0.02  # seconds


class _Sighting(NamedTuple):
    nbytes: int
    location: SourceLocation
    library_call: str | None
    in_an_op: bool


class OverrunWatch:
    """Follows one session. `sighting` is its highest reading above the limit so far."""

    def __init__(self) -> None:
        self.sighting: _Sighting | None = None

    @contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        """Run the thread. It starts before the first op, since a program loads its data first."""
        stop, process = threading.Event(), os.getpid()
        arguments = session, threading.get_ident(), stop
        thread = threading.Thread(None, self._poll, "fullres-peak", arguments, daemon=True)
        thread.start()
        try:
            yield
        finally:
            if os.getpid() == process:  # A forked child has no such thread.
                stop.set()
                thread.join()

    def review(self, engine: Engine, at_entry: int) -> Notice | None:
        """Return the warning, if the peak is above the limit. Tensors held `at_entry` bytes."""
        peak, limit = engine.final_peak or engine.backend.probe.peak(), engine.limit
        if peak <= limit:
            return None
        seen = self.sighting if engine.backend.is_host else None
        location = seen.location if seen else locate_op("")
        where = f"{'at' if seen else 'before'} {location.place}" if location.line else "in this run"
        is_in_tensors = 2 * engine.pool.untracked < limit
        began_high = is_in_tensors and peak < at_entry + limit // 2
        if at_entry > limit and (began_high or not engine.backend.is_host):
            where = "when the budget began"
            cause = (
                f"Tensors of {format_size(at_entry)} existed already. Make or load them inside the "
                "budget, where they can spill as they arrive"
            )
        elif seen and seen.in_an_op and is_in_tensors:
            cause = "An op took more working memory than fullres had foreseen. Please report this"
        else:
            who = f"`{seen.library_call}`" if seen and seen.library_call else "The program"
            cause = (
                f"{who} allocated memory outside PyTorch's ops, as NumPy and image readers do, and "
                "fullres can neither tile nor spill that. Load less at a time"
            )
        return Notice(
            "over budget",
            location,
            f"Memory peaked at {format_size(peak)} {where}, which is {format_size(peak - limit)} "
            f"over the budget of {format_size(limit)}. {cause}, or raise the budget.",
        )

    def _poll(self, session: Session, program: int, stop: threading.Event) -> None:
        while not stop.wait(_INTERVAL):
            engine, host = session.engine, session.host
            if engine is not None and not engine.backend.is_host:
                return
            if host is None or not isinstance(host.probe, ProcessProbe):
                continue
            if not session.is_busy and not _is_importing(program):
                host.probe.settle_imports()
            limit = engine.pool.limit if engine else session.settings.limit.nbytes or 0
            (now, peak), seen = host.probe.glance(), self.sighting
            # The blame only moves to a line at which memory is clearly higher than at the last.
            if now > seen.nbytes + limit // 16 if seen else peak > limit:
                self._note(peak, program, session.is_busy)

    def _note(self, reading: int, thread: int, in_an_op: bool) -> None:
        frame = sys._current_frames().get(thread)
        self.sighting = _Sighting(reading, users_line("", frame), library_call(frame), in_an_op)


def _is_importing(thread: int) -> bool:
    frames = walk_stack(sys._current_frames().get(thread))
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)
