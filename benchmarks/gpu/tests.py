"""Runs the GPU tests that tell most about a real driver, each file in a process of its own."""

import os
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = [
    "tests/devices/test_cuda.py",  # streams, Philox, cuDNN's workspaces, fused attention
    "tests/devices/test_cuda_edges.py",  # OOMs, and the end of a budget
    "tests/ops/test_on_gpu.py",
    "tests/ops/test_families.py",  # every tiling rule against the GPU's own kernel
]
_WITHOUT_VALUES = ["tests/devices/test_cuda_counts.py"]  # for the simulated GPU with --dry
_LONGEST_DETAIL = 3000  # characters


@dataclass(frozen=True)
class Selection:
    file: str
    seconds: float
    """No test starts after this long."""
    device: str


def records(bench):
    """Yield the counts of each file, with the text of each failure."""
    for file in FILES if bench.has_values else _WITHOUT_VALUES:
        yield {"name": file, **bench.run(_run, Selection(file, bench.patience / 2, bench.device))}


class _Outcomes:
    """A pytest plugin that counts outcomes, and ends the session at a deadline."""

    def __init__(self, seconds):
        self.deadline = time.monotonic() + seconds
        self.selected = self.passed = self.skipped = 0
        self.failed = {}

    def pytest_collection_finish(self, session):
        self.session, self.selected = session, len(session.items)

    def pytest_collectreport(self, report):
        if report.failed:
            self.failed[report.nodeid] = report.longreprtext[-_LONGEST_DETAIL:]

    def pytest_runtest_logreport(self, report):
        self.pytest_collectreport(report)
        self.skipped += report.skipped
        self.passed += report.passed and report.when == "call"
        if time.monotonic() > self.deadline:
            self.session.shouldstop = "out of time"


def _run(selection):
    import pytest
    import torch

    os.chdir(ROOT)
    torch.cuda.set_device(selection.device)
    outcomes = _Outcomes(selection.seconds)
    arguments = [selection.file, "-m", "gpu and not heavy", "--tb=short", "-p", "no:cacheprovider"]
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        status = pytest.main(arguments, [outcomes])
    result = {key: getattr(outcomes, key) for key in ("selected", "passed", "skipped", "failed")}
    if outcomes.failed:
        return {**result, "failure": f"{len(outcomes.failed)} failed", "error": True}
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.INTERRUPTED):
        return {**result, "failure": f"pytest ended with status {status}", "error": True}
    return result
