"""Softmax, and the cross entropies, which return the gradient of their logits beside the loss."""

import torch
from torch import Tensor

from ...ir.node import wide
from .layout import AxisOrder
from .registry import Attrs, translates, within


@translates("Softmax")
def softmax(attrs: Attrs, logits: Tensor) -> Tensor:
    order = AxisOrder(logits)
    return order.back(order.view(logits).softmax(order.axis(-1)))


@translates("LogSoftmax")
def log_softmax(attrs: Attrs, logits: Tensor) -> Tensor:
    order = AxisOrder(logits)
    return order.back(order.view(logits).log_softmax(order.axis(-1)))


@translates("SoftmaxCrossEntropyWithLogits")
def cross_entropy(attrs: Attrs, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits, labels = torch.broadcast_tensors(logits, labels)
    logs = logits.log_softmax(1, dtype=wide(logits.dtype))
    return -(labels * logs).sum(1).to(logits.dtype), (logs.exp() - labels).to(logits.dtype)


@translates("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(attrs: Attrs, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    classes = logits.shape[1]
    labels, outside = within(labels, classes, "The label")
    logs = logits.log_softmax(1, dtype=wide(logits.dtype))
    if outside is not None:  # The loss and the gradient of such a row are NaN.
        logs = logs.masked_fill(outside[:, None], torch.nan)
    hits = labels[:, None] == torch.arange(classes, dtype=labels.dtype, device=labels.device)
    loss = -torch.where(hits, logs, 0).sum(1)
    return loss.to(logits.dtype), logs.exp().add(hits, alpha=-1).to(logits.dtype)
