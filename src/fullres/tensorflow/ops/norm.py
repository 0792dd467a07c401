"""Fused batch norms, local response norms, and biases.

A batch norm's reserve spaces hold the mean and the biased variance, as on a CPU, so either
direction may run in TensorFlow. The variance that it returns for the moving average is unbiased.
"""

from functools import partial, reduce

import torch
from torch import Tensor

from ...ops.registry import aten
from .layout import from_torch, has_channels_first, padded, to_torch
from .registry import Attrs, expect, translates


@translates("FusedBatchNorm", "FusedBatchNormV2")
def batch_norm(
    attrs: Attrs, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, ...]:
    expect(x.numel(), "it is empty")
    normalise = partial(aten.native_batch_norm, to_torch(attrs, x), scale, offset)
    if not attrs["is_training"]:
        y = normalise(mean, variance, False, 0.0, attrs["epsilon"])[0]
        return from_torch(attrs, y), mean, variance, mean, variance
    count = x.numel() // len(scale)
    batch_mean, unbiased = torch.zeros_like(scale), torch.zeros_like(scale)
    y = normalise(batch_mean, unbiased, True, 1.0, attrs["epsilon"])[0]
    unbiased = unbiased if count > 1 else torch.zeros_like(scale)
    moving = batch_mean, unbiased
    if (share := attrs.get("exponential_avg_factor", 1)) != 1:
        moving = mean.lerp(batch_mean, share), variance.lerp(unbiased, share)
    return from_torch(attrs, y), *moving, batch_mean, unbiased * ((count - 1) / count)


@translates("FusedBatchNormV3")
def batch_norm_v3(attrs: Attrs, x: Tensor, scale: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    return *batch_norm(attrs, x, scale, *rest), scale.new_zeros(())


@translates("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_gradient(
    attrs: Attrs, grad: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor,
    *reserve: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    expect(x.numel(), "it is empty")
    epsilon = attrs["epsilon"]
    grad_x, grad_scale, grad_offset = aten.native_batch_norm_backward(
        to_torch(attrs, grad), to_torch(attrs, x), scale, mean, variance, mean,
        (variance + epsilon).rsqrt(), attrs["is_training"], epsilon, [True] * 3,
    )  # fmt: skip
    unused = scale.new_zeros(0)
    return from_torch(attrs, grad_x), grad_scale, grad_offset, unused, unused


def _over_neighbours(attrs: Attrs, x: Tensor) -> Tensor:
    """Add to each channel of a channels-first image those within `depth_radius` of it."""
    radius = min(attrs["depth_radius"], x.shape[1] - 1)
    wider = padded(x, [(radius, radius), (0, 0), (0, 0)])
    return reduce(torch.add, [wider.narrow(1, i, x.shape[1]) for i in range(2 * radius + 1)])


def _energy(attrs: Attrs, x: Tensor) -> Tensor:
    return attrs["bias"] + attrs["alpha"] * _over_neighbours(attrs, x.float().square())


@translates("LRN")
def local_response_norm(attrs: Attrs, x: Tensor) -> Tensor:
    x = to_torch(attrs, x)
    return from_torch(attrs, (x * _energy(attrs, x) ** -attrs["beta"]).to(x.dtype))


@translates("LRNGrad", shape_only=[2])
def local_response_norm_gradient(attrs: Attrs, grad: Tensor, x: Tensor, y: object) -> Tensor:
    x, energy = to_torch(attrs, x), _energy(attrs, to_torch(attrs, x))
    direct = to_torch(attrs, grad) * energy ** -attrs["beta"]
    shared = x * _over_neighbours(attrs, direct * x / energy)
    return from_torch(
        attrs, direct.sub(shared, alpha=2 * attrs["alpha"] * attrs["beta"]).to(x.dtype)
    )


@translates("BiasAdd", "BiasAddV1")
def add_bias(attrs: Attrs, x: Tensor, bias: Tensor) -> Tensor:
    if x.dim() < 4 and not has_channels_first(attrs):
        return x + bias
    return from_torch(attrs, to_torch(attrs, x) + bias.view(-1, *[1] * (x.dim() - 2)))


@translates("BiasAddGrad")
def bias_gradient(attrs: Attrs, grad: Tensor) -> Tensor:
    if grad.dim() < 4 and not has_channels_first(attrs):
        return grad.sum(list(range(grad.dim() - 1)), dtype=grad.dtype)
    return to_torch(attrs, grad).sum([0, *range(2, grad.dim())], dtype=grad.dtype)
