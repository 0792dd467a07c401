"""Merges the calls that an optimiser makes for several weights into PyTorch's `foreach` ops.

Keras updates each weight with a dozen small ops, whose launches take longer than their kernels.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.registry import aten
from .program import VIEWS, ProgramStep, Register, Route

_WITH_LISTS = {
    "add": aten._foreach_add.List,
    "sub": aten._foreach_sub.List,
    "mul": aten._foreach_mul.List,
    "div": aten._foreach_div.List,
    "square": aten._foreach_mul.List,
    "sqrt": aten._foreach_sqrt.default,
}
_WITH_A_SCALAR = {
    "add": aten._foreach_add.Tensor,
    "mul": aten._foreach_mul.Tensor,
    "div": aten._foreach_div.Tensor,
}
_COMMUTING = {"add", "mul"}


class Member(NamedTuple):
    """One call as a part of a `foreach` op. Operands are registers or constant tensors."""

    op: Any
    own: list[Any]  # its element of each list
    shared: list[Any]  # the scalar tensor, if the op takes one
    dtype: Any

    @property
    def key(self) -> tuple[Any, ...]:
        """Calls with equal keys can be merged."""
        return self.op, self.dtype, *[x if type(x) is Register else id(x) for x in self.shared]


def as_member(name: str, args: Sequence[Any], marked: list[Any], result: Any) -> Member | None:
    """Return a call without options in that form, or None if no `foreach` op computes it."""
    if name not in _WITH_LISTS or not result.dim() or not result.is_floating_point():
        return None
    if not all(isinstance(x, Tensor) and x.dtype == result.dtype for x in args):
        return None
    if all(x.shape == result.shape for x in args):
        return Member(_WITH_LISTS[name], marked * (1 + (name == "square")), [], result.dtype)
    if name in _COMMUTING and not args[0].dim():
        args, marked = args[::-1], marked[::-1]
    if name in _WITH_A_SCALAR and not args[1].dim():
        return Member(_WITH_A_SCALAR[name], marked[:1], marked[1:], result.dtype)
    return None


def merged(steps: list[ProgramStep], members: dict[int, Member]) -> list[ProgramStep]:
    """Return steps that compute the same, given the members by the registers of their results.

    None of the steps may write to a tensor, since they run in the order of their depth.
    """
    depths: dict[int, int] = {}  # by the registers
    ranked = []
    for step in steps:
        is_view = step.function.__name__ in VIEWS  # Only some of the weights take one.
        depth = max([depths.get(number, 0) for number in step.reads], default=0) + (not is_view)
        depths.update(dict.fromkeys(step.outputs, depth))
        ranked.append(((depth, is_view), step))
    ranked.sort(key=lambda pair: pair[0])
    result = []
    for _, level in groupby(ranked, key=lambda pair: pair[0]):
        groups: dict[Any, list[ProgramStep]] = {}
        for _, step in level:
            member = members.get(step.outputs[0])
            groups.setdefault(member.key if member else id(step), []).append(step)
        result += [_joined(group, members) if group[1:] else group[0] for group in groups.values()]
    return result


def _joined(steps: list[ProgramStep], members: dict[int, Member]) -> ProgramStep:
    results = [step.outputs[0] for step in steps]
    parts = [members[number] for number in results]
    args = [*map(list, zip(*[part.own for part in parts])), *parts[0].shared]
    route = Route.SMALL if all(step.route is Route.SMALL for step in steps) else Route.ENGINE
    reads = [number for step in steps for number in step.reads]
    return ProgramStep(parts[0].op, args, {}, results, route, steps[0].location, reads, None)
