"""A transient line that shows a long step is alive, on a terminal that the program also uses.

    epoch 3:  40%|####      |_      <- the program's cursor, which we always put back
    batch:    10%|#         |       <- rows that it has drawn below its cursor
    fullres: 12 s, pass 31, tile 7 of 40

The line is erased before anything that the program writes reaches the terminal.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_PATIENCE = 2.0  # seconds of tiles with no word from the program
_LONG_PASS = 5.0  # seconds, after which its rate says how long it will take
_REFRESH = 0.2
_ROW_MOVES = re.compile(rb"\n|\x1b\[(\d*)([AF])")
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4


class ProgressLine:
    """Draws the line. The engine calls it before each tile."""

    def __init__(self, terminal: int, clock: Callable[[], float]) -> None:
        self._terminal, self._clock = terminal, clock
        self._began: float | None = None
        self._due = self._pass_began = 0.0
        self._passes = 0
        self._rows_in_use = 0  # below the cursor
        self._shown = self._closed = False

    def __call__(self, done: int, total: int) -> None:
        now, began = self._clock(), self._began
        if done == 0:
            self._pass_began = now
        if began is None:
            self._began, self._due, self._passes = now, now + _PATIENCE, 1
            return
        self._passes += done == 0
        if now >= self._due:
            self._due, self._shown = now + _REFRESH, True
            text = f"fullres: {now - began:.0f} s, pass {self._passes}, tile {done + 1} of {total}"
            if done and (taken := now - self._pass_began) >= _LONG_PASS:
                text += f", {taken * (total - done) / done:.0f} s left in this pass"
            self._draw(text)

    def make_way(self, output: bytes = b"") -> None:
        """Erase the line, because the program is about to write `output`."""
        self._began = None
        if self._shown:
            self._shown = False
            self._draw("")
        for move in _ROW_MOVES.finditer(output):
            rise = int(move[1] or 1) if move[2] else -1
            self._rows_in_use = max(0, self._rows_in_use + rise)

    def close(self) -> None:
        """Stop drawing for good, since the file descriptor may soon be another file's."""
        self.make_way()
        self._closed = True

    def _draw(self, text: str) -> None:
        if self._closed:
            return
        with suppress(OSError):  # a terminal that has gone away must not stop the training
            columns, rows = os.get_terminal_size(self._terminal)
            down = self._rows_in_use + 1
            if 0 < rows <= down:
                return
            # Scroll first, keeping the column: a saved position does not move with the text.
            room = "\x1bD" * down + f"\x1b[{down}A"
            line = f"\x1b7\x1b[{down}B\r{text[: (columns or 80) - 1]}\x1b[K\x1b8"
            os.write(self._terminal, (room + line).encode())


@contextmanager
def progress_line(clock: Callable[[], float] = time.monotonic) -> Iterator[ProgressLine | None]:
    """Yield the line, or None unless standard error is a terminal that can move its cursor."""
    first = os.environ.get("LOCAL_RANK", "0") == "0"  # all ranks of a machine share its terminal
    if not first or not _is_terminal(sys.stderr) or not _understands_escapes(sys.stderr.fileno()):
        yield None
        return
    with ExitStack() as exits:
        terminal = os.dup(sys.stderr.fileno())  # the program may redirect the original
        exits.callback(os.close, terminal)
        line = ProgressLine(terminal, clock)
        exits.callback(line.close)
        for file in {_lowest_layer(s) for s in (sys.stdout, sys.stderr) if _is_terminal(s)}:
            exits.enter_context(_announcing_writes(file, line))
        yield line


@contextmanager
def _announcing_writes(file: Any, line: ProgressLine) -> Iterator[None]:
    # At the bottom of the stream, so that `sys.stdout` stays the object it was, and so that we
    # also hear from those who keep its `write` method, as tqdm does, or use its buffer.
    write = file.write

    def announce_and_write(data: Any) -> Any:
        line.make_way(data.encode(errors="replace") if isinstance(data, str) else bytes(data))
        return write(data)

    file.write = announce_and_write
    try:
        yield
    finally:
        del file.write


def _lowest_layer(stream: Any) -> Any:
    buffer = getattr(stream, "buffer", stream)
    return getattr(buffer, "raw", buffer)


def _is_terminal(stream: Any) -> bool:
    try:
        return os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):  # None, closed, or not a file
        return False


def _understands_escapes(terminal: int) -> bool:
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        kernel, mode = ctypes.windll.kernel32, ctypes.c_ulong()
        console = ctypes.c_void_p(msvcrt.get_osfhandle(terminal))
        return bool(
            kernel.GetConsoleMode(console, ctypes.byref(mode))
            and kernel.SetConsoleMode(console, mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)
        )
    else:
        return os.environ.get("TERM") != "dumb"
