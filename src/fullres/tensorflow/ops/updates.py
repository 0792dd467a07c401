"""The ops that update variables, as functions from their old values to their new ones.

Each takes the op's inputs, with the variables' values in place of their handles, which come first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .registry import Attrs, Translation, within

Tensors = tuple[Tensor, ...]


class Update(NamedTuple):
    variables: int
    translation: Translation


UPDATES: dict[str, Update] = {}


def _applies(name: str, variables: int) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        for op_type in (f"Apply{name}", f"ResourceApply{name}"):
            UPDATES[op_type] = Update(variables, Translation(function))
        return function

    return register


@_applies("GradientDescent", 1)
def descend(attrs: Attrs, x: Tensor, rate: Tensor, grad: Tensor) -> Tensor:
    return x.addcmul(grad, rate, value=-1)


@_applies("Momentum", 2)
def momentum(
    attrs: Attrs, x: Tensor, total: Tensor, rate: Tensor, grad: Tensor, share: Tensor
) -> Tensors:
    total = (total * share).add_(grad)
    step = grad.addcmul(total, share) if attrs["use_nesterov"] else total
    return x.addcmul(step, rate, value=-1), total


@_applies("KerasMomentum", 2)
def keras_momentum(
    attrs: Attrs, x: Tensor, speed: Tensor, rate: Tensor, grad: Tensor, share: Tensor
) -> Tensors:
    speed = (speed * share).addcmul(grad, rate, value=-1)
    step = (speed * share).addcmul(grad, rate, value=-1) if attrs["use_nesterov"] else speed
    return x + step, speed


def _averaged(mean: Tensor, new: Tensor, decay: Tensor) -> Tensor:
    return mean.addcmul(new - mean, 1 - decay)


@_applies("Adam", 3)
def adam(attrs: Attrs, x: Tensor, m: Tensor, v: Tensor, *rest: Tensor) -> Tensors:
    power1, power2, rate, beta1, beta2, epsilon, grad = rest
    m, v = _averaged(m, grad, beta1), _averaged(v, grad * grad, beta2)
    ahead = _averaged(m, grad, beta1) if attrs["use_nesterov"] else m
    return x - ahead * (rate * (1 - power2).sqrt() / (1 - power1)) / (v.sqrt() + epsilon), m, v


@_applies("AdamWithAmsgrad", 4)
def amsgrad(attrs: Attrs, x: Tensor, m: Tensor, v: Tensor, most: Tensor, *rest: Tensor) -> Tensors:
    power1, power2, rate, beta1, beta2, epsilon, grad = rest
    m, v = _averaged(m, grad, beta1), _averaged(v, grad * grad, beta2)
    most = torch.maximum(most, v)
    return x - m * (rate * (1 - power2).sqrt() / (1 - power1)) / (most.sqrt() + epsilon), m, v, most


@_applies("AdaMax", 3)
def adamax(attrs: Attrs, x: Tensor, m: Tensor, v: Tensor, *rest: Tensor) -> Tensors:
    power, rate, beta1, beta2, epsilon, grad = rest
    m, v = _averaged(m, grad, beta1), torch.maximum(v * beta2, grad.abs())
    return x - m / (v + epsilon) * (rate / (1 - power)), m, v


@_applies("RMSProp", 3)
def rms_prop(attrs: Attrs, x: Tensor, square: Tensor, speed: Tensor, *rest: Tensor) -> Tensors:
    rate, decay, share, epsilon, grad = rest
    square = _averaged(square, grad * grad, decay)
    speed = speed * share + grad * rate / (square + epsilon).sqrt()
    return x - speed, square, speed


@_applies("CenteredRMSProp", 4)
def centred_rms_prop(attrs: Attrs, x: Tensor, mean: Tensor, *rest: Tensor) -> Tensors:
    square, speed, rate, decay, share, epsilon, grad = rest
    mean, square = _averaged(mean, grad, decay), _averaged(square, grad * grad, decay)
    speed = speed * share + grad * rate / (square - mean * mean + epsilon).sqrt()
    return x - speed, mean, square, speed


@_applies("Adagrad", 2)
@_applies("AdagradV2", 2)
def adagrad(attrs: Attrs, x: Tensor, total: Tensor, rate: Tensor, *rest: Tensor) -> Tensors:
    *epsilon, grad = rest
    total = total.addcmul(grad, grad) if attrs["update_slots"] else total
    return x - grad * rate / (total.sqrt() + epsilon[0] if epsilon else total.sqrt()), total


@_applies("Adadelta", 3)
def adadelta(attrs: Attrs, x: Tensor, square: Tensor, steps: Tensor, *rest: Tensor) -> Tensors:
    rate, decay, epsilon, grad = rest
    square = _averaged(square, grad * grad, decay)
    step = (steps + epsilon).sqrt() * (square + epsilon).rsqrt() * grad
    return x - step * rate, square, _averaged(steps, step * step, decay)


def _added_to_rows(sign: int, attrs: Attrs, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    places, outside = within(indices.reshape(-1), len(x), "The index")
    rows = rows.expand(*indices.shape, *x.shape[1:]).reshape(len(places), *x.shape[1:])
    if outside is not None:
        rows = rows.masked_fill(outside.view(-1, *[1] * (x.dim() - 1)), 0)
    return x.index_add(0, places.long(), rows, alpha=sign)


UPDATES["ResourceScatterAdd"] = Update(1, Translation(partial(_added_to_rows, 1)))
UPDATES["ResourceScatterSub"] = Update(1, Translation(partial(_added_to_rows, -1)))
