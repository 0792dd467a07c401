"""Answers `data_ptr`, of a tensor or a storage, in one of three ways.

An address that was given out stays true for as long as its storage lives, so that storage never
spills again. Two kinds of caller need less. One only compares addresses, to find tied weights, and
gets numbers that compare alike. The other hands them to a kernel, and holds them for that call.
Every PyTorch version needs this.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from ..dispatch.files import unbounded
from ..dispatch.offload.swap import bytes_in
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..ir.tiles import address_of, storage_of
from .declaration import patch
from .patch import wrapped

# The functions that only compare addresses, by package. They are known by their frames, since
# libraries import them by name. Any other caller gets a true address, which is never wrong.
_TIED = {"storage_ptr", "_end_ptr", "_is_complete", "_filter_shared_not_shared"}
_COMPARING = {
    "safetensors": _TIED,
    "huggingface_hub": {*_TIED, "_get_unique_id"},
    "accelerate": {"id_tensor_storage", "_get_parameter_id"},
    "transformers": {"id_tensor_storage", "_end_ptr", "_find_disjoint", "_find_identical"},
    "peft": {"id_tensor_storage", "_unload_and_optionally_merge"},
    "torch": {
        "persistent_id", "persistent_load", "load_tensor", "_same_storage", "_data_ptr_allocated",
        "reset_sharded_param",
    },
}  # fmt: skip
_RELAYS = __name__, wrapped.__module__, "torch.storage"
_SPAN = 48  # bits, which no storage's bytes exceed
_numbered: WeakSet[UntypedStorage] = WeakSet()  # A storage keeps its number even if it is pinned.


class _Loan(threading.local):
    holds: ExitStack | None = None


_loan = _Loan()


@patch("addresses of tensors")
@contextmanager
def answering(session: Session) -> Iterator[None]:
    """Patch both methods for a session, outside the patch that pins a tensor."""
    with (
        wrapped(Tensor, "data_ptr", partial(_of_tensor, session)),
        wrapped(UntypedStorage, "data_ptr", partial(_of_storage, session)),
    ):
        yield


@contextmanager
def lending(session: Session, what: str, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep these tensors in place meanwhile, and any whose address is asked for, and no longer."""
    with ExitStack() as holds:
        holds.callback(setattr, _loan, "holds", _loan.holds)
        _loan.holds = holds
        lend(session, what, tensors)
        yield


def lend(session: Session, what: str, tensors: Sequence[Tensor]) -> None:
    """Add tensors to the loan that is under way. The borrower may write to them."""
    assert _loan.holds is not None
    with session.working(what) as engine:
        unbounded.adopt(tensors, engine)
        for record in _loan.holds.enter_context(engine.materializer.exposed(tensors)):
            engine.storages.copy_on_write(record)


def _of_tensor(session: Session, pinning: Any, tensor: Tensor) -> int:
    if session.engine is None or session.is_inside() or not torch_private.storage_key(tensor):
        return pinning(tensor)
    if _only_compares(sys._getframe()) and tensor.numel():
        if number := _number(session, storage_of(tensor)):
            return number + int(tensor.storage_offset()) * tensor.itemsize
        return _true_address(tensor)
    if _loan.holds is None or unbounded.record_of(tensor):
        return pinning(tensor)
    lend(session, "a kernel", [tensor])
    return _true_address(tensor)


def _true_address(tensor: Tensor) -> int:
    with torch_private.below_the_mode():  # A function mode would call the patched method again.
        return address_of(tensor)


def _of_storage(session: Session, data_ptr: Any, storage: UntypedStorage) -> int:
    if session.engine is None or session.is_inside():
        return data_ptr(storage)
    if _only_compares(sys._getframe()):
        return _number(session, storage) or data_ptr(storage)
    record = session.engine.storages.records.get(torch_private.key_of(storage))
    if storage.device.type != "meta" and (record or storage.nbytes()):
        with session.working("data_ptr"), ExitStack() as during:
            if record is not None and record.is_virtual:
                during.enter_context(torch_private.reads_allowed(storage))
            covering = record.tensor() if record else bytes_in(storage)
        covering.data_ptr()
    return data_ptr(storage)


def _number(session: Session, storage: UntypedStorage) -> int:
    """Return a number above every address for a storage that may move, or else zero."""
    assert session.engine is not None
    storages, key = session.engine.storages, torch_private.key_of(storage)
    if (record := storages.records.get(key)) is not None and not storages.has_escaped(record):
        _numbered.add(storage)
    return key << _SPAN if storage in _numbered else 0


def _only_compares(frame: FrameType) -> bool:
    while frame.f_back and (
        frame.f_globals.get("__name__") in _RELAYS or frame.f_code.co_name.endswith("comp>")
    ):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return frame.f_code.co_name in _COMPARING.get(package, ())
