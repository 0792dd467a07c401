"""Works out budgets, spill and slowdown from a profile. Needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

from ...devices.typical import LAUNCHES_PER_OP, TYPICAL_CPU, TYPICAL_DISK, TYPICAL_GPU, Rates
from ...errors import UsageError
from ...ir.box import ceil_div
from ...memory.host_memory import host_memory
from ...memory.tiers.spill_dir import SpillDir
from ...planner.step_plan import plan_step
from ...planner.tiled_step import tiled_seconds
from ...sizes import GIB, MIB, Size, format_size, parse_size
from .profile import Profile
from .result import Estimate, Forecast
from .step import trace_of

CONTEXT = 600 * MIB  # of a card, what CUDA itself takes
_ROUND = 32 * MIB
_FRAGMENTATION = 0.5  # Where a plan stalls, memory is so full that it stalls this much more.
_USABLE = 0.83  # of a GPU's budget. The rest is for the allocator's gaps and for workspaces.


@dataclass(frozen=True)
class Question:
    """The machine that the user asks about."""

    budget: Size
    card: int | None
    wants_card: bool
    host_limit: Size
    disk_limit: int
    options: dict[str, Any]  # of `fullres.budget`, for a real step

    @classmethod
    def read(
        cls, budget: Any, card: Any, device: Any, host_limit: Any, disk_limit: Any, spill_dir: Any
    ) -> "Question":
        kind = None if device is None else "cuda" if type(device) is int else str(device)
        if kind is not None and kind.partition(":")[0] not in ("cpu", "cuda"):
            raise UsageError(f'Unknown device {device!r}. Give "cpu" or "cuda".')
        size = None if card is None else parse_size(card, "card", relative=False).nbytes
        if size is not None and size <= CONTEXT:
            raise UsageError(
                f"A card of {format_size(size)} has no room beside CUDA's own "
                f'{format_size(CONTEXT)}. Give its whole memory with the unit, such as "8GB".'
            )
        if size is not None and kind == "cpu":
            raise UsageError("A card is a GPU. For a CPU, give a budget instead.")
        limit = parse_size(budget, "budget")
        if size is not None and (limit.nbytes or 0) > size - CONTEXT:
            raise UsageError(
                f"The budget {budget!r} does not fit a card of {format_size(size)}, of which CUDA "
                f"takes {format_size(CONTEXT)}. Leave the budget out to use all the rest."
            )
        folder = SpillDir(spill_dir, parse_size(disk_limit, "disk limit", zero=True))
        spilling = {"host_limit": host_limit, "disk_limit": disk_limit, "spill_dir": spill_dir}
        return cls(
            budget=limit,
            card=size,
            wants_card=size is not None or kind not in (None, "cpu"),
            host_limit=parse_size(host_limit, "host limit", zero=True),
            disk_limit=folder.limit,
            options={"limit": _affordable(limit.nbytes or size), **spilling},
        )

    def about(self, profile: Profile, installed: int | None) -> "Question":
        """Return the question with the card that is in this machine, if it needs one."""
        on_card = self.wants_card or profile.on_card
        return replace(self, wants_card=on_card, card=self.card or (installed if on_card else None))

    @property
    def limit(self) -> int | None:
        """The budget in bytes, if there is one."""
        if self.budget == Size():
            return self.card and self.card - CONTEXT
        if self.wants_card and self.card is None and self.budget.share is not None:
            raise UsageError("A share needs a card to be a share of. Give its size too (--card).")
        return self.budget.resolve(self.card or host_memory().total, 0)

    @property
    def rates(self) -> Rates:
        return TYPICAL_GPU if self.wants_card else TYPICAL_CPU

    @property
    def plain_room(self) -> int | None:
        return self.card - CONTEXT if self.card else self.limit


def _affordable(limit: int | None) -> int | str:
    """Return a budget for a real step, since the card asked about may outsize this machine."""
    return limit if limit and limit < host_memory().available // 2 else "auto"


def plain_need(profile: Profile, on_card: bool) -> int:
    """Return the peak with what the allocator wastes. cuDNN shrinks its workspace to fit."""
    return profile.peak * 9 // 8 if on_card else profile.with_workspaces


def smallest_budget(profile: Profile, on_card: bool) -> int:
    """Return room for the weights or for the hardest op, for what cannot spill, and for tiles."""
    core = max(_resident(profile), profile.unsplit) + profile.unspillable
    base = (256 if on_card else 128) * MIB
    needed = min(core * 4 // 3 + base, plain_need(profile, on_card) * 3 // 2 + base // 2)
    return ceil_div(needed, _ROUND) * _ROUND


def _resident(profile: Profile) -> int:
    # To update one weight takes its gradient, two moments and a temporary.
    return profile.at_most.weights_bytes + 4 * profile.largest_weight


def spill_at(profile: Profile, limit: int, on_card: bool) -> int:
    """Return an upper figure, as if nothing were recomputed, and half the budget went to tiles."""
    return 0 if plain_need(profile, on_card) <= limit else max(0, profile.peak - limit // 2)


def host_room(question: Question) -> int:
    memory = host_memory()
    room = question.host_limit.resolve(memory.total, memory.available * 2 // 3)
    return room if question.wants_card else 0


def _planned(profile: Profile, question: Question, limit: int) -> tuple[int, float] | None:
    """Return the spill and the slowdown of a budget's own plan, unless the step needs tiles."""
    capacity = int(limit * _USABLE)
    if not profile.ops:
        return None
    rates = question.rates._replace(launch=LAUNCHES_PER_OP * question.rates.launch)
    trace = trace_of(profile.ops, profile.storages, rates)
    room = capacity - (profile.peak - trace.peak)
    plan = plan_step(trace, room, rates, host_room(question)) if room > 0 else None
    plain = max(trace.kernel_seconds, len(trace.ops) * rates.launch)
    if plan is None:
        return None
    return plan.host_bytes, max(1.0, (plan.seconds + _FRAGMENTATION * plan.stalled) / plain)


def forecast(profile: Profile, question: Question, limit: int) -> Forecast:
    on_card = question.wants_card
    spill = spill_at(profile, limit, on_card)
    host = min(spill, host_room(question))
    slowdown = 1.0
    if spill and (planned := _planned(profile, question, limit)):
        spill, slowdown = planned
        host = min(spill, host_room(question))
    elif spill:
        rates = question.rates
        if on_card:  # what host memory cannot hold crosses PCIe too
            rates = rates._replace(
                copy_rate=1 / (1 / rates.copy_rate + (1 - host / spill) / TYPICAL_DISK)
            )
        seconds = max(profile.flops / rates.flops + profile.touched / rates.memory, 1e-9)
        tiled = tiled_seconds(profile.peak, profile.stored, seconds, limit * 7 // 8, rates, on_card)
        slowdown = tiled / seconds
    return Forecast(
        budget_bytes=limit,
        fits=limit >= smallest_budget(profile, on_card),
        host_bytes=host,
        disk_bytes=spill - host,
        disk_free_bytes=question.disk_limit,
        slowdown=round(slowdown, 1),
    )


def estimate_of(profile: Profile, question: Question) -> Estimate:
    on_card, room = question.wants_card, question.plain_room
    smallest, need = smallest_budget(profile, on_card), plain_need(profile, on_card)
    by_op = profile.unsplit > _resident(profile) and profile.unsplit > GIB // 16
    return Estimate(
        method=profile.method,
        device="cuda" if on_card else "cpu",
        peak_bytes=profile.peak,
        at_peak=profile.at_peak,
        at_most=profile.at_most,
        lines=profile.lines,
        plain_need_bytes=need,
        card_bytes=question.card,
        fits_plainly=None if room is None else need <= room,
        smallest_budget_bytes=smallest,
        largest_whole_op=profile.unsplit_op if by_op else None,
        forecast=forecast(profile, question, question.limit or smallest),
        size=None,
        largest=None,
        notes=profile.notes,
    )
