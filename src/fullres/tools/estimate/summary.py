"""Adds the trace of a step up to a profile."""

import linecache
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from ...dispatch.storage.table import TRACKED
from .memory_trace import CodeLine, Kind, Lifetime, MemoryTrace, TracedOp
from .profile import Line, Method, Profile, Split
from .step import DryOp, DryStorage

_LINES = 8
_HALF_PRECISION = 2  # times the arithmetic of float32, on a typical card


def profile_of(trace: MemoryTrace, method: Method, notes: list[str]) -> Profile:
    on_card = any(life.on_gpu for life in trace.lives)
    lives = _in_a_later_step([x for x in trace.lives if x.on_gpu == on_card], trace)
    ops = trace.ops or [TracedOp("", [], 0, 0)]
    counts = [any(life.on_gpu == on_card for life in op.lives) for op in ops]
    here = [op for op, counted in zip(ops, counts) if counted] or ops

    def over_time(chosen: Iterable[Lifetime]) -> NDArray[np.int64]:
        changes = np.zeros(len(ops) + 1, np.int64)
        for life in chosen:
            if life.born <= (last := min(life.died, len(ops) - 1)):
                changes[life.born] += life.nbytes
                changes[last + 1] -= life.nbytes
        return changes.cumsum()[:-1]

    kinds = [over_time(life for life in lives if life.kind == kind) for kind in get_args(Kind)]
    total = np.sum(kinds, axis=0)
    peak = int(total.argmax())
    at_peak = [life for life in lives if life.born <= peak <= life.died]
    workspaces = [op.workspace if counted else 0 for op, counted in zip(ops, counts)]
    foreign = {life for life in lives if life.place is None and life.kind == "activations"}
    fixed = [life for life in lives if life.nbytes < TRACKED or (life in foreign and not on_card)]
    hardest = max(here, key=lambda op: op.unsplit)
    passes = _passes(trace, total) if on_card else ((), ())
    return Profile(
        method=method,
        on_card=on_card,
        at_peak=Split(*(int(kind[peak]) for kind in kinds)),
        at_most=Split(*(int(kind.max()) for kind in kinds)),
        lines=_lines(life for life in at_peak if life.kind == "activations"),
        with_workspaces=int((total + workspaces).max()),
        unspillable=int(over_time(fixed).max()),
        largest_weight=max((life.nbytes for life in lives if life.kind == "weights"), default=0),
        unsplit=hardest.unsplit,
        unsplit_op=f"`{hardest.name}` at {_where(hardest.place)}",
        stored=sum(x.nbytes for x in at_peak if x.kind != "activations" or not x.recomputed),
        flops=sum(op.flops for op in here),
        touched=sum(op.nbytes for op in here),
        notes=tuple(notes),
        ops=passes[0],
        storages=passes[1],
    )


def _passes(
    trace: MemoryTrace, alive: NDArray[np.int64]
) -> tuple[tuple[DryOp, ...], tuple[DryStorage, ...]]:
    """Return the ops from the start of the forward pass to the end of the backward pass."""
    first = trace.began or 0
    last = max([n for n, op in enumerate(trace.ops) if op.in_backward], default=len(trace.ops) - 1)
    places: dict[Lifetime, int] = {}
    born: dict[Lifetime, int] = {}

    def large(lives: Iterable[Lifetime]) -> list[int]:
        found = [life for life in dict.fromkeys(lives) if life.nbytes >= TRACKED and life.on_gpu]
        return [places.setdefault(life, len(places)) for life in found]

    ops = []
    for position, op in enumerate(trace.ops[first : last + 1]):
        born.update(dict.fromkeys(op.made, position))
        large(op.made)
        reads = large(life for life in op.lives if life not in op.made)
        flops = op.flops / (_HALF_PRECISION if op.dtype.itemsize == 2 else 1)
        growth = int(alive[first + position] - alive[max(first - 1, 0)])
        ops.append(DryOp(flops, op.nbytes, growth, reads, large(op.written), op.is_replayable))
    storages = [DryStorage(x.nbytes, born.get(x, -1), x.died - first) for x in places]
    return tuple(ops), tuple(storages)


def _in_a_later_step(lives: list[Lifetime], trace: MemoryTrace) -> list[Lifetime]:
    """Extends lifetimes to those of a later step, which begins with what the last one left."""
    began, later = trace.began, []
    if began is None:
        return lives
    end = len(trace.ops) - 1  # of two steps in a dry run, only the last one's gradients count
    for life in lives:
        kept = life.kind == "gradients" and trace.keeps_gradients
        if life.kind == "optimizer" or kept:
            life = replace(life, born=min(life.born, began))
        elif life.kind == "gradients" and began <= trace.cleared < life.born <= end < life.died:
            later.append(replace(life, born=began, died=trace.cleared))
        later.append(life)
    return later


def _lines(lives: Iterable[Lifetime]) -> tuple[Line, ...]:
    sizes: dict[CodeLine | None, list[int]] = defaultdict(list)
    for life in lives:
        sizes[life.place if life.place and life.place.line else None].append(life.nbytes)
    lines = [
        Line(
            _where(place),
            linecache.getline(place.file, place.line).strip() if place else "",
            (place and place.inside) or None,
            sum(held),
            len(held),
        )
        for place, held in sizes.items()
    ]
    return tuple(sorted(lines, key=lambda line: -line.held_bytes)[:_LINES])


def _where(place: CodeLine | None) -> str:
    return short_location(place.file, place.line) if place else short_location("", 0)


def short_location(file: str, line: int) -> str:
    if not line:
        return "no line of yours"
    return f"{file.removeprefix(os.path.join(os.getcwd(), ''))}:{line}"
