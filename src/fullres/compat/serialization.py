"""Makes `torch.save` and `torch.load` work a storage at a time, so a file may exceed the budget.

Both hold every storage until they return, which would keep all of them in memory at once. Every
PyTorch version needs this, and those without `torch_private.CAN_SWAP` also need `nbytes` patched.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, UntypedStorage

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..dispatch.storage.record import StorageRecord
from ..ir.tiles import storage_of
from .declaration import patch
from .patch import wrapped, wrapped_at

_saving_threads: list[int] = []


def is_saving() -> bool:
    """Return whether this thread is in `torch.save`, which can be given virtual storages."""
    return threading.get_ident() in _saving_threads


@patch(
    "torch.save and torch.load beyond the budget",
    [
        torch_private.SAVE, torch_private.LOAD,
        *[f"torch.UntypedStorage.{name}" for name in torch_private.STORAGE_READERS],
    ],
    "A checkpoint must fit in the budget, or be saved after it.",
)  # fmt: skip
@contextmanager
def streaming(session: Session) -> Iterator[None]:
    """Patch both functions for a session."""
    with (
        wrapped_at(torch_private.SAVE, partial(_save, session)),
        wrapped_at(torch_private.LOAD, partial(_load, session)),
    ):
        yield


def _save(session: Session, save: Any, state: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
    def write_record(name: str, data: Any, nbytes: int) -> None:
        archive.write_record(name, _readable(session, data), nbytes)

    def read(method: Any, storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return method(_readable(session, storage), *args, **kwargs)

    def size(nbytes: Any, storage: UntypedStorage) -> int:
        record = _virtual_record(session, storage)
        return record.nbytes if record else nbytes(storage)

    with ExitStack() as during:
        _saving_threads.append(threading.get_ident())
        during.callback(_saving_threads.remove, threading.get_ident())
        for name in torch_private.STORAGE_READERS:
            during.enter_context(wrapped(UntypedStorage, name, read))
        if not torch_private.CAN_SWAP:
            during.enter_context(wrapped(UntypedStorage, "nbytes", size))
            if session.engine and session.engine.policy.under_pressure:
                # Its pickler's class is garbage that names every storage, so none could spill.
                during.callback(gc.collect)
        return save(state, _Archive(archive, write_record=write_record), *args, **kwargs)


def _virtual_record(session: Session, storage: Any) -> StorageRecord | None:
    if not is_saving() or not isinstance(storage, UntypedStorage):
        return None
    engine = session.idle_engine()
    record = engine.storages.records.get(torch_private.key_of(storage)) if engine else None
    return record if record is not None and record.is_virtual else None


def _readable(session: Session, storage: Any) -> Any:
    """Return the storage, or a copy in host memory if it is virtual."""
    if (record := _virtual_record(session, storage)) is None:
        return storage
    with session.working("torch.save") as engine:
        return storage_of(engine.materializer.host_copy(record)) if record.is_virtual else storage


def _load(session: Session, load: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
    def read(name: str, nbytes: int, kind: Any) -> Tensor:
        with session.working("torch.load") as engine:
            # Where a storage cannot swap its memory, `adopt` copies it.
            engine.pool.make_room(nbytes if torch_private.CAN_SWAP else 2 * nbytes)
            return engine.storages.adopt(archive.get_storage_from_record(name, nbytes, kind))

    if (engine := session.idle_engine()) is None:
        return load(archive, *args, **kwargs)
    with engine.storages.loading():
        return load(_Archive(archive, get_storage_from_record=read), *args, **kwargs)


class _Archive(SimpleNamespace):
    """PyTorch's reader or writer of a checkpoint's file, with some of its methods replaced."""

    def __init__(self, archive: Any, **methods: Any) -> None:
        super().__init__(_archive=archive, **methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)
