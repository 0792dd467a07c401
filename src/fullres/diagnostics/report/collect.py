"""Builds a report from what a budget's engine and monitor have counted."""

import linecache
from dataclasses import asdict, replace

import torch

from ...dispatch.engine.engine import Engine
from ...dispatch.policy.pace import Pace
from ...dispatch.session import Session
from ...ir.box import ceil_div
from ...sizes import MIB
from ..monitor import Monitor
from ..source_location import SourceLocation
from .report import Report
from .schema import (
    LargerBudget,
    LargestInput,
    MemorySample,
    ReportedWarning,
    TiledOp,
    Times,
    UntiledOp,
)
from .text import failure_of, was_short

_LONGEST_CODE = 160
_MOST_USABLE = 0.85


def gather(session: Session, seconds: float) -> Report:
    """Return the report of a session that has lasted `seconds`. It may still be active."""
    engine, settings, is_over = session.engine, session.settings, Session.current is not session
    bare = Report(
        "none", settings.limit.nbytes or 0, 0, 0, 0, seconds, {}, (),
        tile_bytes=settings.tile,
        failure=failure_of(session.error) if is_over else None,
        torch_version=str(torch.__version__),
    )  # fmt: skip
    if engine is None:  # no work ever reached a device
        return bare
    pool, monitor, timers = engine.pool, Monitor.of(engine), engine.executor.timers
    if not is_over:
        monitor.sample()
    times = Times(
        computing=round(timers.computing, 4),
        recomputing=round(timers.recomputing, 4),
        planning=round(timers.planning, 4),
        waiting=round(pool.waited, 4),
        transferring=round(timers.transferring(), 4),
    )
    untiled = [
        UntiledOp(o.op, o.place, *sizes, _code(o)) for o, sizes in monitor.op_stats.untiled.items()
    ]
    pace = engine.pace.read()
    lead = max(0.0, seconds - monitor.age())  # before the first op
    report = replace(
        bare,
        **asdict(engine.usage()),
        device=str(engine.device),
        budget_bytes=engine.limit,
        peak_bytes=session.peak or engine.backend.probe.peak(),
        spilled_bytes=pool.spilled,
        fetched_bytes=pool.fetched,
        ops_tiled=monitor.op_stats.tiled_by_op(),
        ops_whole=tuple(sorted(untiled, key=lambda entry: -entry.largest_bytes)),
        plain_peak_bytes=monitor.plain_peak,
        backward_passes=monitor.backward_passes,
        times=times,
        lines=_lines(engine),
        step_seconds=pace and round(pace.seconds, 4),
        slowdown=pace and round(pace.slowdown, 2),
        larger_budgets=_larger_budgets(engine, times, pace),
        largest_input=_largest_input(engine),
        warnings=tuple(
            ReportedWarning(kind, location.place, message, _code(location))
            for kind, location, message in monitor.notices
        ),
        timeline=tuple(
            MemorySample(round(min(seconds, lead + when), 3), *sizes)
            for when, *sizes in monitor.timeline.points
        ),
    )
    return report if was_short(report) else replace(report, bottleneck=None)


def _lines(engine: Engine) -> tuple[TiledOp, ...]:
    timers = engine.executor.timers
    lines = [
        TiledOp(
            location.op, location.place, calls, largest,
            round(timers.seconds.get(location, 0.0), 4), timers.recomputed[location],
            engine.pool.spilled_by[location], _code(location),
        )
        for location, (calls, largest) in Monitor.of(engine).op_stats.tiled.items()
    ]  # fmt: skip
    return tuple(sorted(lines, key=lambda line: (-line.seconds, -line.largest_bytes)))


def _larger_budgets(engine: Engine, times: Times, pace: Pace | None) -> tuple[LargerBudget, ...]:
    pool, monitor = engine.pool, Monitor.of(engine)
    needed_help = monitor.op_stats.tiled or pool.spilled or engine.usage().recomputed_bytes
    if engine.forced or not needed_help:
        return ()
    least = pool.limit * 5 // 4
    # The engine leaves a step alone once it fits in two thirds of the budget.
    plain = _round_up(max(least, monitor.plain_peak * 8 // 5 + pool.untracked))
    overhead, waiting = round(times.waiting + times.recomputing + times.planning, 4), times.waiting
    if pace is not None and engine.backend.is_asynchronous:  # The host's times say little there.
        overhead = waiting = round(monitor.backward_passes * (pace.seconds - pace.plain), 4)
    offers = [LargerBudget(plain, "tiling", overhead)] if monitor.op_stats.tiled else []
    # A step fills any budget with untiled tensors before it tiles, so it stops spilling only
    # once they all fit. A share of the budget goes to the allocator's gaps.
    # The room is no measure of that share once a GPU's limit has been lifted at the end.
    usable = min(max(0.25, (pool.room + pool.held) / pool.limit), _MOST_USABLE)
    unspilled = _round_up(max(least, int((monitor.plain_peak + pool.untracked) / usable)))
    if pool.spilled and (unspilled < plain or not offers):
        offers.insert(0, LargerBudget(unspilled, "spilling", waiting))
    return tuple(offers or [LargerBudget(plain, "recomputing", overhead)])


def _round_up(nbytes: int) -> int:
    unit = max(16 * MIB, 1 << nbytes.bit_length() - 4)
    return ceil_div(nbytes, unit) * unit


def _largest_input(engine: Engine) -> LargestInput | None:
    if (largest := Monitor.of(engine).inputs.largest) is None:
        return None
    dtype = str(largest.dtype).removeprefix("torch.")
    return LargestInput(largest.shape, dtype, largest.nbytes, largest.origin.place)


def _code(location: SourceLocation) -> str:
    return linecache.getline(location.file, location.line).strip()[:_LONGEST_CODE]
