"""`fullres estimate`: the first step of a program, predicted."""

import argparse
from functools import partial
from typing import Any

from ...launch import options
from ..dry_run import parent
from ..output import print_result
from .forecast import Question, estimate_of
from .profile import Profile

_CHILD = f"{__package__}.child"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--card",
        metavar="SIZE",
        help="the memory of the GPU that it should fit, such as 8GB (default: this machine's)",
    )
    options.add_arguments(
        parser,
        budget="the budget for which to predict spill and slowdown (default: all that the card "
        "has room for, or without one the smallest that would do)",
        device="with cuda, the program is told that there is a GPU, as with --card",
        tile=None,
    )
    parent.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    dry_runs = parent.DryRuns(args)
    question = Question.read(
        args.budget, args.card, args.device, args.host_limit, args.disk_limit, args.spill_dir
    )
    with dry_runs.scratch():
        found = _measure(dry_runs, question)
    profile = Profile.from_json(found["profile"])
    print_result(estimate_of(profile, question.about(profile, found["card"])), args.json)
    return 0


def _measure(dry_runs: parent.DryRuns, question: Question) -> dict[str, Any]:
    run = partial(dry_runs.run, wants_card=question.wants_card)
    try:
        found = run("following the first step by its shapes", f"{_CHILD}:from_shapes")
    except parent.ProgramFailed as failure:
        facts = failure.facts
        if facts.get("final") or not (facts.get("used_dummies") or facts.get("died")):
            raise
        found = facts | {"needs_values": "The program failed without values"}
    if why := found.get("needs_values"):
        doing = f"{why}. Running one real step under a budget"
        known = {"why": why, "options": question.options, "largest": found.get("largest", 0)}
        return run(doing, f"{_CHILD}:for_real", **known)
    return found
