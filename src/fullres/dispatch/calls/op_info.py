"""What the dispatcher needs to know about an op, worked out once from its schema."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...ops.aten import pointwise
from ...ops.registry import LAST_RESORT, RULES, Rule
from ..pytorch import torch_private
from ..storage.record import StorageRecord
from ..storage.table import StorageTable, parts_of

_CPU = torch.device("cpu")
_is_virtual, _requires_grad = attrgetter("is_virtual"), attrgetter("requires_grad")
# They alias their input without saying so, or only look at its shape.
_READ_NOTHING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_NOT_JUST_VIEWS = {"resize", "resize_as", "set", "lift_fresh"}
_REDIRECTED = {"convolution", "_convolution", "to_mkldnn"}  # Other ops may stand in for these.
_LAYERS = {"convolution", "mm", "addmm"}
_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_STATISTICS_MERGERS = {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
_STATISTICS_WRITERS = _NORMS | _STATISTICS_MERGERS | {"batch_norm_update_stats"}
# The arguments that a library's recurrent kernel writes to, although its schema does not say so.
_UNDECLARED_WRITES = {
    "_cudnn_rnn": "dropout_state", "_cudnn_rnn_backward": "reserve",
    "miopen_rnn": "dropout_state", "miopen_rnn_backward": "reserve",
}  # fmt: skip
_OVERWRITERS = {"copy", "fill", "zero", "bernoulli", "uniform", "normal", "random", "exponential"}
# Composite ops, and the places of the arguments whose elements they read through a pointer.
READ_BY_POINTER = {
    "tensor_split.tensor_indices_or_sections": (1,),
    "ctc_loss.Tensor": (2, 3),
    "_pad_packed_sequence": (1,),
    "_pack_padded_sequence_backward": (2,),
    **{f"{layer}.data": (1,) for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
CONSTANTS = {int, float, bool, type(None)}
_RNG_OPS = {
    "rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "uniform", "normal",
    "random", "bernoulli", "native_dropout",
}  # fmt: skip


class OpInfo:
    """The facts about one overload of an op, and its rule if it has one."""

    def __init__(self, op: Any) -> None:
        schema = torch_private.schema_of(op)
        namespace, _, name = schema.name.partition("::")
        self.op, self.kernel, self.arguments = op, torch_private.kernel_of(op), schema.arguments
        self.written = [
            (place, argument.name)
            for place, argument in enumerate(schema.arguments)
            if (argument.alias_info is not None and argument.alias_info.is_write)
            or (name in _STATISTICS_WRITERS and argument.name.startswith("running_"))
            or argument.name == _UNDECLARED_WRITES.get(name)
        ]
        self.in_place = name.endswith("_") and self.written[:1] != [] and not self.written[0][0]
        self.name = _functional_name(name) if self.in_place else name
        self.is_norm, self.is_recurrent = name in _NORMS, name in _UNDECLARED_WRITES
        aliases = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        in_place_view = torch.Tag.inplace_view in op.tags
        self.is_view = namespace == "aten" and self.name not in _NOT_JUST_VIEWS and (
            aliases or in_place_view or name in _READ_NOTHING
        )  # fmt: skip
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.is_collective = "c10d" in namespace
        self.is_foreach = (
            "_foreach_" in name or name.startswith("_fused_ad") or name == "_fused_sgd_"
        )
        self.is_rng = namespace == "aten" and self.is_random and self.name in _RNG_OPS
        # Whether a copy of an argument would not serve in its place.
        self.needs_storage = (
            namespace != "aten"
            or self.is_view
            or any(w in name for w in ("as_strided", "set_", "sparse", "nested"))
        )
        self.is_sized_by_floats = "upsample" in name or "range" in name
        self.overwrites = self.in_place and self.name in _OVERWRITERS
        self.merges_statistics = name in _STATISTICS_MERGERS
        self.ignores_first = (
            name.startswith("new_") or name.endswith("_like") or self.merges_statistics
        )
        self.takes_storage = [str(a.type) for a in schema.arguments[1:2]] == ["Storage"]  # `set_`
        self.returns_tensors = any("Tensor" in str(r.type) for r in schema.returns)
        self.returns_one = len(schema.returns) == 1
        self.functional = _functional_twin(op, self.name) if self.in_place else op
        self.is_pointwise = namespace == "aten" and self._is_pointwise()
        # Whether a call that ran out of memory has changed nothing. These allocate first.
        self.is_retryable = not self.written or self.is_pointwise or self.is_norm or self.is_rng
        self.rule, self.last_resort = self._rule(f"{namespace}::{self.name}")
        self.is_composite = self.rule is None and torch_private.is_composite(op)
        self.is_redirected = self.is_composite or name in _REDIRECTED
        self.rereads = "batch_norm" in name  # its operands: once for the sums, and once to use them
        self.is_layer = self.name in _LAYERS
        self.is_arithmetic = self.is_layer or (self.is_pointwise and name != "lift_fresh")
        # Whether the kernel can just be called if its operands are resident, and again if refused.
        self.is_simple = name == "_local_scalar_dense" or (
            namespace == "aten"
            and self.rule is not None
            and self.is_retryable
            and not (self.is_random or self.is_view or self.merges_statistics)
            and not any("Tensor" in str(a.type) for a in schema.arguments if a.kwarg_only)
        )

    def _is_pointwise(self) -> bool:
        if self.functional is None or self.name in pointwise.MISTAGGED or self._has_out():
            return False
        listed = pointwise.UNTAGGED | pointwise.COPIES | pointwise.LIKES
        return torch.Tag.pointwise in self.functional.tags or self.name in listed

    def _has_out(self) -> bool:
        return any(self.arguments[place].kwarg_only for place, _ in self.written)

    def _rule(self, name: str) -> tuple[Rule | None, bool]:
        if self.functional is None or self._has_out():
            return None, False
        for key in (f"{name}.{torch_private.schema_of(self.op).overload_name or 'default'}", name):
            if key in RULES:
                return RULES[key], key in LAST_RESORT
        generic = self.is_pointwise and not self.is_random and self.returns_tensors
        return pointwise.pointwise if generic else None, False

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return all the schema's arguments, also those that were left out as defaults."""
        positional, named = list(args), {}
        for argument in self.arguments[len(args) :]:
            given = kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(given)
            else:
                named[argument.name] = given
        return positional, named

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the tensors that this call writes to."""
        if not self.written or (self.is_norm and not args[5]):
            return []
        if len(self.written) == 1 and self.in_place and type(args[0]) is Tensor:
            return with_parts([args[0]])
        written = self.written
        if self.is_foreach and self.op.namespace == "aten" and kwargs.get("grad_scale") is None:
            written = [(p, n) for p, n in written if n != "grads"]  # which are only ever unscaled
        found = tensors_in([args[p] if p < len(args) else kwargs.get(n) for p, n in written])
        return with_parts(found)


INFOS: dict[int, OpInfo] = {}  # by the op's id, since its hash is computed in Python


def info_of(op: Any) -> OpInfo:
    return INFOS.get(id(op)) or INFOS.setdefault(id(op), OpInfo(op))


def _functional_name(name: str) -> str:
    return name.replace("__i", "__", 1) if name.endswith("__") else name[:-1]


def _functional_twin(op: Any, name: str) -> Any:
    def signature(overload: Any) -> list[str]:
        return [str(argument.type) for argument in torch_private.schema_of(overload).arguments]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((twin for twin in twins if signature(twin) == signature(op)), None)


class OpCall:
    """One call of an op."""

    __slots__ = "args", "device", "info", "kwargs", "records", "tensors", "virtual"

    def __init__(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.records: list[StorageRecord] = []
        self.virtual: list[StorageRecord] = []
        self.device = _CPU  # of its results
        if kwargs and (named := kwargs.get("device")) is not None:
            if named.type != "cpu":
                self.device = torch.empty(0, device=named).device  # with its index
            return
        for tensor in self.tensors[:1] if info.in_place or info.ignores_first else self.tensors:
            if not tensor.is_cpu:
                self.device = tensor.device
                return

    def locate(self, storages: StorageTable) -> "OpCall":
        """Find the records of the storages that it uses."""
        used = self.tensors[1:] if self.info.ignores_first else self.tensors
        keys = [*map(torch_private.storage_key, used)]
        if 0 in keys:
            keys = [*map(torch_private.storage_key, with_parts(used))]
        if self.info.takes_storage and not _only_points_at_storage(self.args):
            keys.append(torch_private.key_of(self.args[1]))
        self.records = [*filter(None, map(storages.records.get, keys))]
        self.virtual = [*filter(_is_virtual, self.records)]
        return self

    def run(self, args: Sequence[Any]) -> Any:
        """Call PyTorch's own kernel on `args`. Ops that have rules conjugate nothing lazily."""
        info = self.info
        if info.rule is None and any(map(Tensor.is_complex, self.tensors)):
            with torch_private.resolving_conjugates():
                return info.kernel(*args, **self.kwargs)
        return info.kernel(*args, **self.kwargs)

    def makes_activation(self) -> bool:
        """Activations are evicted before weights, their gradients and optimiser state."""
        if torch.is_grad_enabled() and any(map(_requires_grad, self.tensors)):
            return True
        if torch_private.backward_pass() >= 0:
            return False
        return not self.info.is_pointwise or any(record.activation for record in self.records)


def _only_points_at_storage(args: tuple[Any, ...]) -> bool:
    """Return whether `set_` gets a view that lies inside its storage, which can stay virtual."""
    if not torch_private.CAN_SWAP or len(args) != 5 or len(args[3]) != len(args[4]):
        return False
    tensor, storage, offset, shape, strides = args
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides))
    return bool((last + 1) * tensor.itemsize <= storage.nbytes())


def with_parts(tensors: list[Tensor]) -> list[Tensor]:
    """Add the strided tensors in which the sparse ones among them keep their elements."""
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            return tensors + [part for t in tensors for part in parts_of(t)]
    return tensors


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for argument in arguments:
        if type(argument) in CONSTANTS:  # `isinstance` is slow to say that these are no tensors
            continue
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)) and argument and type(argument[0]) is not int:
            found += tensors_in(argument)
    return found


def map_tensors(function: Callable[[Tensor], Any], argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return function(argument)
    if isinstance(argument, (list, tuple)):
        mapped = [map_tensors(function, item) for item in argument]
        return mapped if isinstance(argument, list) else tuple(mapped)
    if isinstance(argument, dict):
        return {name: map_tensors(function, item) for name, item in argument.items()}
    return argument
