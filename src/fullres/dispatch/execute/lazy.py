"""Runs an op through its rule: its results are virtual tensors, and its writes are nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...ir.box import dense_strides, is_dense
from ...ir.node import Node, SourceLocation, next_serial
from ...ir.traversal import pending
from ...ops.aten.masked import Counting
from ...ops.primitives.map import elementwise
from ...ops.primitives.partial_write import small_new_parts
from ...ops.registry import (
    AfterReading,
    Layout,
    Rule,
    RuleContext,
    Unsupported,
    aten,
    empty_argument,
    require,
)
from ..calls.op_info import OpInfo, map_tensors, tensors_in
from ..calls.strides import masked_layout
from ..pytorch.backend_flags import current_flags
from ..storage.materialize import Materializer
from ..storage.record import StorageRecord
from ..storage.table import StorageTable
from .data_dependent import count_and_finish, read_and_finish
from .mem_overlap import is_same_view, require_no_overlap

# On a GPU, their subscripts and scalars may be on the host.
_TAKE_HOST_ARGUMENTS = {
    "index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put", "index_fill",
}  # fmt: skip


@dataclass
class Built:
    """The nodes of one op. Nothing has changed yet, so it can still run untiled instead."""

    results: list[tuple[Node | None, Any]]  # with a layout, or with a result that is no tensor
    writes: list[tuple[Tensor, Node]]
    eager: list[Node]
    single: bool
    origin: SourceLocation
    finish: "Callable[[Materializer], Built] | None" = None  # if its geometry depends on data
    # It selects from a pending tensor, which is stored only if the program still has it by then.
    selects: bool = False


def build(
    storages: StorageTable, info: OpInfo, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any],
    layouts: tuple[Any, ...], origin: SourceLocation,
) -> Built:  # fmt: skip
    """Apply `rule` to a call, or raise `Unsupported` if it does not cover the arguments."""
    device, tensors = storages.device, dict[Node, Tensor]()
    first = next_serial()

    def node_of(tensor: Tensor) -> Node | None:
        if not tensor.numel():
            return empty_argument(rule, tensor)
        stored, resolve = _as_stored(tensor)
        node = resolve(storages.node_of(stored))
        if tensor.device != device and _is_moved(info, args, tensor):
            # Pageable memory is staged before the call returns. Pinned memory is read later.
            queued = tensor.is_cpu and not tensor.is_pinned()
            node = elementwise(lambda tile: tile.to(device, non_blocking=queued), node)
        else:
            require(tensor.device == device or (tensor.is_cpu and not tensor.dim()))
        tensors[node] = tensor
        return node

    if layouts and layouts[0] and not prod(layouts[0].shape):
        # Nothing to compute, as for an image without objects, so the inputs can stay virtual.
        require(len(layouts) == 1 and not info.written and not info.is_random)
        return Built([(None, layouts[0])], [], [], True, origin)
    if info.in_place:  # each kernel has its own way with an expanded target
        require(all(stride or n == 1 for n, stride in zip(args[0].shape, args[0].stride())))
        if info.name == "copy" and isinstance(args[1], Tensor) and is_same_view(*args[:2]):
            return Built([], [], [], True, origin)  # this ends `x[i] += y`
        require_no_overlap(info, args[0], tensors_in(args[1:]))
    positional, named = map_tensors(node_of, info.bind(args, kwargs))
    call = RuleContext(
        info.functional, info.name, device, layouts, [a.name for a in info.arguments]
    )

    def assemble(returned: Any) -> Built:
        single = not isinstance(returned, tuple)
        returns = [returned] if single else returned
        known = layouts or [masked_layout(info, args, node) for node in returns]
        results = list(zip(returns, known))
        require(len(results) == len(known))
        for node, layout in results:
            require(not node or (node.shape, node.dtype) == (layout.shape, layout.dtype))
        results = [(node if node and node.numel else None, layout) for node, layout in results]
        writes = [(tensors[old], new) for old, new in call.writes]
        if info.in_place:
            stored, resolve = _as_stored(args[0])
            writes, results = [(stored, resolve(returned))], []
        made = [*[new for _, new in writes], *[node for node, _ in results if node]]
        nodes = pending([*made, *call.eager], _Older(first))
        flags = current_flags() if any(n.tile_op and n.tile_op.flops for n in nodes) else None
        for node in nodes:
            node.origin, node.flags = origin, flags
        return Built(results, writes, call.eager, single, origin, selects=selects)

    outcome, selects = rule(call, *positional, **named), False
    for compared in [tensors[node] for node in call.compared]:
        record = storages.find(compared)
        if record is not None and record.node is not None:
            record.node.is_compared = True
            call.eager += [record.node] * compared.requires_grad
            selects |= record.node.data is None and not compared.requires_grad
    if isinstance(outcome, Counting):
        return Built([], [], [], True, origin, lambda m: assemble(count_and_finish(m, outcome)))
    if isinstance(outcome, AfterReading):

        def after_reading(materializer: Materializer) -> Built:
            if call.compared:
                materializer.compute(call.eager)
            return assemble(read_and_finish(materializer, outcome))

        return Built([], [], [], info.returns_one, origin, after_reading)
    return assemble(outcome)


def _as_stored(tensor: Tensor) -> tuple[Tensor, Callable[[Node], Node]]:
    """Return a lazily conjugated or negated tensor without that, and what does it to a node."""
    if not tensor.is_conj() and not tensor.is_neg():
        return tensor, lambda node: node
    conjugated, negated = tensor.is_conj(), tensor.is_neg()

    def resolve(node: Node) -> Node:
        node = elementwise(torch.conj_physical, node) if conjugated else node
        return elementwise(torch.neg, node) if negated else node

    stored = tensor.conj() if conjugated else tensor
    return aten._neg_view(stored) if negated else stored, resolve


def _is_moved(info: OpInfo, args: tuple[Any, ...], tensor: Tensor) -> bool:
    """Return whether the op's own kernel would bring this argument over from another device."""
    if info.name in ("copy", "_to_copy"):
        return True
    if info.name not in _TAKE_HOST_ARGUMENTS or not tensor.is_cpu or tensor is args[0]:
        return False
    is_subscript = isinstance(args[1], (list, tuple)) and any(tensor is i for i in args[1])
    return is_subscript or not tensor.dim()


class _Older:
    """Contains the nodes that were made before a given one."""

    def __init__(self, serial: int) -> None:
        self.serial = serial

    def __contains__(self, node: Any) -> bool:
        return bool(node.serial < self.serial)


def commit(
    storages: StorageTable,
    materializer: Materializer,
    built: Built,
    activation: bool,
    small: int,
    wait: bool,
) -> list[Any]:
    """Carry out the writes and make the results.

    Results below `small` bytes become resident at once, or with `wait` when the backward pass ends.
    """
    built = built.finish(materializer) if built.finish else built
    if built.selects and not wait:
        small = min(small, storages.smallest)
    # First all that can fail, so that a failed call leaves no tensor behind and changes none.
    now = [n for n, _ in built.results if n and n.inputs and n.nbytes < small and not wait]
    real = [new for target, new in built.writes if not _is_lazy(storages.find(target))]
    materializer.compute([*built.eager, *now, *real])
    results: list[Any] = []
    due = []
    for node, layout in built.results:
        if not isinstance(layout, Layout):
            results.append(layout)
            continue
        if node is None:  # such as a library's scratch space, or the seed of a dropout of zero
            results.append(torch.zeros(layout.shape, dtype=layout.dtype, device=storages.device))
            continue
        if not is_dense(layout.shape, layout.strides):
            layout = Layout(layout.shape, dense_strides(layout.shape), layout.dtype)
        results.append(tensor := storages.new_virtual(node, layout, activation))
        if node.nbytes < small and (record := storages.find(tensor)):
            due.append(record)
    if wait:
        materializer.waiting.update((record.key, record) for record in due)
        due = []
    materializer.materialize(due)
    for target, new in built.writes:
        record = storages.find(target)
        if not _write_virtual(materializer, target, new):
            materializer.compute([new])
            with storages.locked([record] if record else []):
                if record is not None:
                    materializer.materialize([record])
                    storages.copy_on_write(record)
                materializer.copy(new, target)
    return results


def export(
    materializer: Materializer, built: Built, device: torch.device, pin: bool | None
) -> Tensor:
    """Return the result of a copy to another device, which is moved block by block."""
    ((node, layout),) = built.results
    node = None if device.type == "meta" else node
    materializer.compute([node] if node else [])
    target = torch.empty_strided(
        layout.shape, layout.strides, dtype=layout.dtype, device=device, pin_memory=bool(pin)
    )
    if node:
        materializer.copy(node, target)
    return target


def _is_lazy(record: StorageRecord | None) -> bool:
    return record is not None and record.node is not None


def _write_virtual(materializer: Materializer, target: Tensor, new: Node) -> bool:
    """Write to a lazy storage. Return False if it is none, or if no node can express the write."""
    storages = materializer.storages
    record = storages.find(target)
    if record is None or record.node is None:
        return False
    since = record.node.serial
    try:
        storages.write(record, target, new)
    except Unsupported:
        return False
    materializer.compute(small_new_parts(record.node, since))
    return True
