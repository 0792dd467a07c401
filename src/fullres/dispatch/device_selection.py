"""Chooses the device that a budget applies to, when the user has not named one."""

import warnings
from math import prod
from typing import Any

import torch

from ..devices.registry import HOST, backend_for, has_accelerator, is_host
from ..sizes import MIB
from .calls.op_info import OpCall

_META = torch.device("meta")
_NETWORK_OPS = {"convolution", "addmm", "mm", "bmm"}
_SUBSTANTIAL = 1 << 14  # A seed, a counter or a test of the device has fewer elements.


class DeviceSelection:
    """The first GPU that gets a substantial tensor wins.

    Until then the CPU counts only if there is no GPU, or if a network runs on large input there:
    on a machine with a GPU, loading a data set is not what the budget is for.
    """

    def __init__(self, named: torch.device | None) -> None:
        self.named = named
        self.device = named if named == HOST else None  # A GPU may not be initialised yet.
        self._has_gpu: bool | None = None
        self._warned = False

    def choose(self, call: OpCall) -> torch.device | None:
        """Return the device to move the budget to before this op, if any."""
        info, tensors, device = call.info, call.tensors, call.device
        if device == self.device or device == _META:
            return None
        size = max([_factory_size(call.args), *[t.numel() for t in tensors]])
        is_large_layer = info.name in _NETWORK_OPS and max(t.numel() for t in tensors[:2]) >= MIB
        if self.named is not None:
            wanted = self.device is None and device.type == self.named.type
            wanted = wanted and self.named.index in (None, device.index)
        elif is_host(device):
            wanted = self.device is None and (is_large_layer or not self._gpu_exists())
        else:
            wanted = self.device in (None, HOST) and size >= _SUBSTANTIAL
        if wanted:
            backend_for(device)  # This raises if no budget can hold there.
            self.device = device
            return self.device
        if is_large_layer and not self._warned:
            self._warned = True
            warnings.warn(
                f"fullres: the budget applies to {self.device or self.named}, but `{info.name}` "
                f"runs on {device}, where nothing bounds its memory. A budget serves one device: "
                "name it with device (--device), or use one process per GPU.",
                stacklevel=2,
            )
        return None

    def _gpu_exists(self) -> bool:
        # This waits for the first op, since a script may set CUDA_VISIBLE_DEVICES after the entry.
        if self._has_gpu is None:
            self._has_gpu = has_accelerator()
        return self._has_gpu


def _factory_size(args: Any) -> int:
    sizes = next((argument for argument in args if isinstance(argument, (list, tuple))), ())
    return prod(sizes) if all(isinstance(n, int) for n in sizes) else 0
