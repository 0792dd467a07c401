"""Makes code under `torch.compile` run eagerly inside a budget, with one warning.

Left alone, the compiler skips such code without a word, or raises with `fullgraph=True`. Every
PyTorch version needs this.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ..diagnostics.warn import WarnOnce
from ..dispatch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped_at


@patch(
    "torch.compile", ["torch.compiler.set_stance"], "Compiled code may raise an error.",
    after=torch_private.COMPILER,
)  # fmt: skip
def running_eagerly(session: Session) -> AbstractContextManager[None]:
    """Hold the compiler back, from the moment that the program imports it."""
    return torch.compiler.set_stance("force_eager")


@patch(
    "the warning about torch.compile", [torch_private.START_OF_COMPILED_CODE],
    "Compiled code runs eagerly without a word.", after=torch_private.COMPILER,
)  # fmt: skip
def saying_so(session: Session) -> AbstractContextManager[None]:
    warning = WarnOnce(
        "torch.compile has no effect inside a budget, because fused kernels cannot be tiled. "
        "The code runs eagerly, with fullgraph=True too."
    )

    def starting(choose: Any, compiler: Any) -> Any:
        # The compiler is None or False where it is being turned off. An export leaves the mode.
        if compiler and torch_private.is_under_a_mode():
            warning.give()
        return choose(compiler)

    return wrapped_at(torch_private.START_OF_COMPILED_CODE, starting)
