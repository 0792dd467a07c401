"""Finds the tensors on Python's heap, and tells who holds each storage."""

import gc
from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ...ir.tiles import storage_of
from ..calls.op_info import tensors_in
from ..pytorch import torch_private

# What earlier budgets saw ops make. Autograd may hold these in ways that look like an export.
earlier_results: WeakSet[UntypedStorage] = WeakSet()


class HeldBy(IntEnum):
    """Who holds a storage, the most precious first."""

    MODEL = 0  # a weight, its gradient or an optimiser's state
    PROGRAM = 1  # any other tensor that Python names
    AUTOGRAD = 2  # a result that only a graph keeps


class LiveStorage(NamedTuple):
    tensor: Tensor  # its largest
    holder: HeldBy
    is_result: bool  # of an op that autograd has recorded
    is_exported: bool  # whether C++ holds it for a cause that Python cannot see, as DLPack does


def live_tensors(device: torch.device | None, graphs: bool = True) -> list[Tensor]:
    """Return the largest tensor of each storage on `device`, or with None on any.

    Those that only an autograd graph holds may be missed. Without `graphs` they are left out, and
    so is every tensor that has a `grad_fn`.
    """
    tensors = _on_the_heap()[0]
    if not graphs:  # Autograd saves its results as leaves, for which Python has no name.
        tensors = [tensor for tensor in torch_private.named_elsewhere(tensors) if tensor.is_leaf]
    groups = _by_storage([*tensors, *_gradients(tensors)], device)
    return [max(group, key=Tensor.numel) for group in groups]


def live_storages(device: torch.device | None) -> list[LiveStorage]:
    """Return what `live_tensors` does, with the holders."""
    tensors, optimizers = _on_the_heap()
    named = set(map(id, torch_private.named_elsewhere(tensors)))
    gradients = _gradients(tensors)
    states = [state for each in optimizers for state in vars(each).get("state", {}).values()]
    values = [value for state in states if isinstance(state, dict) for value in state.values()]
    of_models = set(map(id, [*gradients, *tensors_in(values)]))
    explained = Counter(map(id, [*gradients, *map(torch_private.base_of, tensors)]))
    found = []
    for group in _by_storage([*tensors, *gradients], device):
        is_result = any(tensor.grad_fn is not None for tensor in group)
        was_result = storage_of(group[0]) in earlier_results
        if any(id(tensor) in of_models or _is_weight(tensor) for tensor in group):
            holder, is_result = HeldBy.MODEL, False
        elif (is_result or was_result) and named.isdisjoint(map(id, group)):
            holder, is_result = HeldBy.AUTOGRAD, True
        else:
            holder = HeldBy.PROGRAM
        # DLPack takes no tensor that requires a gradient.
        is_exported = not (is_result and was_result) and any(
            not tensor.requires_grad and torch_private.holders_of(tensor) > explained[id(tensor)]
            for tensor in group
        )
        found.append(LiveStorage(max(group, key=Tensor.numel), holder, is_result, is_exported))
    return found


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _on_the_heap() -> tuple[list[Tensor], list[Any]]:
    """Return the tensors whose ops reach a mode, and the optimisers."""
    kinds = set(filter(torch_private.is_plain_type, _with_subclasses(Tensor)))
    wanted = kinds | _with_subclasses(torch.optim.Optimizer)
    items = [item for item in gc.get_objects() if type(item) in wanted]
    tensors = [item for item in items if type(item) in kinds]
    torch_private.own(tensors)
    return tensors, [item for item in items if type(item) not in kinds]


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def _gradients(tensors: list[Tensor]) -> list[Tensor]:
    """A gradient may have no Python object yet."""
    return [t.grad for t in tensors if t.is_leaf and t.grad is not None]


def _by_storage(tensors: list[Tensor], device: torch.device | None) -> Iterable[list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        is_plain = not torch_private.is_transformed(tensor) and not tensor.is_nested
        if is_plain and device in (None, tensor.device):
            groups.setdefault(torch_private.storage_key(tensor), []).append(tensor)
    return groups.values()


def saved_by_autograd(results: list[Tensor]) -> list[Tensor]:
    """Return what the graphs behind these tensors keep for the backward pass, the oldest first."""
    nodes = dict.fromkeys(filter(None, [tensor.grad_fn for tensor in results]))
    stack = [*nodes]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                stack.append(node)
    return [t for node in reversed(nodes) for t in torch_private.saved_tensors_of(node)]
