"""Gives a writer the values of any tensor a chunk at a time, and computes lazy ones as it goes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ...dispatch.engine.engine import Engine
from ...dispatch.files import unbounded
from ...dispatch.session import Session
from ...ir.box import Box, Shape, chunk_boxes, slices
from ...ops.registry import Unsupported

Lock = Callable[[], AbstractContextManager[Engine]]


def chunks_of(tensor: Tensor, chunks: Shape) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield each box of the size `chunks` once, in any order, with a copy of its values."""
    pieces, lock = None, _lock_for(tensor)
    if lock is not None:
        with lock() as engine, suppress(Unsupported):
            if (record := engine.storages.find(tensor)) and record.node is not None:
                engine.storages.epoch += 1
                pieces = engine.executor.stream(engine.storages.node_of(tensor), chunks)
    if lock is None or pieces is None:
        for box in chunk_boxes(tensor.shape, chunks):
            yield box, tensor[slices(box)].to("cpu", copy=True).numpy(force=True)
        return
    while True:
        with lock():  # Between chunks the program's other threads and signal handlers may run.
            if (piece := next(pieces, None)) is None:
                return
            box, values = piece[0], piece[1].numpy()
        yield box, values


def _lock_for(tensor: Tensor) -> Lock | None:
    """Return what locks the engine that may hold the tensor."""
    session = Session.current
    if session is not None and session.engine is not None:
        with session.working("imwrite") as engine:
            if unbounded.adopt([tensor], engine):
                return partial(session.working, "imwrite")
    return partial(_unbounded_engine, tensor) if unbounded.record_of(tensor) else None


@contextmanager
def _unbounded_engine(tensor: Tensor) -> Iterator[Engine]:
    with unbounded.in_use():
        yield unbounded.engines[tensor.device]
