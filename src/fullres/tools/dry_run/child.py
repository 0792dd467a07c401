"""The process of a dry run. It ends abruptly, so that no exit handler saves anything."""

import json
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil
import torch
import torch.multiprocessing
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, IterableDataset

from ...compat.import_hooks import when_imported
from ...compat.patch import wrap
from ...errors import FullresError
from ...launch.resolve import Target
from ...launch.run_script import launch
from ...memory.oom import is_oom
from .file_sandbox import FileSandbox

_OF_CUDA = ("CUDA", "cuda", "NVIDIA", "NCCL")


class Child:
    """Launches the program, and sends one result or failure to the parent process."""

    def __init__(self, folder: Path, program: Target, framework: str | None) -> None:
        """Without a `framework`, the program is taken for PyTorch's until it shows otherwise."""
        self._folder, self._program, self.framework = folder, program, framework
        self._has_gpu = torch.cuda.is_available()
        self.facts: Callable[[], dict[str, Any]] = dict  # they are sent along with a failure

    def on_tensorflow(self, act: Callable[[Any], None]) -> None:
        """Call `act` once the program has imported TensorFlow, after a budget has hooked it."""
        when_imported("tensorflow", lambda tf: act(tf) if hasattr(tf, "Variable") else None)

    def launch(self, faking_cuda: bool) -> None:
        """Run the program. It returns only if the program ends well before it is stopped."""
        errors: list[BaseException] = []

        def crashed(kind: Any, error: BaseException, traceback: Any) -> None:
            errors.append(error)
            sys.__excepthook__(kind, error, traceback)

        sys.excepthook = crashed
        status = launch(self._program).status
        if not status:
            return
        if not errors:
            self.fail(f"The program left with status {status} before its first step ended.")
        error = errors[0]
        said = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        short = isinstance(error, MemoryError) or "can't allocate memory" in said
        short = short or (isinstance(error, RuntimeError) and is_oom(error))
        if isinstance(error, FullresError):
            self.fail(str(error), out_of_memory=short)
        if faking_cuda and not short and any(word in said for word in _OF_CUDA):
            self.fail(
                "The program uses CUDA in a way that fullres cannot imitate on a CPU. Choose the "
                f"CPU in its own options, or use a machine with a GPU. {said}",
                final=not self._has_gpu,
            )
        message = f"The program failed before its first step ended. {said}"
        self.fail(message, said=said, out_of_memory=short)

    def fail(self, message: str, **facts: Any) -> NoReturn:
        self.finish({"failure": message, **self.facts(), **facts})

    def finish(self, result: dict[str, Any]) -> NoReturn:
        (self._folder / "result").write_text(json.dumps(result), "utf-8")
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                worker.kill()
        os._exit(0)


def main(folder: str) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = json.loads(Path(folder, "job").read_text("utf-8"))
    child = Child(Path(folder), Target(**job["program"]), job["framework"])
    module, _, name = job["entry"].partition(":")
    entry = getattr(import_module(module), name)
    _keep_to_one_process(child)
    FileSandbox(Path(folder)).install()
    seed = job["options"].pop("seed", 0)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    child.on_tensorflow(partial(_prepare_tensorflow, child, Path(folder), seed))
    if child.framework == "tensorflow":
        register_optimizer_step_post_hook(lambda *_: child.finish({"framework": "pytorch"}))
    try:
        entry(child, **job["options"])
    except FullresError as error:
        child.fail(str(error))
    raise AssertionError("an entry function ends with `finish`")


def _prepare_tensorflow(child: Child, folder: Path, seed: int, tf: Any) -> None:
    """Guard the user's files, seed every graph, and have the run start again at the first weight.

    An import says nothing, since many PyTorch programs import TensorFlow for their logs.
    """
    obstacle = None
    try:
        from .tensorflow_files import guard_files

        guard_files(folder)
    except (ImportError, AttributeError) as error:
        obstacle = f"fullres cannot follow a step in TensorFlow {tf.__version__} ({error})."

    def new_variable(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        variable = original(*args, **kwargs)
        if variable.trainable and variable.dtype.is_floating and obstacle:
            child.fail(f"{obstacle} `fullres doctor` says more.", final=True)
        if variable.trainable and variable.dtype.is_floating:
            child.finish({"framework": "tensorflow"})
        return variable

    def new_graph(initialise: Any, graph: Any, /) -> None:
        initialise(graph)
        graph.seed = seed

    if child.framework is None:
        wrap(type(tf.Variable), "__call__", new_variable)
    if not obstacle:
        tf.random.set_seed(seed)
        tf.compat.v1.get_default_graph().seed = seed
        wrap(tf.Graph, "__init__", new_graph)


def _keep_to_one_process(child: Child) -> None:
    iterate = DataLoader.__iter__

    def without_workers(loader: Any) -> Any:
        """Load in this process, since one batch is enough and workers would each load several."""
        if loader.worker_init_fn is None and not isinstance(loader.dataset, IterableDataset):
            loader.num_workers = loader.timeout = 0
        loader.pin_memory = False
        return iterate(loader)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        child.fail(
            "The program trains in other processes, where fullres cannot stop the step. "
            "Choose one device in its own options.",
            final=True,
        )

    DataLoader.__iter__ = without_workers  # type: ignore[method-assign,assignment]
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = refuse  # type: ignore
