"""`fullres.imwrite`, which checks what it can before the work begins, and then feeds a writer."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ..errors import UsageError
from ..ir.box import Box, Shape, chunk_boxes, volume
from ..memory.chunk_cache import THREADS
from .chunks import chunks_of
from .npy import NpyWriter
from .ome_tiff import OmeTiffWriter
from .ome_zarr import OmeZarrWriter
from .pyramid import TILE, Pyramid, describe
from .source import blaming, library
from .target import check_target, replacing

_TIFF = ".tif", ".tiff", ".btf", ".tf8"
# OME-TIFF lacks the types on the left, or QuPath does not show them.
_IN_TIFF = {"bool": "uint8", "float16": "float32", "int64": "int32", "uint64": "uint32"}
_LABELS_SHRINK, _OTHERS_SHRINK = 100, 2  # Compression can hardly be expected to do better.
_PATIENCE = 2.0  # seconds before progress shows


def imwrite(
    path: str | os.PathLike[str],
    tensor: Tensor,
    *,
    pixel_size: float | Sequence[float] | None = None,
    axes: str | None = None,
) -> None:
    """Write a tensor to a file. Under a budget it is computed as it goes, and never held whole.

    The file appears only when it is complete, and until then an older one stays as it is. If that
    holds more than one image, or is read-only, it is not replaced.

    Args:
        path: Ends in ".ome.tif" or ".tif" for a pyramidal OME-TIFF, in ".ome.zarr" or ".zarr" for
            OME-Zarr, or in ".npy".
        tensor: The image, on any device.
        pixel_size: In micrometres: one number, (y, x), or for a volume (z, y, x).
        axes: A letter for each axis: any of T (time or batch), C and Z, then YX, then S for
            colours that come last. By default "YX", "YXS" for up to 4 colours last, "CYX", "TCYX"
            or "TCZYX". With three pixel sizes, the axis before YX is Z.
    """
    if not isinstance(path, (str, os.PathLike)) or not isinstance(tensor, (Tensor, np.ndarray)):
        given = f"{type(path).__name__}, {type(tensor).__name__}"
        raise UsageError(f"imwrite takes a path and then a tensor, but got ({given}).")
    path = Path(os.path.realpath(os.path.expanduser(path)))
    name, tensor = path.name.lower(), torch.as_tensor(tensor).detach()
    if not name.endswith((*_TIFF, ".zarr", ".npy")):
        raise UsageError(f"Cannot write {path}: its name must end in .ome.tif, .ome.zarr or .npy.")
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
        tensor = tensor.float()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if name.endswith(".npy"):
        if pixel_size is not None or axes is not None:
            raise UsageError(f"Cannot write {path}: .npy has no place for pixel_size or axes.")
        check_target(path, tensor.nbytes, 1)
        return _write_npy(path, tensor, dtype)
    if name.endswith(_TIFF):
        dtype = np.dtype(_IN_TIFF.get(dtype.name, dtype))
        open_writer: Any = partial(OmeTiffWriter, library("tifffile", "tiff", path))
    else:
        open_writer = partial(OmeZarrWriter, library("zarr", "zarr", path))
    pyramid = describe(path, tuple(tensor.shape), dtype, pixel_size, axes)
    if name.endswith(".ome.zarr"):  # Its specification fixes the order of the axes.
        letters = pyramid.axes.replace("S", "C")
        order = sorted(range(len(letters)), key=lambda axis: "TCZYX".index(letters[axis]))
        tensor, letters = tensor.permute(order), "".join([letters[axis] for axis in order])
        pyramid = Pyramid(tuple(tensor.shape), dtype, letters, pyramid.pixel_size)
    nbytes = sum(map(prod, pyramid.levels)) * dtype.itemsize
    check_target(path, nbytes, _LABELS_SHRINK if pyramid.holds_labels else _OTHERS_SHRINK)
    _write_pyramid(path, tensor, pyramid, open_writer)


def _write_npy(path: Path, tensor: Tensor, dtype: np.dtype[Any]) -> None:
    shape, chunks, room = tuple(tensor.shape), list[int](), TILE * TILE
    for n in reversed(shape):
        chunks.insert(0, max(1, min(n, 2 * TILE if len(shape) > 1 else n, room)))
        room //= chunks[0]
    with _writing(path, partial(NpyWriter, shape=shape, dtype=dtype)) as (writer, jobs):
        for box, values in _with_progress(path, tensor, tuple(chunks)):
            jobs.start(partial(writer.write, box, values))


def _write_pyramid(path: Path, tensor: Tensor, pyramid: Pyramid, open_writer: Any) -> None:
    """Each smaller level is made from the one before in the file, so it needs no buffer."""

    def write(box: Box, values: NDArray[Any]) -> None:
        stored = values.astype(pyramid.dtype, copy=False)
        if stored.itemsize < values.itemsize and not np.array_equal(stored, values):
            raise OverflowError(
                "OME-TIFF holds no integers beyond 32 bits. Write .ome.zarr or .npy"
            )
        writer.write(box, stored)

    def shrink(level: int, box: Box) -> None:
        writer.write(box, pyramid.shrunk(level, box, writer.read), level)

    with _writing(path, partial(open_writer, pyramid=pyramid, name=path.name)) as (writer, jobs):
        for box, values in _with_progress(path, tensor, pyramid.chunks):
            jobs.start(partial(write, box, values))
        for level, shape in list(enumerate(pyramid.levels))[1:]:
            jobs.wait()
            for box in chunk_boxes(shape, pyramid.chunks):
                jobs.start(partial(shrink, level, box))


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
