"""`nn.DataParallel` inside a budget: its shares of a batch run in turn, on its first device.

Its own replicas run in threads that pass no mode, and on devices that the budget does not cover.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.func import functional_call

from .notice import Notice
from .patching import wrapped


def replicas_in_turn() -> AbstractContextManager[None]:
    notice = Notice(
        "a budget serves one device, so DataParallel runs its shares of each batch one after the "
        "other on its first device, and the others stay idle. Norm statistics are per share, as "
        "usual; dropout draws other masks. To use every device, train with DistributedDataParallel."
    )
    return wrapped(nn.DataParallel, "forward", partial(_forward, notice))


def _forward(notice: Notice, forward: Any, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, devices = parallel.module, parallel.device_ids
    if len(devices) < 2:
        return forward(parallel, *args, **kwargs)
    notice.give()
    shares = list(zip(*parallel.scatter(args, kwargs, devices[:1] * len(devices)))) or [((), {})]
    # Every replica starts from the same buffers, and only the first one's updates are kept.
    copies = [{name: b.clone() for name, b in module.named_buffers()} for _ in shares[1:]]
    outputs = [
        functional_call(module, buffers, tuple(share), keywords)
        for buffers, (share, keywords) in zip([{}, *copies], shares)
    ]
    return parallel.gather(outputs, parallel.output_device)
