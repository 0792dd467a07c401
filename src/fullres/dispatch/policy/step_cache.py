"""Keeps the traces of recent steps with their plans, and predicts which step comes next."""

import logging
from collections import OrderedDict
from dataclasses import dataclass, field
from math import floor, log
from typing import NamedTuple

from ...planner.cost_model import CostModel
from ...planner.step_plan import plan_step
from ...planner.step_schedule import Action, StepPlan
from ...planner.step_trace import TracedStorage
from ...sizes import format_size
from ..calls.op_info import OpInfo
from .tracing import TracedStep

_LOG = logging.getLogger("fullres")
_MOST_STEPS, _MOST_PLANS = 8, 32
_CLASS_OF_ROOM = 1.03  # One plan serves up to three classes of room, each this much larger.
_WATCHED = 6  # ops after the gauge, which the diagnostics get to see
# Ways to leave memory free against fragmentation, the roomiest first: a share of the budget, and a
# multiple of each op's results. The first that costs little time is taken, and each step in which
# the allocator still fails raises that price.
_MARGINS = (0.2, 2.0), (0.1, 2.0), (0.1, 1.0), (0.05, 1.0), (0.0, 1.0), (0.05, 0.5), (0.0, 0.5)
_FIRST_MARGIN, _FIRST_PRICE, _MORE_PRICE, _MOST_FRAGMENTED = 2, 0.03, 0.04, 3


class PlanEntry(NamedTuple):
    """What a plan does at one position, beyond calling the kernel."""

    actions: list[Action]
    results: list[TracedStorage]  # those that a later action needs
    is_replayed: bool
    is_watched: bool  # whether it takes the general way
    workspace: int = 0


class PlanTable(NamedTuple):
    plan: StepPlan
    entries: list[PlanEntry]
    # The ops that need only their kernel, and whether their results are activations.
    routine: dict[int, tuple[OpInfo, bool]]


@dataclass(eq=False)
class KnownStep:
    """One sequence of ops, whatever its sizes. Owns the plans of its latest trace."""

    traced: TracedStep
    fragmented_steps: int = 0  # in which the allocator ran out of memory all the same
    _tables: dict[tuple[int, float], PlanTable | None] = field(default_factory=dict)

    def retrace(self, traced: TracedStep) -> None:
        self.traced, self._tables = traced, {}

    def table(self, room: float, limit: float, costs: CostModel) -> PlanTable | None:
        """Return the plan for that room in such a budget, both in the sizes of the trace."""
        tight, fragmented = (
            self._planned(room, 0, costs),
            min(self.fragmented_steps, _MOST_FRAGMENTED),
        )
        if tight is None or not (tight.plan.actions or fragmented):
            return tight
        most = tight.plan.seconds * (1 + _FIRST_PRICE + fragmented * _MORE_PRICE)
        for share, spacing in _MARGINS[max(0, _FIRST_MARGIN - fragmented) :]:
            roomy = self._planned(room - share * limit, spacing, costs)
            if roomy is not None and roomy.plan.seconds <= most:
                return roomy
        return tight

    def _planned(self, room: float, spacing: float, costs: CostModel) -> PlanTable | None:
        if room < 1:
            return None
        traced, tables = self.traced, self._tables
        useful = traced.ample_room * (1 + spacing) * _CLASS_OF_ROOM + 1
        size = floor(log(min(room, useful), _CLASS_OF_ROOM))
        keys = [(size - less, spacing) for less in range(3)]
        key = next((key for key in keys if key in tables), keys[0])
        if key not in tables:
            if len(tables) >= _MOST_PLANS:
                del tables[next(iter(tables))]
            room, host_room = int(_CLASS_OF_ROOM**size), costs.pool.backing_store.capacity
            plan = plan_step(traced.trace, room, costs.rates(), host_room, traced.gauge, spacing)
            tables[key] = _table_of(traced, plan) if plan else None
            outcome = "untiled ops do not fit"
            if plan is not None:
                sizes = map(format_size, (plan.host_bytes, plan.recomputed_bytes))
                outcome = "swap {}, recompute {}, ".format(*sizes) + f"{plan.seconds:.3f} s"
            _LOG.debug(
                "planned %d ops that need %s in %s: %s",
                len(traced.infos), format_size(traced.trace.peak), format_size(room), outcome,
            )  # fmt: skip
        return tables[key]


Situation = tuple[KnownStep | None, int]  # the last step, and about how many ops came after it


class StepCache:
    """Owns the known steps, and what came after each. That tells a GAN's two steps apart."""

    def __init__(self) -> None:
        self._known: OrderedDict[int, KnownStep] = OrderedDict()  # by the hash of their ops
        self._successors: dict[Situation, KnownStep | None] = {}  # None is yet to be traced.
        self._previous: KnownStep | None = None
        self._situation: Situation = None, 0
        self._mistakes = self._pause = 0

    def predict(self, ops_between: int) -> KnownStep | None:
        """Return the step that is beginning, or None if it had better be traced."""
        self._situation = self._previous, ops_between.bit_length() // 2
        self._pause = max(0, self._pause - 1)
        guess = self._previous if self._mistakes < 2 else None
        return None if self._pause else self._successors.get(self._situation, guess)

    def note_mistake(self) -> None:
        """Wait longer after each wrong prediction in a row."""
        self._successors[self._situation] = None
        self._mistakes += 1
        self._pause = min(1 << self._mistakes, 64) - 2

    def end_step(self, step: KnownStep | None, was_followed: bool = False) -> None:
        self._previous = step
        if step is not None:
            self._successors[self._situation] = step
        if was_followed:
            self._mistakes = 0

    def remember(self, traced: TracedStep) -> KnownStep:
        """Keep a trace, in place of an older one of the same ops."""
        known = self._known.setdefault(key := hash(tuple(traced.infos)), KnownStep(traced))
        known.retrace(traced)
        self._known.move_to_end(key)
        if len(self._known) > _MOST_STEPS:
            _, oldest = self._known.popitem(last=False)
            pairs = self._successors.items()
            self._successors = {k: v for k, v in pairs if oldest is not v and oldest is not k[0]}
        return known


def _table_of(traced: TracedStep, plan: StepPlan) -> PlanTable:
    ops = traced.trace.ops
    actions = [action for listed in plan.actions.values() for action in listed]
    replayed = frozenset[int]().union(*[action.replays for action in actions])
    results: dict[int, list[TracedStorage]] = {}
    for storage in dict.fromkeys([action.storage for action in actions]):
        results.setdefault(storage.born, []).append(storage)
    peak = max(range(len(ops)), key=lambda position: ops[position].growth)
    watched = {*range(traced.gauge + _WATCHED), peak, *traced.watched}
    workspaces = traced.workspaces if plan.actions else {}
    special = {*plan.actions, *replayed, *results, *watched, *workspaces}
    entries = [PlanEntry([], [], False, False)] * len(ops)
    for p in special & set(range(len(ops))):
        doing, making = plan.actions.get(p, []), results.get(p, [])
        entries[p] = PlanEntry(doing, making, p in replayed, p in watched, workspaces.get(p, 0))
    routine = {p: (info, p in traced.activations) for p, info in enumerate(traced.infos)}
    return PlanTable(plan, entries, {p: op for p, op in routine.items() if p not in special})
