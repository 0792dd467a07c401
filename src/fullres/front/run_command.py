"""`fullres run`: a program, launched inside a budget."""

import argparse
import os
import sys
from contextlib import suppress
from typing import TextIO

from ..errors import FullresError
from . import budget_options, target
from .launcher import launch
from .progress import progress_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] {target.USAGE}"
    budget_options.add_arguments(parser)
    target.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    program = target.locate(args)
    options = budget_options.checked(args)
    from .api import budget

    run, process = budget(**options), os.getpid()
    outcome, remarks = None, []
    stderr = sys.stderr  # the program may put a logger in its place
    with progress_line() as line:
        run._progress = line
        try:
            with run:
                outcome = launch(program)
        except FullresError as error:
            if outcome is None:
                raise
            # The program has done its work. Only its threads and exit handlers could miss these.
            remarks.append(f"fullres: some tensors got no memory after the program ended. {error}")
    if os.getpid() == process:  # a child of `os.fork` returns here too
        _say_last("\n".join([*remarks, str(run.report())]), stderr)
    return outcome.conclude()


def _say_last(text: str, stderr: TextIO | None) -> None:
    """A stream that is closed or broken must not change the program's exit status."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # both may lead to one log
    if stderr is not None:
        with suppress(OSError, ValueError):
            print(text, file=stderr, flush=True)
