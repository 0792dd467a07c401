"""The `fullres` command: picks a subcommand, and turns our errors into one line."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from ..errors import CLOSED_PIPE, FullresError
from ..version import __version__

# Each module has `add_arguments(parser)` and `main(args) -> int`. All are imported to build the
# help, so they import PyTorch inside `main` only.
_SUBCOMMANDS = {
    "run": (".run", "Run a training script, unedited, inside a memory budget."),
    "estimate": ("..tools.estimate.cli", "Predict a step's memory, without a GPU or the memory."),
    "verify": ("..tools.verify.cli", "Check on your own script that tiles give the same step."),
    "demo": ("..tools.demo.cli", "Train a small network with and without a budget, and compare."),
    "doctor": ("..tools.doctor.cli", "Check this machine, and a tiled and spilled step on it."),
    "explain": ("..tools.explain.cli", "Say what ran out in an out-of-memory log, and what to do."),
}
_BAD_INPUT = 2  # as argparse and python have it


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # With abbreviations, a script's own `--d` would be refused as one of our two options.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parser() -> _Parser:
    parser = _Parser(
        prog="fullres",
        description="Train unedited PyTorch code at full resolution inside a memory budget.",
    )
    parser.add_argument(
        "--version", action="version", version=f"fullres {__version__}", default=None
    )
    subparsers = parser.add_subparsers(dest="subcommand", title="commands", metavar="COMMAND")
    for name, (home, summary) in _SUBCOMMANDS.items():
        module = import_module(home, __package__)
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run_subcommand(argv)
        finally:
            with suppress(AttributeError, ValueError):  # a program may have closed or removed it
                sys.stdout.flush()
    except BrokenPipeError:
        _discard_unwritten()
        return CLOSED_PIPE


def _discard_unwritten() -> None:
    """Points closed pipes at the null device, so that Python's last flush does not complain."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_subcommand(argv: Sequence[str] | None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.subcommand is None:
        parser.print_help(sys.stderr)
        return _BAD_INPUT
    try:
        return args.main(args)
    except FullresError as error:
        print(f"fullres {args.subcommand}: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        _hide_next_traceback()
        raise


def _hide_next_traceback() -> None:
    """Lets Ctrl-C reach the interpreter quietly.

    It then runs the exit handlers and dies of the signal, which is what stops a shell's loop.
    No exit status can stand in for that.
    """
    previous = sys.excepthook

    def restore(*exception: object) -> None:
        sys.excepthook = previous

    sys.excepthook = restore
