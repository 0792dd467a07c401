"""`fullres.budget`, which composes a session from the engine, the patches and the diagnostics."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, TypeVar, cast

import torch

from .compat import (
    addresses,
    after_a_budget,
    autograd_thread,
    composite_reads,
    cpp_extensions,
    cumprod,
    data_parallel,
    ddp,
    fork,
    onednn,
    optimizer_step,
    quantiles,
    raw_access,
    recurrent,
    safetensors_files,
    scalar_reads,
    serialization,
    signals,
    steps,
    storage_objects,
    storage_resizing,
    threads,
    torch_compile,
    torch_export,
    torchscript,
    triton_kernels,
)
from .compat.declaration import Patch
from .decorator import within
from .devices.registry import parse_device
from .diagnostics.monitor import Monitor
from .diagnostics.overrun import OverrunWatch
from .diagnostics.report import Report
from .diagnostics.report.collect import gather
from .dispatch.engine.engine import Engine
from .dispatch.engine.observer import Unobserved
from .dispatch.pytorch import torch_private
from .dispatch.session import Progress, Session, Settings
from .errors import UsageError
from .memory.tiers.spill_dir import SpillDir
from .sizes import Size, parse_size
from .tensorflow.patch import serving_tensorflow

F = TypeVar("F", bound=Callable[..., Any])

# These are applied in this order when a budget begins, and undone in reverse when it ends.
_FOR_VIRTUAL_TENSORS = (
    signals.postponing_handlers,
    threads.joining,
    fork.preparing_forks,
    raw_access.materializing,
    raw_access.printing,
    addresses.answering,
    storage_objects.staying_virtual,
    storage_resizing.following_sizes,
    scalar_reads.reading_elements,
    composite_reads.reading_sizes,
    torchscript.saving_scripts,
    cumprod.in_a_session,
    quantiles.in_a_session,
    serialization.streaming,
    safetensors_files.saving,
    cpp_extensions.guarding_extensions,
    triton_kernels.lending_arguments,
    torch_compile.running_eagerly,
    torch_export.outside_the_mode,
    ddp.guarding_the_reducer,
)
_IN_A_BUDGET = (
    onednn.bounding_kernel_caches,
    autograd_thread.on_the_calling_thread,
    recurrent.splitting_batches,
    data_parallel.replicas_in_turn,
    steps.standing_aside,
    optimizer_step.finishing_updates,
)
_AFTER_A_BUDGET = (
    after_a_budget.ending_at_a_module,
    after_a_budget.emptying_the_cache,
    after_a_budget.outliving_inference_mode,
)
PATCHES: tuple[Patch, ...] = *_FOR_VIRTUAL_TENSORS, *_IN_A_BUDGET, *_AFTER_A_BUDGET


class Run:
    """A budget, as `fullres.budget` returns it. Nothing is bounded until it is entered.

    Enter it with `with`, use it as a decorator, or call `start` and `stop` in a notebook.
    """

    _started: ClassVar["Run | None"] = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._progress: Progress | None = None
        self._session: Session | None = None
        self._final: Report | None = None
        self._began = 0.0
        self._calls = 0  # This counts the running calls of decorated functions.

    def __enter__(self) -> "Run":
        torch_private.check_support()
        if Session.in_a_budget():
            raise UsageError(
                "A fullres budget is already active in this process, and budgets do not nest. "
                "Remove the inner `fullres.budget`, or run the script without `fullres run`."
            )
        overrun = OverrunWatch()  # Its thread must start before threads are patched.
        patches = overrun.watching, *_FOR_VIRTUAL_TENSORS, *_IN_A_BUDGET, serving_tensorflow
        observe = partial(Monitor, overrun=overrun)
        try:
            with signals.held():
                self._session = Session(self._settings, patches, observe, self._progress)
                self._began = time.perf_counter()
                self._session.enter()
        except BaseException as error:  # Also one that was held, since no `__exit__` will follow.
            self._end(error)
            raise
        self._began = time.perf_counter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    def __call__(self, function: F) -> F:
        """Make each call of a function, generator or coroutine run inside the budget."""
        return cast(F, within(self._during_call, function))

    def start(self) -> "Run":
        """Enter the budget until `stop`, for code that no `with` can span, such as several cells.

        It first stops a budget that was started earlier, so that its cell can be run again.
        """
        if Run._started is not None:
            Run._started.stop()
        self._stay()
        Run._started = self
        return self

    def stop(self) -> Report:
        """End the budget, bring back the tensors that fit, and return the report."""
        if self._session is not None and not self._session.can_exit():
            raise UsageError(
                "A budget can only be stopped in the thread that started it, and outside any "
                "dispatch mode that was entered since."
            )
        self._end(None)
        return self.report()

    def report(self) -> Report:
        """Return what has happened so far, or in the latest run if the budget has ended."""
        if self._session is not None:
            return gather(self._session, time.perf_counter() - self._began)
        if self._final is None:
            raise UsageError("There is no report yet: enter the budget first, with `with`.")
        return self._final

    @contextmanager
    def _during_call(self) -> Iterator[None]:
        """Keep the budget entered while any call runs, since calls may recurse or interleave."""
        if self._session is not None and not self._calls:  # A `with` or `start` has entered it.
            yield
            return
        if not self._calls:
            self.__enter__()
        self._calls += 1
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self._calls -= 1
            if not self._calls:
                self._end(failure)
            del failure  # Its traceback holds this frame, and that cycle would keep tensors alive.

    def _stay(self) -> None:
        """Enter the budget for as long as the process lives, its exit handlers included."""
        self.__enter__()
        atexit.register(self._abandon)

    def _abandon(self) -> None:
        self._end(None, materialize=False)

    def _end(self, error: BaseException | None, materialize: bool = True) -> None:
        with signals.held():
            if (session := self._session) is None:
                return
            if Run._started is self:
                Run._started = None
            if materialize:
                atexit.unregister(self._abandon)
            if error is not None and session.engine is not None:
                Monitor.of(session.engine).note_failure()
            try:
                session.exit(error, "bring back" if materialize else "abandon")
            finally:
                try:
                    self._final = self.report()
                finally:
                    self._session, session.error = None, None
                    if session.leftover is not None:
                        _serve(session.leftover, self._settings)


signals.ending.add(Run.__exit__.__code__)


def _serve(leftover: Engine, settings: Settings) -> None:
    """Keep the tensors that are still virtual usable, with no limit but the device's own."""
    unlimited = replace(settings, limit=Size(), device=leftover.device, tile=None)
    patches = *_FOR_VIRTUAL_TENSORS, *_AFTER_A_BUDGET
    Session(unlimited, patches, Unobserved, leftover=leftover).enter()


def budget(
    limit: int | str = "auto",
    *,
    device: str | int | torch.device | None = None,
    host_limit: int | str = "auto",
    disk_limit: int | str = "auto",
    spill_dir: str | os.PathLike[str] | None = None,
    tile: int | str | None = None,
) -> Run:
    """Run PyTorch or TensorFlow code inside a memory budget, with the same results.

    Args:
        limit: Bytes, a size ("4GiB", "4 GB", "1.5g"), a share of the device ("80%"), or "auto":
            what is free now, less a margin.
        device: The device that the limit applies to. By default, where the large work runs.
        host_limit: A cap on what spills from a GPU into host memory, spelled like `limit`.
        disk_limit: A cap on what spills onto disk, spelled like `limit`.
        spill_dir: Where tensors go when memory is full. By default, a cluster job's local scratch
            folder, or else the user's cache folder.
        tile: The target size of a piece of an activation. Setting it forces tiled execution,
            even of work that would fit.
    """
    if callable(limit):
        raise UsageError("As a decorator, `budget` needs its brackets: `@fullres.budget()`.")
    return Run(
        Settings(
            limit=parse_size(limit, "budget"),
            host_limit=parse_size(host_limit, "host limit", zero=True),
            tile=None if tile is None else parse_size(tile, "tile", relative=False).nbytes,
            device=None if device is None else parse_device(device),
            folder=SpillDir(spill_dir, parse_size(disk_limit, "disk limit", zero=True)),
        )
    )


# The functions below serve the `fullres` command. They are not part of the public interface.


def show_progress(run: Run, progress: Progress | None) -> None:
    """Have `progress(done, total)` called between tiles, from the run's next entry on."""
    run._progress = progress


def enter_for_process(run: Run, progress: Progress | None = None) -> None:
    """Enter the budget for as long as the process lives, its threads and exit handlers included."""
    show_progress(run, progress)
    run._stay()


def on_termination(action: Callable[[], object]) -> None:
    """Have `action` run if SIGTERM ends the process during a budget that is entered from now on."""
    signals.before_termination[:] = [action]


def final_report(run: Run, program: str, failure: str | None) -> Report:
    """Return the report of a program that has ended, while its budget is still active."""
    if run._session is not None and run._session.engine is not None:
        Monitor.of(run._session.engine).end_program(failed=failure is not None)
    return replace(run.report(), program=os.path.basename(program), failure=failure)
