"""CPU kernels for the ops of `nn.SyncBatchNorm`, so that its own autograd function can run here.

They work on whole tensors, by the formulas of the CUDA kernels.
"""

import torch
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm


def spread(vector, x, default=None):
    return default if vector is None else vector.view(-1, *[1] * (x.dim() - 2))


def others(x):
    return [0, *range(2, x.dim())]


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(widened(x), others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, rstds, mean_so_far, var_so_far, rate, eps, counts
):
    count, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (rstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if mean_so_far is not None:
        mean_so_far.lerp_(mean, rate)
        var_so_far.lerp_(variance * count / (count - 1), rate)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, rstd, eps):
    y = (x - spread(mean, x)) * spread(rstd, x) * spread(weight, x, 1) + spread(bias, x, 0)
    return y.to(x.dtype)


def batch_norm_backward_reduce(grad, x, mean, rstd, weight, for_input, for_weight, for_bias):
    plain, centred = widened(grad).sum(others(x)), (grad * (x - spread(mean, x))).sum(others(x))
    results = plain, centred, centred * rstd, plain.clone()
    wanted = for_input, for_input, for_weight, for_bias
    return tuple(result if asked else None for result, asked in zip(results, wanted))


def batch_norm_backward_elemt(grad, x, mean, rstd, weight, plain, centred, counts):
    count = counts.sum()
    slope = (x - spread(mean, x)) * spread(rstd**2 * centred / count, x)
    y = (grad - spread(plain / count, x) - slope) * spread(rstd, x) * spread(weight, x, 1)
    return y.to(x.dtype)


def registered():
    """They last as long as the returned library."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            library.impl(name, kernel, "CPU")
    return library


class Synchronised(nn.modules.batchnorm._BatchNorm):
    """`nn.SyncBatchNorm` without its refusal of tensors on the CPU."""

    def forward(self, x):
        self.num_batches_tracked += 1
        group = torch.distributed.group.WORLD
        state = self.weight, self.bias, self.running_mean, self.running_var
        return SyncBatchNorm.apply(x, *state, self.eps, self.momentum, group, group.size())
