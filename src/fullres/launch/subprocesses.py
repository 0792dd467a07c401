"""Passes the budget of `fullres run` on to the processes that its program starts to train in.

The options travel in the environment. A process takes its budget when it joins a process group or
builds an optimiser, whoever started it and however. Loader workers do neither.

Every Python that the program starts imports this module, so it must stay light.
"""

import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TextIO

from ..compat.import_hooks import when_imported
from ..compat.patch import wrap

_SETTINGS = "FULLRES_RUN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_REIMPORT = "<module>", "__mp_main__"
_LAUNCHERS = (  # the variables in which each gives the number of processes, and this one's rank
    ("WORLD_SIZE", "RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
)


class _Process:
    """What this process has done so far."""

    is_hooked = False
    trains = 0  # the id of the process, since a forked child inherits this
    rank: int | None = None


def pass_on(options: dict[str, Any]) -> None:
    """Hand `options`, the keywords of `fullres.budget`, to each process that starts from now."""
    import secrets
    import tempfile

    spill_dir = options["spill_dir"] and os.path.abspath(os.path.expanduser(options["spill_dir"]))
    # A GPU that was named is this process's. Each rank picks its own.
    device = "cpu" if str(options["device"]).startswith("cpu") else None
    # A child that trains creates this file, so that the parent prints no empty report.
    marker = os.path.join(tempfile.gettempdir(), f"fullres-{secrets.token_hex(8)}")
    settings = {"options": options | {"spill_dir": spill_dir, "device": device}, "marker": marker}
    os.environ[_SETTINGS] = json.dumps(settings)
    path = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, path]))
    await_training()


def only_launched() -> bool:
    """Return, once the program has ended, whether it left all training to other processes."""
    try:
        os.remove(json.loads(os.environ[_SETTINGS])["marker"])
    except (KeyError, OSError):
        return False
    return _Process.trains != os.getpid()


def own_rank() -> int | None:
    """Return this process's rank, even after its group has ended, or None if it is alone."""
    if _Process.rank is not None:
        return _Process.rank
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    for size, rank in _LAUNCHERS:
        size, rank = os.environ.get(size, ""), os.environ.get(rank, "")
        if size.isdecimal() and rank.isdecimal() and int(size) > 1:
            return int(rank)
    return None


def await_training() -> None:
    """Arrange for this process to enter the inherited budget once it starts to train."""
    if not _Process.is_hooked and _SETTINGS in os.environ:
        _Process.is_hooked = True
        when_imported("torch", _hook)


def _hook(torch: Any) -> None:
    wrap(torch.optim.Optimizer, "__init__", _building_optimiser)
    if torch.distributed.is_available():
        homes = torch.distributed, torch.distributed.distributed_c10d, torch.distributed.device_mesh
        for home in homes:
            if hasattr(home, "init_process_group"):
                wrap(home, "init_process_group", _joining)


def _building_optimiser(build: Any, /, *args: Any, **kwargs: Any) -> None:
    build(*args, **kwargs)
    _begin()


def _joining(join: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed

    group = join(*args, **kwargs)
    _Process.rank = torch.distributed.get_rank()
    _begin()
    return group


def _begin() -> None:
    from multiprocessing.util import Finalize

    from ..api import budget, enter_for_process, on_termination
    from ..dispatch.session import Session
    from . import exit_report
    from .progress import progress_line

    if _Process.trains == os.getpid() or _SETTINGS not in os.environ or _is_no_trainer():
        return
    _Process.trains = os.getpid()
    if Session.in_a_budget():
        return
    settings, exits = json.loads(os.environ[_SETTINGS]), ExitStack()
    run = budget(**settings["options"])
    if exit_report.is_requested():
        on_termination(partial(_end, run, exits, sys.stderr, exit_report.TERMINATED))
    enter_for_process(run, None if _Process.rank else exits.enter_context(progress_line()))
    with suppress(OSError):
        open(settings["marker"], "x").close()
    # Unlike `atexit`, this also runs at the end of a forked `multiprocessing.Process`.
    Finalize(None, partial(_end, run, exits, sys.stderr), exitpriority=0)


def _is_no_trainer() -> bool:
    import threading

    from torch.utils.data import get_worker_info

    # A spawned worker imports the program's script again, which may build an optimiser as it goes.
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _REIMPORT:
        frame = frame.f_back
    elsewhere = threading.current_thread() is not threading.main_thread()
    return frame is not None or elsewhere or get_worker_info() is not None


def _end(run: Any, exits: ExitStack, stderr: TextIO | None, failure: str | None = None) -> None:
    from ..api import final_report
    from . import exit_report

    exits.close()
    report = final_report(run, sys.argv[0] if sys.argv else "", failure or _failure())
    exit_report.announce(report, stderr, own_rank(), is_child=True)


def _failure() -> str | None:
    """Return the error that `multiprocessing` is handling at exit, or that Python has printed."""
    import traceback

    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # PyTorch's `spawn` turns an error into one
        error = (error.__context__ or error) if error.code else None
    return None if error is None else "".join(traceback.format_exception_only(error)).strip()
