"""lightstream: the early layers run depth-first on overlapping tiles, and again in backward."""

import io
from contextlib import redirect_stdout

import torch
from torch import nn

from .pytorch import Plain, Unsuitable


class Streamed(Plain):
    title = "lightstream"
    has_costly_setup = True

    def prepare(self):
        if len(self.trial.shape) != 4:
            raise Unsuitable("streams only 2D convolutions")
        if any(isinstance(m, nn.BatchNorm2d) and m.training for m in self.model.modules()):
            raise Unsuitable("needs frozen norm statistics")
        try:
            from lightstream.core.constructor import StreamingConstructor
        except ImportError as error:
            raise Unsuitable(f"{error.name} is not installed") from None

        # Streaming ends after the second stage, which holds most of the memory by then. With all
        # four, a tile's overlap alone would be as large as the frame.
        tile = min(self.trial.shape[2:]) // 64 * 32 + 128  # two rows of tiles, with their overlap
        constructor = StreamingConstructor(
            self.model.early,
            tile,
            verbose=False,
            normalize_on_gpu=False,
            add_keep_modules=[nn.BatchNorm2d],
        )
        # As an argument, either value moves the model to CUDA. Set afterwards, this one does not.
        constructor.statistics_on_cpu = False
        with redirect_stdout(io.StringIO()):
            self._stream = constructor.prepare_streaming_model()
        for module in self.model.early.modules():  # it has swapped some for copies
            if isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)

    def backward(self, inputs, target):
        with torch.no_grad():
            features = self._stream(inputs)
        features.requires_grad_()
        self.loss(self.model.head(self.model.late(features)), target).backward()
        self._stream.backward(inputs, features.grad)
