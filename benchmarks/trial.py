"""Runs one side in a fresh process, since a process has one high-water mark and one heap."""

import multiprocessing
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

import psutil

from fullres.sizes import GIB, format_size

_LIBRARIES = 3 * GIB // 2  # generous: the interpreter, PyTorch and their code
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class Trial:
    workload: str
    shape: tuple[int, ...]
    peer: str = "plain"
    device: str = "cpu"
    steps: int = 2
    settling: int = 0
    """How many more steps follow the first one without being timed."""
    budget: int | None = None
    disk_rate: float | None = None
    """Bytes per second, if the store is throttled."""
    new_size: bool = False
    """Whether one more step follows, at a size not seen before."""
    spill_dir: str | None = None


class OutOfTime(Exception):
    pass


def perform(measure, trial, seconds):
    """`measure(trial)` from a new process, or {"failure": why}."""
    context = _context()
    answers, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(measure, trial, sender))
    deadline, cap = time.monotonic() + seconds, _cap(trial)
    process.start()
    sender.close()
    try:
        while not answers.poll(_WATCH_SECONDS):
            if time.monotonic() > deadline:
                raise OutOfTime
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(process.pid).memory_info().rss > cap:
                    return {"failure": f"does not fit in {format_size(cap)} of host memory"}
        return answers.recv()
    except EOFError:
        process.join()
        return {"failure": f"its process ended with status {process.exitcode}", "error": True}
    finally:
        # A compiler's workers would outlive it, and take time from the next side.
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(process.pid).children(recursive=True):
                worker.kill()
        process.kill()
        process.join()
        answers.close()


def _context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # The server has only imported. Importing anew would take each side as long as a step.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", f"{__package__}.side"])
    return context


def _cap(trial):
    """On resident memory. A limit on address space would count ranges that are never touched."""
    spare = psutil.virtual_memory().available * 9 // 10
    if trial.device == "cpu" and trial.budget:
        return min(spare, trial.budget + _LIBRARIES)
    return spare


def _answer(measure, trial, sender):
    try:
        sender.send(measure(trial))
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
        sender.send({"failure": failure, "error": True, "traceback": traceback.format_exc()})
