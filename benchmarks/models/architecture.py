"""One row of the sweep: a model, its loss, and the two sizes at which it runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Objective:
    title: str
    batch: Callable
    """From the side of an image or a volume: the input, and then its targets."""
    loss: Callable | str
    """From the model and the batch, or Keras's name for it."""


@dataclass(frozen=True)
class Architecture:
    name: str
    task: str
    network: Callable
    """From the side, since some models are built for one size."""
    objective: Objective
    side: int
    """Where a plain step needs a little over 3 GiB."""
    tiny: int = 64
    """Where it is compared in float64."""
    note: str = ""
    """What it is there for, and how it differs from a published variant."""

    def prepare(self, side):
        """The model and its batch, the same at every call."""
        torch.manual_seed(0)
        model = self.network(side).to(torch.get_default_dtype()).train()
        unsilence(model)
        return model, self.objective.batch(side)


@torch.no_grad()
def unsilence(model):
    """A norm, layer scale or projection that starts at zero would hide its whole branch."""
    for name, weight in model.named_parameters():
        if weight.numel() and weight.min() == weight.max() and weight.abs().max() < 0.1:
            if "bias" in name:
                weight.normal_(0, 0.02)
            elif weight.squeeze().dim() <= 1:
                weight.uniform_(0.25, 0.75)
            else:
                weight.normal_(0, weight[0].numel() ** -0.5)
