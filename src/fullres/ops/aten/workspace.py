"""Memory that stock kernels take beside their results, when they run on untiled tensors."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

_NONE = {"cat", "stack", "mm", "addmm", "bmm", "index", "index_select", "gather", "embedding"}
# A fused recurrent layer keeps gates and states for every step: so many times its output.
RECURRENT_WORKSPACE = 16
_LOSSES = ("loss", "entropy")


def workspace(name: str, args: Sequence[Any], inputs: Sequence[Tensor], results: int) -> int:
    """Return an upper estimate, in bytes, for an op whose results take `results` bytes."""
    sizes = [tensor.nbytes for tensor in inputs]
    if name.startswith("convolution"):
        return _convolution(name, args, sum(sizes), results)
    if not inputs:
        return 0
    if "deform_conv2d" in name:  # it samples its input once per kernel element
        x, weight, offsets = inputs[name.endswith("backward") :][:3]
        columns = min(len(x), 32) * x.shape[1] * prod(weight.shape[2:]) * prod(offsets.shape[2:])
        return 2 * (columns * x.itemsize + results) + sum(sizes)
    if name == "mkldnn_rnn_layer":
        return RECURRENT_WORKSPACE * max(results, sizes[0])
    gathered = sum(tensor.nbytes for tensor in inputs if not tensor.is_contiguous())
    if "index_put" in name:  # a mask becomes an index per axis, and those are copied
        gathered += sum(16 * t.dim() * t.numel() for t in inputs[1:] if t.dtype == torch.bool)
    if name in _NONE or name.startswith(("new_", "native_batch_norm", "max_pool", "nll_loss")):
        return gathered
    if any(word in name for word in _LOSSES):
        return gathered + 3 * max(sizes)
    if name == "sort" and inputs[0].is_floating_point():
        # A CPU merges through a buffer of pairs. A GPU also has the indices that it begins with.
        return results + (12 if inputs[0].is_cpu else 20) * inputs[0].numel()
    if _ranks(name):
        return results + 16 * inputs[0].numel()  # a copy of the values, and their indices
    return gathered + results


def is_guessed(name: str) -> bool:
    """Return whether an op's `workspace` counts its results once more, only to be safe."""
    known = ("convolution", "deform_conv2d", "mkldnn_rnn_layer", *_LOSSES)
    return not any(word in name for word in known)


def _ranks(name: str) -> bool:
    selects = name in ("sort", "topk", "kthvalue", "order_statistics")
    return selects or "median" in name or "unique" in name


def gradient_columns(
    batch: int, outputs: Sequence[int], kernel: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int,
) -> int:  # fmt: skip
    """Return how many windows of one group oneDNN copies at once, for a float32 gradient.

    Without AVX-512 its direct kernel declines common cases (`jit_avx2_conv_kernel_f32.cpp`). Then
    each thread unfolds one plane of one sample.
    """
    kind = torch.backends.cpu.get_cpu_capability()
    declined = max(dilation) > 1 or kernel[-1] >= 14 or groups > 1 or any(padding[:-2])
    if kind == "AVX512" or (kind == "AVX2" and not declined) or prod(kernel) == 1:
        return 0
    return min(batch * groups, torch.get_num_threads()) * prod(outputs[-2:])


def _convolution(name: str, args: Sequence[Any], inputs: int, results: int) -> int:
    backward = name.endswith("backward")
    x, weight = args[backward], args[1 + backward]
    transposed = args[7 if backward else 6]
    # Libraries convert each side to a layout of their own, and a transposed result twice.
    copies = inputs + (2 if transposed else 1) * results
    onednn = x.dtype == torch.float32 and (len(x) > 1 or prod(x.shape[:4]) > 20480)
    if not x.is_cpu or (onednn and not backward):
        return copies
    if onednn:
        outputs = (x if transposed else args[0]).shape[2:]
        positions = gradient_columns(len(x), outputs, weight.shape[2:], args[5], args[6], args[9])
    elif transposed:
        positions = x.numel() // x.shape[1]
    else:
        positions = (args[0].numel() if backward else results // x.itemsize) // len(weight)
    return copies + positions * prod(weight.shape[1:]) * x.itemsize
