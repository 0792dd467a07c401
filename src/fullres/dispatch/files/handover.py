"""Leaves tensors in their files when a budget ends, moves to a GPU, or stays behind in a fork.

Otherwise a slide and all that was made from it would be computed and stored, only because a
variable still names it.
"""

import gc
from collections import Counter, defaultdict

from torch import Tensor

from ...ir.node import Node
from ..engine.engine import Engine
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from . import unbounded
from .file_tensor import FileTensor, as_file_tensor
from .graph_copy import is_intact, portable, reads_a_file, stored_inputs


class Handover:
    """Is worked out while the budget's engine runs, and can be carried out in a forked child.

    With `retype`, no mode will see the tensors any more, so each must become a `FileTensor`.
    """

    def __init__(self, budget: Engine | None, retype: bool) -> None:
        self._budget = budget
        self.nodes: dict[StorageRecord, Node] = {}  # for the budget's storages that leave it
        self._plain: list[Tensor] = []
        self._stuck: list[Tensor] = []
        if not unbounded.engines:
            return
        leaving = budget.storages.virtual_records() if budget else []
        leaving = [record for record in leaving if record.node and reads_a_file(record.node)]
        waiting = [r for e in unbounded.engines.values() for r in e.storages.virtual_records()]
        named = _named({record.key for record in (*leaving, *waiting)}) if retype else {}
        copies: dict[Node, Node] = {}
        for record in leaving:
            tensors = named.get(record.key, [])
            can_leave = not retype or _can_retype(record, tensors)
            if can_leave and record.node and self._is_light(record.node, copies):
                self.nodes[record] = portable(record.node, copies)
                self._plain += tensors
        for record in waiting if retype else ():
            tensors = named.get(record.key, [])
            if all(isinstance(t, FileTensor) for t in tensors) or _can_retype(record, tensors):
                self._plain += tensors
            else:
                self._stuck += tensors

    def carry_out(self) -> None:
        with unbounded.in_use():
            for record, node in self.nodes.items():
                assert self._budget is not None
                storages = unbounded.engine_for(self._budget.device).storages
                self._budget.storages.hand_over(record, storages, node)
            # A view holds its base, which is free to change only after it.
            for tensor in sorted(self._plain, key=lambda t: torch_private.base_of(t) is None):
                if not isinstance(tensor, FileTensor):
                    torch_private.become(tensor, as_file_tensor(tensor))
            for tensor in self._stuck:
                unbounded.materialize(tensor)

    def _is_light(self, node: Node, copies: dict[Node, Node]) -> bool:
        """Return whether the weights and statistics that a node needs can be copied."""
        assert self._budget is not None
        stored = {n for n in (*stored_inputs(node), *copies) if n.is_stored}
        fits = sum([n.nbytes for n in stored]) <= self._budget.pool.limit // 4
        return fits and is_intact(node)


def _named(keys: set[int]) -> dict[int, list[Tensor]]:
    """Return the tensors of these storages that Python knows, with the bases of views."""
    found: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    tensors = [item for item in gc.get_objects() if issubclass(type(item), Tensor)] if keys else []
    torch_private.own(tensors)
    for tensor in tensors:
        if (key := torch_private.storage_key(tensor)) in keys:
            for each in (tensor, torch_private.base_of(tensor)):
                if each is not None:
                    found[key][id(each)] = each
    return {key: list(each.values()) for key, each in found.items()}


def _can_retype(record: StorageRecord, tensors: list[Tensor]) -> bool:
    """Return whether these are all the storage's tensors, and no graph of autograd holds any."""
    storage = record.storage()
    if storage is None or torch_private.tensors_of_storage(storage) != len(tensors):
        return False
    views = Counter([id(torch_private.base_of(tensor)) for tensor in tensors])
    plain = [tensor for tensor in tensors if not isinstance(tensor, FileTensor)]
    return all(
        type(t) is Tensor and not t.requires_grad and torch_private.holders_of(t) == views[id(t)]
        for t in plain
    )
