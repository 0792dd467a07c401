"""Feeds a writer with a tensor's chunks while they are computed, and shows the progress."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ...ir.box import Box, Shape, chunk_boxes, volume
from ...memory.chunk_cache import THREADS
from ..libraries import blaming
from .chunks import chunks_of
from .pyramid import Pyramid
from .target import replacing

_PATIENCE = 2.0  # seconds before progress shows


def feed(
    path: Path, tensor: Tensor, dtype: np.dtype[Any], chunks: Shape,
    open_writer: Callable[[Path], Any], pyramid: Pyramid | None = None,
) -> None:  # fmt: skip
    """Write the tensor. Each smaller level is made from the one before it in the file.

    A writer has `write(box, values)`, `finish()` and `close()`. That of a pyramid also takes a
    level to write to, and has `read(level, box)`.
    """

    def write(box: Box, values: NDArray[Any]) -> None:
        stored = values.astype(dtype, copy=False)
        if stored.itemsize < values.itemsize and not np.array_equal(stored, values):
            raise OverflowError(
                "its format holds no integers beyond 32 bits. Write .ome.zarr or .npy"
            )
        writer.write(box, stored)

    def shrink(pyramid: Pyramid, level: int, box: Box) -> None:
        writer.write(box, pyramid.shrunk(level, box, writer.read), level)

    with _writing(path, open_writer) as (writer, jobs):
        for box, values in _with_progress(path, tensor, chunks):
            jobs.start(partial(write, box, values))
        if pyramid is not None:
            for number, level in list(enumerate(pyramid.levels))[1:]:
                jobs.wait()
                for box in chunk_boxes(level.shape, chunks):
                    jobs.start(partial(shrink, pyramid, number, box))


class _Jobs:
    """Compresses and writes on other cores. Only a few chunks wait at a time."""

    def __init__(self, path: Path, threads: ThreadPoolExecutor) -> None:
        self._path, self._threads, self._running = path, threads, deque[Future[None]]()

    def start(self, job: Callable[[], None]) -> None:
        self.wait(but=THREADS + 1)
        self._running.append(self._threads.submit(job))

    def wait(self, but: int = 0) -> None:
        with blaming(self._path, "write"):
            while len(self._running) > but:
                self._running.popleft().result()


@contextmanager
def _writing(path: Path, open_writer: Callable[[Path], Any]) -> Iterator[tuple[Any, _Jobs]]:
    """Yield a writer. Its errors name the file, and those of the computation stay as they are."""
    with ExitStack() as exits:
        with blaming(path, "write"):
            writer = open_writer(exits.enter_context(replacing(path)))
        exits.callback(_close, writer)
        jobs = _Jobs(path, exits.enter_context(ThreadPoolExecutor(THREADS, "fullres-write")))
        yield writer, jobs
        jobs.wait()
        with blaming(path, "write"):
            writer.finish()
            exits.close()


def _close(writer: Any) -> None:
    with suppress(OSError):  # A full disk has been reported once already.
        writer.close()


def _with_progress(path: Path, tensor: Tensor, chunks: Shape) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield the chunks, and show the time left. A log file gets a line every half minute."""
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 30.0
    with tqdm(
        desc=f"fullres: writing {path.name}", total=tensor.numel(), delay=_PATIENCE, smoothing=0,
        mininterval=interval, maxinterval=interval, disable=sys.stderr is None,
        bar_format="{l_bar}{bar}| {elapsed} so far, {remaining} left",
    ) as bar:  # fmt: skip
        for box, values in chunks_of(tensor, chunks):
            yield box, values
            bar.update(volume(box))
