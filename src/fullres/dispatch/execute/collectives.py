"""Keeps the tensors of a collective in place, since it goes on using them after it returns."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from ...ir.tiles import storage_of
from ..calls.op_info import OpCall, tensors_in
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from ..storage.table import StorageTable

# What each functional collective has locked, by the storage of the result that will be waited for.
_in_flight: WeakKeyDictionary[UntypedStorage, list[StorageRecord]] = WeakKeyDictionary()


def run_collective(storages: StorageTable, call: OpCall) -> Any:
    """Run it on resident tensors. A functional one holds them until `wait_tensor`, others for good.

    The others end with a call on a `Work`, which no mode sees.
    """
    for tensor in call.tensors:
        storages.register(tensor, activation=False)
    records = call.locate(storages).records
    storages.touch(records)
    with storages.locked(records):
        for record in records:
            storages.copy_on_write(record)
        returned = call.run(call.args)
    results = list(filter(torch_private.storage_key, tensors_in((returned,))))
    if call.info.name.startswith("wait_tensor"):
        for tensor in filter(torch_private.storage_key, call.tensors):
            for record in _in_flight.pop(storage_of(tensor), ()):
                record.busy -= 1
        return returned
    for tensor in results:
        storages.register(tensor, activation=False)
    if "functional" not in call.info.op.namespace or not results:
        storages.escape([*call.tensors, *results])
        return returned
    for tensor in results:
        used = [*records, *filter(None, [storages.find(tensor)])]
        _in_flight.setdefault(storage_of(tensor), []).extend(used)
        for record in used:
            record.busy += 1
    return returned
