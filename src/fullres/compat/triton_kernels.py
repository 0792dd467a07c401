"""Lets a Triton kernel that is launched by hand hold its arguments for that call only.

Its launcher asks each for `data_ptr`, which would keep it in memory for good. Every version of
Triton needs this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..dispatch.calls.op_info import tensors_in
from ..dispatch.session import Session
from .addresses import lending
from .declaration import patch
from .patch import wrapped_at

_MODULE = "triton.runtime.jit"
_GRID, _RUN = f"{_MODULE}.KernelInterface.__getitem__", f"{_MODULE}.JITFunction.run"


@patch("Triton", [_GRID, _RUN], "The arguments of its kernels never spill again.", after=_MODULE)
@contextmanager
def lending_arguments(session: Session) -> Iterator[None]:
    """Patch `kernel[grid](...)`, which autotuned kernels share, and `kernel.run(...)`."""

    def on_a_grid(index: Any, kernel: Any, grid: Any) -> Any:
        return partial(_launch, session, index(kernel, grid))

    with wrapped_at(_GRID, on_a_grid), wrapped_at(_RUN, partial(_launch, session)):
        yield


def _launch(session: Session, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
    if session.idle_engine() is None:
        return launch(*args, **kwargs)
    with lending(session, "a Triton kernel", tensors_in((*args, *kwargs.values()))):
        return launch(*args, **kwargs)
