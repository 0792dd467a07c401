"""PyTorch's global settings that change a kernel's result, for work that runs after its call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from . import torch_private

_cudnn: Any = torch.backends.cudnn
_matmul: Any = torch.backends.cuda.matmul
_mkldnn: Any = torch.backends.mkldnn


class _Defaults:
    dtype = property(lambda _: torch.get_default_dtype(), lambda _, d: torch.set_default_dtype(d))


# Setting an `allow_tf32` resets the newer `fp32_precision`, so those must come after it.
_SETTINGS = [
    (_Defaults(), "dtype"),
    (_cudnn, "enabled"), (_cudnn, "benchmark"), (_cudnn, "deterministic"), (_mkldnn, "enabled"),
    (_cudnn, "allow_tf32"), (_matmul, "allow_tf32"),
    (_matmul, "allow_fp16_reduced_precision_reduction"),
    (_matmul, "allow_bf16_reduced_precision_reduction"),
]  # fmt: skip
if hasattr(_cudnn, "conv"):
    _OWNERS = _cudnn.conv, _cudnn.rnn, _matmul, _mkldnn.conv, _mkldnn.matmul
    _SETTINGS += [(owner, "fp32_precision") for owner in _OWNERS]

Flags = Callable[[], AbstractContextManager[None]]  # puts one moment's settings in force
_known: dict[tuple[Any, ...], Flags] = {}


def current_flags() -> Flags:
    """Return the settings that a kernel would run with now. Equal settings are one object."""
    key = torch_private.kernel_settings()
    return _known.get(key) or _known.setdefault(key, partial(_applying, key, _read()))


@contextmanager
def _applying(key: tuple[Any, ...], values: list[Any]) -> Iterator[None]:
    if key == torch_private.kernel_settings():
        yield
        return
    before = _read()
    _write(values)
    try:
        yield
    finally:
        _write(before)


def _read() -> list[Any]:
    values = []
    for owner, name in _SETTINGS:
        try:
            values.append(getattr(owner, name))
        except RuntimeError:  # `allow_tf32` has no value once `fp32_precision` contradicts it
            values.append(None)
    return values


def _write(values: list[Any]) -> None:
    for place, (owner, name) in enumerate(_SETTINGS):
        if values[place] is not None and values[place] != _read()[place]:
            setattr(owner, name, values[place])
