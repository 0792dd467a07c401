"""Libraries that offload or recompute a GPU's activations. Each is used if it is installed."""

from importlib import import_module

from .pytorch import Plain, Unsuitable

_ROCKMATE_BYTES = 5 << 30  # for activations: about what a 6 GB card leaves them


def _library(name, trial):
    if trial.device == "cpu":
        raise Unsuitable("needs a GPU")
    try:
        return import_module(name)
    except ImportError as error:
        raise Unsuitable(f"{error.name} is not installed") from None


class Torchtune(Plain):
    title = "torchtune's offloading"

    def prepare(self):
        self._offloading = _library("torchtune.training", self.trial).OffloadActivations()

    def backward(self, inputs, target):
        with self._offloading:
            loss = self.loss(self.model(inputs), target)
        loss.backward()


class Rockmate(Plain):
    title = "Rockmate"
    has_costly_setup = True

    def prepare(self):
        self._solve, self._planned = _library("rockmate", self.trial).PureRockmate, None

    def backward(self, inputs, target):
        if self._planned is None:
            self._planned = self._solve(self.model, [inputs], _ROCKMATE_BYTES)
        self.loss(self._planned(inputs), target).backward()
