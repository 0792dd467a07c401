"""Matrix products."""

import torch
from torch import Tensor

from .registry import Attrs, expect, translates


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(attrs: Attrs, a: Tensor, b: Tensor) -> Tensor:
    alike = a.dtype == b.dtype == attrs.get("Tout", a.dtype)
    expect(alike and a.is_floating_point(), "it multiplies integers or mixed types")
    a = a.mT if attrs.get("transpose_a") or attrs.get("adj_x") else a
    return a @ (b.mT if attrs.get("transpose_b") or attrs.get("adj_y") else b)


@translates("Einsum")
def einsum(attrs: Attrs, *operands: Tensor) -> Tensor:
    inputs, output = attrs["equation"].replace("...", "").split("->")
    expect(operands[0].is_floating_point(), "it multiplies integers")
    expect(len(set(output)) == len(output), "its result repeats an axis")
    expect(set(inputs) <= {",", *filter(str.isalpha, inputs)}, "its axes are not named by letters")
    return torch.einsum(attrs["equation"], *operands)
