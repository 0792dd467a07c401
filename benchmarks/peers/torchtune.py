"""torchtune's activation offloading, which copies on a stream of its own."""

from .pytorch import Plain, Unsuitable


class Torchtune(Plain):
    title = "torchtune's offloading"

    def prepare(self):
        if self.trial.device == "cpu":
            raise Unsuitable("needs a GPU")
        try:
            from torchtune.training import OffloadActivations
        except ImportError as error:
            raise Unsuitable(f"{error.name} is not installed") from None
        self._offloading = OffloadActivations()

    def backward(self, inputs, target):
        with self._offloading:
            loss = self.loss(self.model(inputs), target)
        loss.backward()
