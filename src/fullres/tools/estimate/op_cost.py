"""Judges from its shapes what one op would cost under a budget."""

from math import prod

from torch import Tensor

from ...dispatch.calls.meta import Prediction
from ...dispatch.calls.op_info import OpCall, OpInfo, map_tensors
from ...ir.node import Node
from ...ops.registry import RuleContext, Unsupported, empty_argument

# Their rules keep one channel of one sample whole.
_BY_CHANNEL = ("roi_align", "_roi_align", "grid_sampler", "adaptive_max_pool")
_CHEAP = ("upsample", "batch_norm", "group_norm", "layer_norm", "max_pool", "pad", "softmax")
_LONGEST_DRAW = 1 << 31  # elements on a CPU, and bytes on a GPU: see `random_ops`


def is_recomputed(info: OpInfo) -> bool:
    """Return whether a budget would usually compute the op's result again and not store it."""
    return info.is_pointwise or info.name == "cat" or any(word in info.name for word in _CHEAP)


def unsplit_bytes(call: OpCall, prediction: Prediction, whole: int, on_card: bool) -> int:
    """Return what must be in memory at once, of the `whole` that the op takes plainly."""
    info = call.info
    if info.is_foreach or info.name in ("set", "resize"):
        return 0
    if info.is_rng:
        masks = info.name == "bernoulli" and not on_card  # MKL's stream cannot be split
        if masks or not prediction.results:
            return whole
        drawn = prediction.results[0]
        length = prod(drawn.shape) * (drawn.dtype.itemsize if on_card else 1)
        return whole if length >= _LONGEST_DRAW else 0
    if not _can_tile(call, prediction):
        return whole
    if info.name.startswith(_BY_CHANNEL):
        return 2 * whole // max(1, prod(call.tensors[0].shape[:2]))
    return 0


def _can_tile(call: OpCall, prediction: Prediction) -> bool:
    """Return whether the op's rule takes the call. Rules only build nodes, and need no values."""
    info, rule = call.info, call.info.rule
    if rule is None or prediction.results is None:
        return False

    def node_of(tensor: Tensor) -> Node | None:
        return Node(tensor.shape, tensor.dtype) if tensor.numel() else empty_argument(rule, tensor)

    names = [argument.name for argument in info.arguments]
    try:
        args, kwargs = map_tensors(node_of, info.bind(call.args, call.kwargs))
        described = RuleContext(info.functional, info.name, call.device, prediction.results, names)
        rule(described, *args, **kwargs)
    except Unsupported:
        return False
    return True
