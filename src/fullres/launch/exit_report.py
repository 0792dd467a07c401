"""Prints the report of a whole program, and writes the file of `fullres run --report`.

The file's name travels in the environment, so that the processes it starts write theirs too.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..diagnostics.report import Report, save
from ..errors import FullresError

_WANTED = "FULLRES_REPORT"
TERMINATED = "Ended by SIGTERM."


def is_requested() -> bool:
    return _WANTED in os.environ


def request(name: str) -> None:
    os.environ[_WANTED] = str(save.checked(name))


def announce(
    report: Report, stderr: TextIO | None, rank: int | None, *, is_child: bool = False,
    instead: str | None = None,
) -> None:  # fmt: skip
    """Print the summary and write the file, without changing the program's exit status."""
    summary = instead or str(report)
    if rank is not None:
        summary = summary.replace("fullres:", f"fullres, rank {rank}:", 1)
    text = "\n".join([summary, *deliver(report, rank, is_child), ""])
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # both may lead to one log
    if stderr is not None:
        with suppress(OSError, ValueError):
            print(text, end="", file=stderr, flush=True)  # in one piece, among other ranks


def deliver(report: Report, rank: int | None = None, is_child: bool = False) -> list[str]:
    """Write the file if one is wanted, and return the lines to print about it."""
    if not is_requested():
        return []
    path = Path(os.environ[_WANTED])
    if rank is not None or is_child:
        label = f"pid{os.getpid()}" if rank is None else f"rank{rank}"
        path = path.with_name(f"{path.stem}.{label}{path.suffix}")
    try:
        report.save(path)
    except FullresError as error:
        return [f"fullres: {error}"]
    return [f"  report     {path}"]
