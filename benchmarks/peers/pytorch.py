"""The plain step, and the peers that take only a setting or a wrapper."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from .. import heap

_ACTIVATION_SHARE = 0.3
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Unsuitable(Exception):
    """The peer cannot run this workload here. The message goes into the table."""


class Plain:
    title = "plain"
    has_costly_setup = False
    """If so, the memory that the setup and the first step take is not held against it."""

    def __init__(self, model, loss, trial):
        self.model, self.loss, self.trial = model, loss, trial
        self.prepare()

    def prepare(self):
        pass

    def arrange(self, tensor):
        return tensor

    def backward(self, inputs, target):
        self.loss(self.model(inputs), target).backward()


class ChannelsLast(Plain):
    title = "channels-last"

    def prepare(self):
        self.model.to(memory_format=_CHANNELS_LAST[len(self.trial.shape)])

    def arrange(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(memory_format=_CHANNELS_LAST[tensor.ndim])


class KeptPages(Plain):
    title = "glibc keeps its pages"

    def prepare(self):
        if not heap.keep_pages():
            raise Unsuitable("needs glibc")


class Checkpointed(Plain):
    title = "activation checkpointing"

    def prepare(self):
        for block in self.model.blocks():
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
            )


class SavedOnCpu(Plain):
    title = "save_on_cpu"

    def prepare(self):
        if self.trial.device == "cpu":
            raise Unsuitable("needs a GPU")

    def backward(self, inputs, target):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            super().backward(inputs, target)


class Compiled(Plain):
    title = f"torch.compile, memory budget {_ACTIVATION_SHARE}"
    has_costly_setup = True

    def prepare(self):
        from torch._functorch import config

        config.activation_memory_budget = _ACTIVATION_SHARE
        model, loss = self.model, self.loss
        self._loss_of = torch.compile(lambda x, y: loss(model(x), y), fullgraph=True, dynamic=False)

    def backward(self, inputs, target):
        self._loss_of(inputs, target).backward()
