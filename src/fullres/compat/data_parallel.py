"""Runs the replicas of `nn.DataParallel` one after the other, on its first device.

The other devices lie outside the budget. Every PyTorch version needs this.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.func import functional_call

from ..diagnostics.warn import WarnOnce
from ..dispatch.session import Session
from .declaration import patch
from .patch import wrapped


@patch("DataParallel")
def replicas_in_turn(session: Session) -> AbstractContextManager[None]:
    """Return the patch for a session."""
    warning = WarnOnce(
        "a budget serves one device, so DataParallel runs its shares of each batch one after the "
        "other on its first device, and the others stay idle. Norm statistics are per share, as "
        "usual; dropout draws other masks. To use every device, train with DistributedDataParallel."
    )
    return wrapped(nn.DataParallel, "forward", partial(_forward, warning))


def _forward(warning: WarnOnce, forward: Any, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, devices = parallel.module, parallel.device_ids
    if len(devices) < 2:
        return forward(parallel, *args, **kwargs)
    warning.give()
    shares = list(zip(*parallel.scatter(args, kwargs, devices[:1] * len(devices)))) or [((), {})]
    # Every replica starts from the same buffers, and only the first one's updates are kept.
    copies = [{name: b.clone() for name, b in module.named_buffers()} for _ in shares[1:]]
    outputs = [
        functional_call(module, buffers, tuple(share), keywords)
        for buffers, (share, keywords) in zip([{}, *copies], shares)
    ]
    return parallel.gather(outputs, parallel.output_device)
