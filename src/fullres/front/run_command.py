"""`fullres run`: a program, launched inside a budget."""

import argparse
import os
import sys

from . import budget_options, ranks, target
from .frameworks import OtherFrameworks
from .launcher import Outcome, launch
from .progress import progress_line
from .report import ending


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] {target.USAGE}"
    budget_options.add_arguments(parser)
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="save a report as a page (.html) or as data (.json), however the program ends",
    )
    target.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    program = target.locate(args)
    options = budget_options.checked(args)
    if args.report is not None:
        ending.request(args.report)
    from .api import budget

    run, process = budget(**options), os.getpid()
    stderr = sys.stderr  # the program may put a logger in its place
    others = OtherFrameworks()
    others.watch()
    ranks.pass_on(options)
    with progress_line() as line:
        run._progress = line
        run._stay()  # so no tensor has to come back for the program's threads and exit handlers
        outcome = launch(program)
    if os.getpid() == process:  # a child of `os.fork` returns here too
        report = ending.final_report(run, sys.argv[0], _failure(outcome))
        if ranks.only_launched() and not report.ops_tiled:
            return outcome.conclude()
        # The first notice is far up in the log by now.
        notice = None if report.ops_tiled else others.notice
        ending.announce(report, stderr, ranks.own_rank(), instead=notice)
    return outcome.conclude()


def _failure(outcome: Outcome) -> str | None:
    if outcome.interrupted:
        return "Interrupted by Ctrl-C."
    if outcome.error:
        return outcome.error
    return f"The program ended with status {outcome.status}." if outcome.status else None
