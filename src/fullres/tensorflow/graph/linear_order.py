"""Puts a schedule's ops into one fixed order, and cuts that into the phases of a step."""

from heapq import heappop, heappush
from typing import NamedTuple

from ..core.op_types import Role
from .schedule import Instruction, Schedule


class Phase(NamedTuple):
    stop: int  # the position after its last op
    is_backward: bool
    has_layers: bool


class LinearOrder:
    """Ops run as the program made them, but shapes are read at once and writes come last."""

    def __init__(self, schedule: Schedule) -> None:
        self.instructions = _ordered(schedule.instructions)
        self.last_use = [-1] * len(schedule.uses)  # the position of each value's last reader
        for position, instruction in enumerate(self.instructions):
            for place in instruction.inputs:
                self.last_use[place] = position
        for place in schedule.results:
            self.last_use[place] = len(self.instructions)
        self.phases = _phases(self.instructions)


def _ordered(instructions: list[Instruction]) -> list[Instruction]:
    def rank(each: Instruction) -> tuple[int, int]:
        return -1 if each.op.role is Role.SHAPE else each.writes, each.number

    waits, ordered = [each.waits for each in instructions], []
    ready = sorted(rank(each) for each in instructions if not each.waits)
    while ready:
        instruction = instructions[heappop(ready)[1]]
        if instruction.op.role is not Role.ARGUMENT:
            ordered.append(instruction)
        for number in instruction.followers:
            waits[number] -= 1
            if not waits[number]:
                heappush(ready, rank(instructions[number]))
    return ordered


def _phases(instructions: list[Instruction]) -> list[Phase]:
    """A backward pass lasts from its first op to the last one before a write."""
    cuts, is_open = [0], False
    for position, each in enumerate(instructions):
        if each.is_backward and each.op.role in (Role.KERNEL, Role.FUNCTIONAL):
            cuts[len(cuts) - is_open :] = [position + 1] if is_open else [position, position + 1]
            is_open = True
        elif each.writes:
            is_open = False
    return [
        Phase(stop, i % 2 == 1, any(each.has_layers for each in instructions[start:stop]))
        for i, (start, stop) in enumerate(zip(cuts, [*cuts[1:], len(instructions)]))
    ]
