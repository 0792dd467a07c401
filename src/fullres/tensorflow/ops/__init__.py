"""TensorFlow's ops, written as ATen ops that the engine tiles. Nothing here imports TensorFlow."""

from . import (  # noqa: F401
    augmentation,
    convolution,
    index,
    loss,
    matmul,
    norm,
    pointwise,
    pooling,
    reduction,
    resize,
    sampling,
    shape,
)
from .registry import TRANSLATIONS, InvalidArgument, Translation, Untranslatable
from .updates import UPDATES

__all__ = ["TRANSLATIONS", "UPDATES", "InvalidArgument", "Translation", "Untranslatable"]
