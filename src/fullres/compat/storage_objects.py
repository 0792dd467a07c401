"""Lets a program hold the storage of a virtual tensor, to ask for its size or to copy it.

The storage is materialized only when one of its methods reaches the memory. That needs
`torch_private.CAN_SWAP`, as other versions give a virtual storage no size.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..dispatch.storage.record import StorageRecord
from ..ir.tiles import storage_of
from .declaration import patch
from .patch import wrapped
from .serialization import is_saving


@patch(
    "storage objects", [f"torch.UntypedStorage.{name}" for name in torch_private.STORAGE_ACCESS],
    "Asking for a tensor's storage brings all of it into memory.",
)  # fmt: skip
@contextmanager
def staying_virtual(session: Session) -> Iterator[None]:
    """Patch `Tensor.untyped_storage` for a session, outside the patch that materializes."""
    with ExitStack() as patches, ExitStack() as guards:
        guarded = False

        def storage(materializing: Any, tensor: Tensor) -> UntypedStorage:
            nonlocal guarded
            record = session.engine.storages.find(tensor) if session.engine else None
            if record is None or not record.is_virtual or is_saving():
                return materializing(tensor)
            if not guarded:  # not before, as the engine itself calls these for every tile
                guarded = True
                guards.enter_context(wrapped(UntypedStorage, "clone", partial(_clone, session)))
                for name in torch_private.STORAGE_ACCESS:
                    guards.enter_context(wrapped(UntypedStorage, name, partial(_access, session)))
            return storage_of(tensor)

        if torch_private.CAN_SWAP:
            patches.enter_context(wrapped(Tensor, "untyped_storage", storage))
        yield


def _record(session: Session, storage: Any) -> StorageRecord | None:
    if session.engine is None or not isinstance(storage, UntypedStorage):
        return None
    record = session.engine.storages.records.get(torch_private.key_of(storage))
    return record if record and not is_saving() and not session.is_inside() else None


def _clone(session: Session, clone: Any, storage: UntypedStorage) -> UntypedStorage:
    """Clone a storage for `copy.deepcopy` through a tensor, whose clone can be tiled."""
    record = _record(session, storage)
    if record is None or not record.is_virtual:
        return clone(storage)
    return storage_of(record.tensor().clone())


def _access(session: Session, method: Any, *args: Any, **kwargs: Any) -> Any:
    records = [record for argument in args if (record := _record(session, argument))]
    if records:
        covering = [record.tensor() for record in records]
        with session.working(method.__name__) as engine, engine.materializer.exposed(covering):
            for record in records:
                engine.storages.copy_on_write(record)
    return method(*args, **kwargs)  # Python names the storages, so they have stayed resident
