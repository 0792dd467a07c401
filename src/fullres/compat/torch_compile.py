"""Makes code under `torch.compile` run eagerly, unless the budget is standing aside.

Left alone, the compiler skips such code without a word, or raises with `fullgraph=True`. Every
PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..diagnostics.warn import WarnOnce
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped_at


@patch(
    "torch.compile", ["torch.compiler.set_stance", torch_private.START_OF_COMPILED_CODE],
    "Compiled code runs eagerly without a word, or raises an error with fullgraph=True.",
    after=torch_private.COMPILER,
)  # fmt: skip
@contextmanager
def running_eagerly(session: Session) -> Iterator[None]:
    """Hold the compiler back, from the moment that the program imports it."""
    warning = WarnOnce(
        "torch.compile takes effect only once two steps have fitted in the budget with room to "
        "spare, because fused kernels cannot be tiled. Until then the code runs eagerly, with "
        "fullgraph=True too."
    )

    def starting(choose: Any, compiler: Any) -> Any:
        # The compiler is None or False where it is being turned off. An export leaves the mode.
        aside = compiler and session.aside and session.standing_aside()
        if aside and (call := torch_private.compiled_call()) and aside.admits_compiled(*call):
            stance.__exit__(None, None, None)  # The program may have a stance of its own.
            try:
                return choose(compiler)
            finally:
                stance.__enter__()
        if compiler and torch_private.is_under_a_mode():
            warning.give()
        return choose(compiler)

    stance = torch.compiler.set_stance("force_eager")
    with stance, wrapped_at(torch_private.START_OF_COMPILED_CODE, starting):
        yield
