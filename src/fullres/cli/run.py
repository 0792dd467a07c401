"""`fullres run` launches a program inside a budget."""

import argparse
import os
import sys
from functools import partial

from ..diagnostics.report.text import was_short
from ..errors import UsageError
from ..launch import exit_report, options, resolve, subprocesses, torch_install
from ..launch.other_frameworks import OtherFrameworks
from ..launch.progress import progress_line
from ..launch.run_script import Outcome, launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] {resolve.USAGE}"
    options.add_arguments(parser)
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="save a report as a page (.html) or as data (.json), however the program ends",
    )
    resolve.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    program = resolve.locate(args)
    settings = options.checked(args)
    if args.report is not None:
        exit_report.request(args.report)
    torch_install.require_torch()
    _check_gpu(args.device)
    from ..api import budget, enter_for_process, final_report, on_termination

    run, process = budget(**settings), os.getpid()
    stderr = sys.stderr  # the program may put a logger in its place
    others = OtherFrameworks()
    others.install()
    subprocesses.pass_on(settings)

    def announce(failure: str | None) -> None:
        if os.getpid() != process:  # A child of `os.fork` ends here too.
            return
        report = final_report(run, sys.argv[0], failure)
        if not subprocesses.only_launched() or was_short(report):
            # The first warning is far up in the log by now.
            warning = None if was_short(report) else others.warning
            exit_report.announce(report, stderr, subprocesses.own_rank(), instead=warning)

    if exit_report.is_requested():
        on_termination(partial(announce, exit_report.TERMINATED))
    with progress_line() as line:
        enter_for_process(run, line)
        outcome = launch(program)
    on_termination(lambda: None)
    announce(_failure(outcome))
    return outcome.conclude()


def _check_gpu(device: str | None) -> None:
    """Refuses a GPU that PyTorch cannot use. If none was named, the program may not want one."""
    if device == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if problem := torch_install.gpu_problem():
        if device is not None:
            raise UsageError(problem)
        print(f"fullres: {problem}", file=sys.stderr, flush=True)


def _failure(outcome: Outcome) -> str | None:
    if outcome.interrupted:
        return "Interrupted by Ctrl-C."
    if outcome.error:
        return outcome.error
    return f"The program ended with status {outcome.status}." if outcome.status else None
