"""`fullres doctor`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from typing import Any

from ...errors import FullresError
from ...launch.torch_install import require_torch
from ...memory.tiers.spill_dir import SpillDir
from ...sizes import Size
from ..output import print_text
from .finding import CHECK_ERRORS, Finding

Check = Callable[[], Iterable[Finding]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--spill-dir", metavar="FOLDER", help="default: your cache folder")
    parser.add_argument(
        "--json",
        action="store_true",
        help="also time four kinds of network, and print everything as JSON for a bug report",
    )


def main(args: argparse.Namespace) -> int:
    spill = SpillDir(args.spill_dir, Size())
    checks: dict[str, Check]
    try:
        require_torch()
    except FullresError as error:
        missing = Finding("PyTorch", str(error), is_problem=True)
        device, checks = None, {"machine": lambda: [missing]}
    else:
        device, checks = _checks(args, spill)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        data = _run(checks)
        if problems := len(data["problems"]):
            print(f"Found {problems} problem{'s' if problems > 1 else ''}.")
        else:
            print(f"fullres works on {device}.")
    if args.json:
        strict = json.loads(json.dumps(data), parse_constant=lambda name: None)  # JSON has no NaN
        print(json.dumps({"format": 1, "device": device, **strict}, indent=1))
    return 1 if problems else 0


def _checks(args: argparse.Namespace, spill: SpillDir) -> tuple[str, dict[str, Check]]:
    # Imported here, so that the help and the other subcommands do not wait for PyTorch.
    from . import benchmark, disk, machine, patches, step, tensorflow_check

    device, unusable_gpu = machine.choose_device(args.device)
    checks: dict[str, Check] = {
        "machine": lambda: machine.examine(device, unusable_gpu),
        "patches": patches.examine,
        "spill folder": lambda: disk.examine(spill),
        "training step": lambda: step.examine(device, spill.path),
        "tensorflow": lambda: tensorflow_check.examine(device),
    }
    if args.json:
        checks["networks"] = lambda: benchmark.examine(device, spill.path)
    return str(device), checks


def _run(checks: dict[str, Check]) -> dict[str, Any]:
    """Print each finding as it comes, and return the facts of all."""
    problems: list[str] = []
    data: dict[str, Any] = {"problems": problems}
    for subject, check in checks.items():
        facts = data[subject.replace(" ", "_")] = {}
        for finding in _surviving(subject, check):
            print_text(str(finding))
            facts.update(finding.facts)
            if finding.is_problem:
                problems.append(f"{finding.subject.strip()}: {finding.text}")
        print()
    return data


def _surviving(subject: str, check: Check) -> Iterator[Finding]:
    """Turn a check's error into a finding, so that the other checks still run."""
    try:
        yield from check()
    except CHECK_ERRORS as error:
        yield Finding.of_error(subject, error)
