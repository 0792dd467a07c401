"""Runs a GPU's backward pass on the thread that calls `backward`, as a CPU's always does.

Autograd otherwise hands it to a thread of its own while the caller waits in C++. Python runs signal
handlers only on the main thread, so Ctrl-C would wait for the whole pass, which can take minutes
in a small budget. Every PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..dispatch.session import Session
from .declaration import patch


@patch("Ctrl-C in a backward pass")
@contextmanager
def on_the_calling_thread(session: Session) -> Iterator[None]:
    """Turn autograd's device threads off. A budget serves one device, so they overlap nothing."""
    with torch.autograd.set_multithreading_enabled(False):
        yield
