"""Puts models, optimisers, tensors and random streams back as they were before a dry run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...dispatch.calls.op_info import OpCall
from ...dispatch.engine.live_tensors import live_tensors
from ...dispatch.pytorch import torch_private
from .op_observer import observing, run
from .step_hooks import instances


class Snapshot:
    """Remembers the state before a dry run. It copies values only as they are overwritten."""

    def __init__(self) -> None:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]
        modules, optimizers = instances(nn.Module), instances(Optimizer)
        tables = [vars(owner) for owner in (*modules, *optimizers)]
        tables += [item for table in tables for item in table.values() if isinstance(item, dict)]
        for optimizer in optimizers:
            tables += vars(optimizer).get("state", {}).values()
            tables += vars(optimizer).get("param_groups", ())
        # Exact types only: a subclass may refuse to be cleared.
        self._tables = [(table, dict(table)) for table in tables if _is_plain_dict(table)]
        with torch_private.below_the_mode():
            alive = [tensor for device in devices for tensor in live_tensors(device)]
            self._storages = {torch_private.storage_key(tensor): tensor.data for tensor in alive}
            held = [item for _, table in self._tables for item in table.values()]
            held = [item for item in held if issubclass(type(item), Tensor)]
            held += [tensor for tensor in alive if tensor.requires_grad]
            leaves = {id(tensor): tensor for tensor in held if tensor.is_leaf}.values()
            self._leaves = [(tensor, tensor.data, tensor.grad) for tensor in leaves]
        self._classes = [(each, type(each)) for each in (*modules, *leaves)]  # lazy ones change
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._streams = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpu_streams = [torch.cuda.get_rng_state(index) for index in gpus]

    @contextmanager
    def copying_on_write(self) -> Iterator[None]:
        """Copy tensors ahead of writes. Enter it inside a budget, and restore outside."""
        with observing(self._copy_targets):
            yield

    def restore(self) -> None:
        with torch_private.below_the_mode(), torch.no_grad():
            for target, values in reversed(self._copies.values()):
                target.copy_(values)
            self._copies.clear()
            for tensor, data, gradient in self._leaves:
                if torch_private.storage_key(tensor) != torch_private.storage_key(data):
                    tensor.data = data
                if tensor.grad is not gradient:
                    tensor.grad = gradient
        for item, kind in self._classes:
            if type(item) is not kind:
                item.__class__ = kind
        for table, before in self._tables:
            if len(table) != len(before) or any(table.get(k) is not v for k, v in before.items()):
                table.clear()
                table.update(before)
        random.setstate(self._streams[0])
        np.random.set_state(self._streams[1])
        torch.set_rng_state(self._streams[2])
        for index, state in enumerate(self._gpu_streams):
            torch.cuda.set_rng_state(state, index)

    def _copy_targets(self, call: OpCall) -> Any:
        if call.info.name not in ("set", "resize"):
            for target in call.info.targets(call.args, call.kwargs):
                storage = torch_private.storage_key(target)
                if storage and storage in self._storages:
                    view = storage, target.shape, target.stride(), target.storage_offset()
                    if view not in self._copies:
                        self._copies[view] = target.detach(), target.to("cpu", copy=True)
        return run(call)


def _is_plain_dict(table: Any) -> bool:
    return isinstance(table, dict) and type(table).__module__ in ("builtins", "collections")
