"""Runs a step one way, and collects what is to be compared."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from ...dispatch.calls.op_info import OpCall, tensors_in
from ..dry_run.op_observer import observing, run
from ..dry_run.step_hooks import FirstStep
from .float64_mode import in_float64, upcast


class Observed(TypedDict):
    """Plain data, so that it can pass between processes."""

    tensors: dict[str, dict[str, Tensor]]  # by kind and name
    random_state: list[Tensor]
    largest_bytes: int  # of one op's result
    total_bytes: int
    strategies: tuple[Any, ...]  # the fields of `BudgetWork`, or none in a plain run
    faked_cuda: bool


class StepRecorder:
    """Records one run of a step. With `perturbed`, each weight first moves by one rounding error.

    Two plain runs on a CPU agree to the bit, which says nothing of how much this model amplifies
    rounding. Another order of summation is a disturbance of just that size.
    """

    def __init__(
        self,
        until: Literal["backward", "gradients"],
        finish: Callable[[], None],
        float64: bool,
        perturbed: bool,
    ) -> None:
        self.step = FirstStep(until, finish, self._before_backward, self._collect)
        self._float64, self._perturbed = float64, perturbed
        self._models: dict[str, nn.Module] = {}
        self._known: dict[int, object] = {}  # modules and tensors, which stay alive for their ids
        self._kinds: Counter[str] = Counter()
        self._leaves: list[Tensor] = []
        self._tensors: dict[str, dict[str, Tensor]] = {"loss": {}, "gradients": {}, "buffers": {}}
        self._largest = self._total = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as exits:
            exits.enter_context(observing(self._measure))
            if self._float64:
                exits.enter_context(in_float64())
            exits.enter_context(register_module_forward_pre_hook(lambda m, _: self.adopt(m)))
            exits.enter_context(self.step.installed())
            yield

    def adopt(self, model: nn.Module, name: str | None = None) -> None:
        """Prepare a module that has not run before, and record its tensors from now on."""
        if id(model) in self._known:
            return
        self._known.update((id(module), module) for module in model.modules())
        if name is None:
            self._kinds[kind := type(model).__name__] += 1
            name = f"{kind}." if self._kinds[kind] == 1 else f"{kind}#{self._kinds[kind]}."
        self._models[name] = model
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in self._known and not is_lazy(tensor) and tensor.is_leaf:
                self._known[id(tensor)], tensor.grad = tensor, None
                values = upcast(tensor.data) if self._float64 else tensor.data
                if (
                    self._perturbed
                    and isinstance(tensor, nn.Parameter)
                    and values.is_floating_point()
                ):
                    values = perturb(values)
                tensor.data = values

    def observed(self) -> Observed:
        if not self.step.passes:  # gradients from `torch.autograd.grad`
            self._collect()
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return Observed(
            tensors=self._tensors,
            random_state=[torch.get_rng_state(), *gpus],
            largest_bytes=self._largest,
            total_bytes=self._total,
            strategies=(),
            faked_cuda=False,
        )

    def _measure(self, call: OpCall) -> Any:
        returned = run(call)
        is_activation = any(
            operand.grad_fn is not None or (operand.requires_grad and torch.is_grad_enabled())
            for operand in call.tensors
        )
        for tensor in tensors_in([returned]):
            if tensor.layout is torch.strided and not tensor.is_nested:
                self._total += tensor.nbytes
                if is_activation:
                    self._largest = max(self._largest, tensor.nbytes)
        return returned

    def _before_backward(self, losses: list[Tensor]) -> None:
        kept = self._tensors["loss"]
        for loss in losses:
            kept[f"loss {len(kept) + 1}" if kept else "loss"] = _copy(loss)
        nodes: list[Any] = [loss.grad_fn for loss in losses]
        seen, leaves = {None, *nodes}, set(map(id, self._leaves))
        while nodes:
            node = nodes.pop()
            if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in leaves:
                self._leaves.append(leaf)
            for following, _ in getattr(node, "next_functions", ()):
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)

    def _collect(self) -> None:
        weights: dict[int, tuple[str, Tensor]] = {}
        buffers: dict[int, tuple[str, Tensor]] = {}
        for prefix, model in self._models.items():
            for name, weight in model.named_parameters():
                weights.setdefault(id(weight), (prefix + name, weight))
            for name, buffer in model.named_buffers():
                buffers.setdefault(id(buffer), (prefix + name, buffer))
        others = [leaf for leaf in self._leaves if id(leaf) not in weights]
        named = [(f"tensor {n} of shape {list(t.shape)}", t) for n, t in enumerate(others, 1)]
        for name, tensor in (*weights.values(), *named):
            if tensor.grad is not None:
                self._tensors["gradients"][name] = _copy(tensor.grad)
        for name, tensor in buffers.values():
            if not is_lazy(tensor):
                self._tensors["buffers"][name] = _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor).to_dense().to("cpu", copy=True)


def perturb(values: Tensor) -> Tensor:
    """Move each element up or down by one rounding error, without drawing random numbers."""
    up = torch.arange(values.numel(), device=values.device).view(values.shape) * 40503 % 65537
    step = values * torch.finfo(values.dtype).eps
    return torch.empty_like(values).copy_(torch.where(up > 32768, values + step, values - step))
