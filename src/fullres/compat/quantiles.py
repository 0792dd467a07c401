"""Lets `quantile` stream. Every PyTorch version expands it, above the mode, into a whole sort."""

from contextlib import AbstractContextManager

from ..dispatch.execute import quantile
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch


@patch("quantile", torch_private.COMPOSITE_NEEDS, "It needs all its elements in memory.")
def in_a_session(session: Session) -> AbstractContextManager[None]:
    return quantile.without_sorting()
