"""Records when each storage of a step is born and dies, and what each op asks for."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...compat.patch import wrapped
from ...diagnostics.source_location import locate_op
from ...dispatch.calls.footprint import flops_of
from ...dispatch.calls.meta import predict
from ...dispatch.calls.op_info import OpCall, tensors_in
from ...dispatch.offload.op_log import is_replayable
from ...dispatch.pytorch import torch_private
from ...ir.tiles import storage_of
from ..dry_run.op_observer import observing, run
from ..dry_run.step_hooks import instances
from .op_cost import is_recomputed, unsplit_bytes

Kind = Literal["weights", "gradients", "optimizer", "activations"]
_LARGE = 1 << 20  # smaller ops decide neither a budget nor a workspace
_COPIES = ("copy", "_to_copy", "set")
_FRAMEWORK = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<frozen",
)
_TENSORFLOW = os.path.join("", "tensorflow", "python", "")


class CodeLine(NamedTuple):
    file: str
    line: int
    inside: str = ""  # the line of a library that this one of the user's led to, or a layer


@dataclass(slots=True, eq=False)
class Lifetime:
    """A storage. It holds memory during the ops `born` to `died`, both included."""

    nbytes: int
    born: int
    on_gpu: bool
    died: int = sys.maxsize
    kind: Kind = "activations"
    place: CodeLine | None = None  # None if no op made it
    recomputed: bool = False  # a budget would compute it again and not store it
    finalizer: Any = None


@dataclass(slots=True)
class TracedOp:
    name: str
    lives: list[Lifetime]
    flops: int
    nbytes: int  # read and written
    workspace: int = 0
    unsplit: int = 0  # what it needs at once under any budget
    place: CodeLine | None = None
    made: list[Lifetime] = field(default_factory=list)  # those of `lives` that are its results
    written: list[Lifetime] = field(default_factory=list)
    is_replayable: bool = False
    in_backward: bool = False
    dtype: torch.dtype = torch.float32


class MemoryTrace:
    """Records a step's storages and ops. An op's number is its index in `ops`."""

    def __init__(self) -> None:
        self.lives: list[Lifetime] = []
        self.ops: list[TracedOp] = []
        self.began: int | None = None  # the first op that autograd recorded
        self.backward_began: int | None = None
        self.cleared = -1  # the last op before a `zero_grad` that came ahead of backward
        self.keeps_gradients = False
        self._alive: dict[int, Lifetime] = {}
        self._sums: list[tuple[list[Lifetime], Lifetime]] = []
        self._trained: dict[int, Tensor] = {}

    @contextmanager
    def recording(self, execute: Callable[[OpCall], Any] = run) -> Iterator[None]:
        with ExitStack() as exits:
            for owner in (Optimizer, nn.Module):
                exits.enter_context(wrapped(owner, "zero_grad", self._clearing))
            exits.enter_context(observing(partial(self._record, execute), self._view))
            yield

    def find(self, tensor: Tensor) -> Lifetime | None:
        return self._alive.get(torch_private.storage_key(tensor))

    def result(self, tensor: Tensor) -> Lifetime | None:
        """Returns the lifetime of a result of the op that is running."""
        return self.find(tensor) or self._begin(tensor, len(self.ops))

    def life(self, tensor: Tensor) -> Lifetime | None:
        """Returns an operand's lifetime. If no op made its storage, that begins with the trace."""
        life = self.find(tensor) or self._begin(tensor, 0)
        if life is not None and isinstance(tensor, nn.Parameter):
            life.kind = "weights"
        return life

    def is_on_gpu(self, tensor: Tensor) -> bool:
        life = self.find(tensor)
        return life is not None and life.on_gpu

    def place(self, tensor: Tensor, on_gpu: bool) -> None:
        if life := self.find(tensor):
            life.on_gpu = on_gpu

    def mark_gradients(self) -> None:
        with torch_private.below_the_mode():
            self._mark([weight.grad for weight in self._trained.values()], "gradients")

    def close(self, optimizers: list[Optimizer]) -> None:
        """Ends the trace, and marks weights and optimiser state. The model must still be alive."""
        with torch_private.below_the_mode():
            for module in instances(nn.Module):
                if "_parameters" in vars(module):
                    self._mark([*module.parameters(False), *module.buffers(False)], "weights")
            for optimizer in optimizers:
                for state in optimizer.state.values():
                    self._mark(list(state.values()) if isinstance(state, dict) else [], "optimizer")
        self.mark_gradients()
        # Autograd adds a gradient to another in place, but not under a mode.
        for terms, total in self._sums:
            if any(term.died == total.born and term.nbytes == total.nbytes for term in terms):
                total.born += 1
        for life in self.lives:
            life.finalizer = None
        self._trained.clear()

    def _mark(self, tensors: list[Any], kind: Kind) -> None:
        for tensor in tensors_in(tensors):
            if life := self.find(tensor):
                life.kind = kind

    def _begin(self, tensor: Tensor, born: int) -> Lifetime | None:
        key = torch_private.storage_key(tensor)
        if not key or tensor.is_meta or tensor.is_nested or torch_private.is_transformed(tensor):
            return None
        # In older versions of PyTorch a virtual storage has no size.
        life = Lifetime(torch_private.storage_size(tensor) or tensor.nbytes, born, tensor.is_cuda)

        def end(_: Any) -> None:
            life.died = len(self.ops) - 1
            del self._alive[key]

        life.finalizer = torch_private.storage_ref(storage_of(tensor), end)
        self._alive[key] = life
        self.lives.append(life)
        return life

    def _clearing(self, zero_grad: Any, owner: Any, /, set_to_none: bool = True) -> None:
        self.keeps_gradients |= not set_to_none
        if self.backward_began is None:
            self.cleared = len(self.ops) - 1
        zero_grad(owner, set_to_none)

    def _view(self, call: OpCall) -> Any:
        if call.tensors and isinstance(weight := call.tensors[0], nn.Parameter):
            self._register_weights([weight])
        return run(call)

    def _register_weights(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and torch.is_grad_enabled():
                if self.began is None:
                    self.began = len(self.ops)
                if tensor.is_leaf and isinstance(tensor, nn.Parameter):
                    self._trained[id(tensor)] = tensor
            self.life(tensor)

    def _record(self, execute: Callable[[OpCall], Any], call: OpCall) -> Any:
        info, now = call.info, len(self.ops)
        if info.name == "lift_fresh":  # announces a tensor that Python or NumPy has filled
            self.result(call.tensors[0])
            return run(call)
        self._register_weights(call.tensors)
        inputs = [(tensor, life) for tensor in call.tensors if (life := self.life(tensor))]
        in_backward = torch_private.backward_pass() >= 0
        if in_backward and self.backward_began is None:
            self.backward_began = now
        returned = execute(call)
        results = tensors_in([returned])
        old = {life for _, life in inputs}
        made = [life for life in map(self.result, results) if life and life not in old]
        # On a fake GPU, what meets a tensor that is there must have been there too.
        if any(life.on_gpu and tensor.is_cpu for tensor, life in inputs):
            met = [] if info.name in _COPIES else [life for t, life in inputs if t.dim()]
            for life in (*met, *made):
                life.on_gpu = True
        used = call.tensors[1:] if info.ignores_first else call.tensors
        sizes = sum(_size(tensor) for tensor in (*used, *results))
        op = TracedOp(info.name, [*made, *(life for _, life in inputs)], flops_of(call), sizes)
        op.made, op.in_backward = made, in_backward
        op.written = [*filter(None, map(self.find, info.targets(call.args, call.kwargs)))]
        op.is_replayable = is_replayable(info) and not in_backward
        op.nbytes += info.rereads * sum(map(_size, used))
        op.dtype = used[0].dtype if used else op.dtype
        if made or sizes >= _LARGE:
            op.place = _code_line(info.name)
        for life in made:
            life.place, life.recomputed = op.place, is_recomputed(info)
        if sizes >= _LARGE and call.device.type != "meta":
            with torch_private.below_the_mode():
                prediction = predict(call)
                op.workspace = prediction.need - prediction.nbytes if prediction.results else 0
                on_gpu = any(life.on_gpu for life in op.lives)
                op.unsplit = unsplit_bytes(call, prediction, sizes + op.workspace, on_gpu)
        if in_backward and info.name == "add" and made:
            self._sums.append(([life for _, life in inputs], made[0]))
        self.ops.append(op)
        return returned


def _size(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 0
    return min(tensor.nbytes, torch_private.storage_size(tensor) or tensor.nbytes)


def _code_line(op: str) -> CodeLine:
    location = locate_op(op)
    if location.called_from:  # This is the name of an op in a TensorFlow graph, within its layer's.
        layer = location.called_from.rpartition("/")[0] or location.called_from
        return CodeLine(location.file, location.line, layer)
    if torch_private.backward_pass() >= 0:
        return CodeLine(location.file, location.line, "the backward pass")
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith(_FRAMEWORK)
        or _TENSORFLOW in frame.f_code.co_filename
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename == location.file or not location.line:
        return CodeLine(location.file, location.line)
    library = frame.f_code.co_filename.rpartition("-packages" + os.sep)[2]
    return CodeLine(location.file, location.line, f"{library}:{frame.f_lineno}")
