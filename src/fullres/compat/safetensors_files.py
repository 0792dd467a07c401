"""Lets safetensors write weights that exceed a CPU's budget, and keeps none in memory for it.

It takes the addresses of all tensors before it writes any. It gets those of stand-ins: a mapped
file for the virtual tensors, and the others' own memory until it is done. On a GPU it copies each
tensor to the host with an op, which needs no patch.
"""

import ctypes
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..ir.tiles import storage_address, storage_of
from .declaration import patch
from .patch import wrapped_at

_MODULE = "safetensors.torch"
_GATHERERS = [f"{_MODULE}.{name}" for name in ("_flatten_as_ptr", "_flatten")]  # new, and old


@patch(
    "safetensors", ["|".join(_GATHERERS)], "On a CPU, the tensors that it saves never spill again.",
    after=_MODULE,
)  # fmt: skip
def saving(session: Session) -> AbstractContextManager[None]:
    name = next(name for name in _GATHERERS if not torch_private.missing_names([name]))
    return wrapped_at(name, partial(_gather, session))


def _gather(session: Session, gather: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    engine = session.idle_engine()
    if engine is None or not engine.backend.is_host or not isinstance(tensors, dict):
        return gather(tensors, *args, **kwargs)
    with session.working("safetensors"):
        records = {
            name: record
            for name, tensor in tensors.items()
            if isinstance(tensor, Tensor) and (record := engine.storages.find(tensor))
        }
        distinct = list(dict.fromkeys(records.values()))
        engine.materializer.evaluate(distinct)
        virtual = [record for record in distinct if record.is_virtual]
        memory = {r: _on_loan(r.storage()) for r in distinct if not r.is_virtual}
        memory.update(zip(virtual, engine.materializer.to_one_file(virtual)))
        stand_ins = {name: _showing(memory[r], tensors[name]) for name, r in records.items()}
    return gather(tensors | stand_ins, *args, **kwargs)


def _on_loan(storage: Any) -> UntypedStorage:
    """Return another storage on the same memory. While Python names the first, that cannot move."""
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage_address(storage))
    memory.lender = storage
    return storage_of(torch.frombuffer(memory, dtype=torch.uint8))


def _showing(memory: UntypedStorage, like: Tensor) -> Tensor:
    tensor = like.new_empty(0).set_(memory, like.storage_offset(), like.shape, like.stride())
    return torch_private.with_bits_of(like, tensor)
