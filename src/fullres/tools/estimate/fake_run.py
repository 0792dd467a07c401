"""Runs a step with shapes in place of values, so that it takes neither memory nor time.

Work that does not involve the weights, such as loading labels, really runs while it is small. All
else gives fake tensors: ordinary ones, with a storage that has a size but no memory. A result of a
few elements gets dummy values instead, so that `loss.item()` and `isfinite(loss)` work.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ...compat import loaders
from ...compat.patch import wrapped
from ...compat.raw_access import guarding_prints, guarding_raw_access
from ...diagnostics.source_location import SourceLocation, locate_op
from ...dispatch.calls.meta import predict
from ...dispatch.calls.op_info import OpCall, map_tensors, tensors_in
from ...dispatch.pytorch import torch_private
from ...ir.box import Shape
from ...ir.node import Node
from ...ops.registry import Layout
from ...sizes import MIB
from ..dry_run.op_observer import run
from .memory_trace import Lifetime, MemoryTrace

_FEW = 64  # elements
_LARGEST_REAL, _ALL_REAL = 64 * MIB, 512 * MIB
_READS = ("numpy", "__array__", "tolist")


class FakeRun:
    def __init__(self, trace: MemoryTrace, give_up: Callable[[SourceLocation], NoReturn]) -> None:
        """`give_up` gets an op whose results have a shape that depends on missing values."""
        self._trace, self._give_up = trace, give_up
        self._fake: set[Lifetime] = set()
        self._dummies: set[Lifetime] = set()  # their values come from dummy values
        self._real: set[Lifetime] = set()  # large, and computed during this run
        self._zeros: dict[Lifetime, Tensor] = {}
        self._refused = False  # by a meta kernel, which may be stricter than the real one
        # The lines at which the step looked at a dummy value other than a float.
        self.dummy_reads: list[SourceLocation] = []

    @property
    def used_dummies(self) -> bool:
        return bool(self._fake or self._dummies) or self._refused

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            self._trace.recording(self._execute),
            guarding_raw_access(self._raw_access),
            guarding_prints(self._raw_access),
            wrapped(loaders, "lazy_tensor", partial(self._image, os.getpid())),
        ):
            yield

    def _image(self, process: int, lazy_tensor: Any, node: Node, strides: Shape) -> Tensor:
        """Stands in for an image from `imread`, which is read only if it is small."""
        if os.getpid() != process or node.nbytes <= _LARGEST_REAL:  # a loader sends a description
            return lazy_tensor(node, strides)
        with torch_private.below_the_mode():
            layout = Layout(node.shape, strides, node.dtype)
            image = torch_private.new_blank(layout, torch.device("cpu"))
        self._file([image], self._fake)
        return image

    def _execute(self, call: OpCall) -> Any:
        info = call.info
        if call.device.type == "meta" or info.name in ("set", "resize"):
            return run(call)
        read = call.tensors[1:] if info.ignores_first else call.tensors
        lives = {life for tensor in read if (life := self._trace.life(tensor))}
        has_values = lives.isdisjoint(self._fake)
        learnt = any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in call.tensors)
        learnt = learnt or any(life.kind == "weights" for life in lives)
        if has_values and not learnt and lives.isdisjoint(self._dummies) and self._is_cheap(call):
            returned = run(call)
            large = [t for t in tensors_in([returned]) if not t.is_sparse and t.nbytes >= MIB]
            self._file(large, self._real)
            return returned
        if not info.returns_tensors and not info.written:
            return self._read(call, has_values)
        targets = info.targets(call.args, call.kwargs)
        layouts = () if info.in_place else self._layouts(call)
        shapes = [layout.shape for layout in layouts if isinstance(layout, Layout)]
        if has_values and all(prod(s) <= _FEW for s in (*shapes, *(t.shape for t in read))):
            try:
                returned = run(call)
            except (RuntimeError, IndexError):
                pass  # a dummy value need not be a valid index, or a probability
            else:
                self._file([*targets, *tensors_in([returned])], self._dummies)
                return returned
        for target in targets:  # the write is left out
            few = torch_private.storage_size(target) <= _FEW * target.itemsize
            self._file([target], self._dummies if few else self._fake)
        if info.in_place:
            return call.args[0] if info.returns_tensors else None
        return self._results(call, layouts, targets)

    def _file(self, tensors: list[Tensor], group: set[Lifetime]) -> None:
        group.update(life for tensor in tensors if (life := self._trace.result(tensor)))

    def _is_cheap(self, call: OpCall) -> bool:
        with torch_private.below_the_mode():
            nbytes = predict(call).nbytes
        if nbytes < MIB:
            return True
        now = len(self._trace.ops)
        self._real = {life for life in self._real if life.died >= now and life not in self._fake}
        held = sum(life.nbytes for life in self._real)
        return nbytes <= _LARGEST_REAL and held + nbytes <= _ALL_REAL and call.device.type == "cpu"

    def _read(self, call: OpCall, has_values: bool) -> Any:
        """Answers an op that returns a Python value, or that only checks its arguments."""
        returns = torch_private.schema_of(call.info.op).returns
        if call.info.name == "_local_scalar_dense":
            (tensor,) = call.tensors
            if not tensor.is_floating_point():
                self._note_dummy_read("item")
            return run(call) if has_values else _dummy("", (), tensor.dtype).item()
        if not returns:
            return None
        if call.info.name in ("equal", "allclose", "is_nonzero") and not has_values:
            self._note_dummy_read(call.info.name)
            return False
        return run(call)

    def _note_dummy_read(self, name: str) -> None:
        if self._trace.began is not None and self._trace.backward_began is None:
            self.dummy_reads.append(locate_op(name))

    def _layouts(self, call: OpCall) -> tuple[Any, ...]:
        with torch_private.below_the_mode():
            call = self._without_known_masks(call)
            prediction = predict(call, exact=True)
            if prediction.results or (prediction.results == () and not call.info.returns_tensors):
                return prediction.results
            if prediction.error is not None:
                self._refused = True
                raise prediction.error
            try:  # ops over lists, and those of other libraries
                args, kwargs = map_tensors(_on_meta, (call.args, call.kwargs))
                returned = call.info.op(*args, **kwargs)
            except Exception:
                pass
            else:
                items = returned if isinstance(returned, (list, tuple)) else [returned]
                return tuple(_layout(item) if isinstance(item, Tensor) else item for item in items)
        self._give_up(locate_op(call.info.name))

    def _without_known_masks(self, call: OpCall) -> OpCall:
        """Turns masks with values, such as those from labels, into indices of known shape."""
        if call.info.name != "index" or len(call.args) != 2:
            return call
        indices: list[Tensor | None] = []
        for index in call.args[1]:
            life = None if index is None else self._trace.life(index)
            known = life is not None and life not in self._fake and life not in self._dummies
            indices += index.nonzero().unbind(1) if known and index.dtype == torch.bool else [index]
        return OpCall(call.info, (call.args[0], indices), call.kwargs)

    def _results(self, call: OpCall, layouts: tuple[Any, ...], targets: list[Tensor]) -> Any:
        returns = torch_private.schema_of(call.info.op).returns
        results = [self._new(item, call) if isinstance(item, Layout) else item for item in layouts]
        if returns and returns[0].alias_info is not None:  # with `out=`
            for target, result in zip(targets, results):
                if target.shape != result.shape:
                    target.set_(result)  # type: ignore[arg-type]
            results = list(targets)
        if len(returns) == 1:
            return results if "List" in str(returns[0].type) else results[0]
        return tuple(results) or None

    def _new(self, layout: Layout, call: OpCall) -> Tensor:
        with torch_private.below_the_mode():
            if few := prod(layout.shape) <= _FEW:
                tensor = _dummy(call.info.name, layout.shape, layout.dtype).to(call.device)
            else:
                tensor = torch_private.new_blank(layout, call.device)
        self._file([tensor], self._dummies if few else self._fake)
        return tensor

    @contextmanager
    def _raw_access(
        self, name: str, tensors: list[Tensor], exports: bool
    ) -> Iterator[list[Tensor]]:
        lives = [self._trace.find(tensor) for tensor in tensors]
        if name in _READS and any(life in self._fake or life in self._dummies for life in lives):
            self._note_dummy_read(name)
        yield [
            self._zeros_for(tensor, life) if life and life in self._fake else tensor
            for tensor, life in zip(tensors, lives)
        ]

    def _zeros_for(self, tensor: Tensor, life: Lifetime) -> Tensor:
        """Returns zeros in place of a fake tensor, on pages that take no memory until written."""
        with torch_private.below_the_mode():
            if life not in self._zeros:
                self._zeros[life] = torch.from_numpy(np.zeros(life.nbytes + 15 & ~15, np.uint8))
            flat = self._zeros[life].view(tensor.dtype)
            return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _dummy(op: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns what a healthy step would see: finite losses, valid indices, and no alarm."""
    one = dtype.is_floating_point or op in ("all", "sum")
    return torch.full(shape, int(one), dtype=dtype, device="cpu")


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)
