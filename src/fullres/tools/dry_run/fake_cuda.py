"""Lets code that asks for CUDA run on the CPU.

Tensors "on the GPU" are CPU tensors with a mark. The program and its libraries are told that they
are on cuda:0, while PyTorch's own Python code is told the truth, so that it takes its CPU paths.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.patch import wrapped
from ...dispatch.calls.op_info import map_tensors

_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSIDE = (_TORCH, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
# An optimiser takes more memory on a GPU, where it updates all weights at once.
_OPTIMIZERS = os.path.join(_TORCH, "optim", "optimizer.py")
_RELAYS = ("__torch_function__", "handle_torch_function", "wrapper")
_GPU = torch.device("cuda", 0)
_ABOUT_THE_GPU = {"device": _GPU, "is_cuda": True, "is_cpu": False}
_MEMORY = 1 << 40  # so that no program shrinks its batch
# Autocast runs these in float32 on a GPU, but not on a CPU.
_IN_FLOAT32 = {
    "softmax", "log_softmax", "layer_norm", "group_norm", "rms_norm", "interpolate", "sum",
    "cumsum", "exp", "log", "pow", "__pow__", "rsqrt", "softplus", "logsumexp",
}  # fmt: skip
_IDLE = (
    "init", "set_device", "synchronize", "empty_cache", "ipc_collect", "manual_seed",
    "manual_seed_all", "reset_peak_memory_stats", "reset_max_memory_allocated",
    "set_per_process_memory_fraction", "set_rng_state", "set_rng_state_all",
)  # fmt: skip
_ZERO = (
    "current_device", "memory_allocated", "max_memory_allocated", "memory_reserved",
    "max_memory_reserved",
)  # fmt: skip


class Marks(Protocol):
    """Remembers which tensors the program believes to be on the GPU."""

    def is_on_gpu(self, tensor: Tensor) -> bool: ...

    def place(self, tensor: Tensor, on_gpu: bool) -> None: ...


class FakeCuda(TorchFunctionMode):
    """Keeps all tensors on the CPU. Without `marks`, they also admit to being there."""

    def __init__(self, marks: Marks | None, available: bool) -> None:
        """`available` is the program's answer from `torch.cuda.is_available()`."""
        super().__init__()
        self._marks, self._available = marks, available
        self.used = False  # whether the program asked for CUDA

    @contextmanager
    def active(self) -> Iterator[None]:
        name = "a fake GPU"
        gpu = SimpleNamespace(name=name, total_memory=_MEMORY, major=8, minor=0)
        answers: dict[str, Any] = dict.fromkeys(_IDLE) | dict.fromkeys(_ZERO, 0)
        answers |= {
            "is_bf16_supported": True,
            "get_device_name": name,
            "get_device_capability": (gpu.major, gpu.minor),
            "get_device_properties": gpu,
            "mem_get_info": (_MEMORY, _MEMORY),
            "get_rng_state": torch.get_rng_state(),
            "get_rng_state_all": [torch.get_rng_state()],
        }
        new: dict[str, Any] = {key: partial(_answer, value) for key, value in answers.items()}
        new |= {
            "is_available": lambda _: self._available and not _called_from_inside(),
            "device_count": lambda _: int(self._available and not _called_from_inside()),
        }
        with ExitStack() as exits:
            for key in new.keys() & vars(torch.cuda).keys():
                exits.enter_context(wrapped(torch.cuda, key, new[key]))
            for key in ("__init__", "__enter__", "__exit__"):
                exits.enter_context(wrapped(torch.cuda.device, key, partial(_answer, None)))
            exits.enter_context(wrapped(torch.autocast, "__init__", _autocast_on_cpu))
            exits.enter_context(wrapped(torch, "load", _load_to_cpu))
            exits.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*CUDA is not available")
            exits.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", "")
            if asked in _ABOUT_THE_GPU and self._is_on_gpu(args[0]) and not _called_from_inside():
                return _ABOUT_THE_GPU[asked]
        elif args and isinstance(args[0], Tensor) and name in ("to", "cuda", "cpu", "pin_memory"):
            return self._move(name, args[0], list(args[1:]), dict(kwargs))
        elif _is_cuda(kwargs.get("device")) and name != "_parse_to":
            made = func(*args, **kwargs | {"device": "cpu"})
            if args and made is args[0] and self._marks and not self._is_on_gpu(made):
                made = made.clone()  # `as_tensor`
            return self._placed(made, True)
        elif kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        elif args and isinstance(args[0], Tensor) and self._is_on_gpu(args[0]):
            return _as_on_a_gpu(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _move(self, name: str, tensor: Tensor, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        if name == "pin_memory":
            return tensor
        here = there = self._is_on_gpu(tensor)
        if name != "to":
            layout = kwargs.get("memory_format", torch.preserve_format)
            args, kwargs, there = ["cpu"], {"memory_format": layout}, name == "cuda"
        elif args and isinstance(args[0], Tensor):
            there = self._is_on_gpu(args[0])
        elif args and isinstance(args[0], (str, int, torch.device)):
            there = _is_cuda(args[0])
            args[0] = "cpu" if there else args[0]
        elif kwargs.get("device") is not None:
            there = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if there else kwargs["device"]
        moved = tensor.to(*args, **kwargs)
        if self._marks and here != there and moved is tensor:
            moved = tensor.to(tensor.dtype, copy=True)
        return self._placed(moved, there)

    def _placed(self, made: Any, on_gpu: bool) -> Any:
        self.used |= on_gpu
        if self._marks and isinstance(made, Tensor):
            self._marks.place(made, on_gpu)
        return made

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        return self._marks is not None and self._marks.is_on_gpu(tensor)


def _answer(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


def _called_from_inside() -> bool:
    """Return whether the code that called our caller is PyTorch's or our own."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in _RELAYS and frame.f_back:
        frame = frame.f_back
    file = frame.f_code.co_filename
    picks_kernels = file == _OPTIMIZERS and frame.f_code.co_name == "<genexpr>"
    return file.startswith(_INSIDE) and not picks_kernels


def _is_cuda(device: Any) -> bool:
    if isinstance(device, (str, torch.device)):
        return str(device).startswith("cuda")
    return type(device) is int


def _as_on_a_gpu(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func`, adjusted where a CPU's choice of ops would hold other tensors than a GPU's."""
    if func is F.dropout and kwargs["training"] and not kwargs["inplace"] and 0 < kwargs["p"] < 1:
        return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is boolean
    if name == "scaled_dot_product_attention":  # with dropout, a CPU would store all the scores
        if len(args) > 4:
            return func(*args[:4], 0.0, *args[5:], **kwargs)
        return func(*args, **kwargs | {"dropout_p": 0.0})
    if name in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
        halves = (torch.float16, torch.bfloat16)
        args = map_tensors(lambda t: t.float() if t.dtype in halves else t, args)
    return func(*args, **kwargs)


def _autocast_on_cpu(
    initialise: Any, self: Any, /, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.float16
    initialise(self, device_type, dtype, *args, **kwargs)


def _load_to_cpu(load: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)
