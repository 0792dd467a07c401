"""The report of a whole program, and the file of `fullres run --report`.

The file's name travels in the environment, so that the processes it starts write theirs too.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import FullresError
from . import files
from .record import Report

if TYPE_CHECKING:
    from ..api import Run

_WANTED = "FULLRES_REPORT"
_LAUNCHERS = (  # the variables in which each gives the number of processes, and this one's rank
    ("WORLD_SIZE", "RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
)


def request(name: str) -> None:
    os.environ[_WANTED] = str(files.checked(name))


def final_report(run: "Run", program: str, failure: str | None) -> Report:
    """Ask when the program has ended, while its budget is still active."""
    if run._session is not None and run._session.engine is not None:
        run._session.engine.watch.end_program(failed=failure is not None)
    return replace(run.report(), program=os.path.basename(program), failure=failure)


def deliver(report: Report, rank: int | None = None, is_child: bool = False) -> list[str]:
    """Write the file if one is wanted. Returns what to say: the exit status stays the program's."""
    if _WANTED not in os.environ:
        return []
    path, rank = Path(os.environ[_WANTED]), _rank() if rank is None else rank
    if rank is not None or is_child:
        label = f"pid{os.getpid()}" if rank is None else f"rank{rank}"
        path = path.with_name(f"{path.stem}.{label}{path.suffix}")
    try:
        report.save(path)
    except FullresError as error:
        return [f"fullres: {error}"]
    return [f"  report     {path}"]


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    for size, rank in _LAUNCHERS:  # a program that ends well has destroyed its group
        size, rank = os.environ.get(size, ""), os.environ.get(rank, "")
        if size.isdecimal() and rank.isdecimal() and int(size) > 1:
            return int(rank)
    return None
