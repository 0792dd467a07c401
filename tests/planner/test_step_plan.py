"""Plans for made-up steps, checked by carrying them out on paper."""

import random

import pytest

from fullres.devices.typical import TYPICAL_GPU
from fullres.planner.step_plan import plan_step
from fullres.planner.step_schedule import Move
from fullres.planner.step_trace import StepOp, StepTrace, TracedStorage
from fullres.sizes import GIB, MIB


def chain(layers, seconds, rng=None):
    """Each layer is a product and a cheap op, and the backward pass reads both their results."""
    trace, end = StepTrace(), 4 * layers - 1
    for position in range(2 * layers):
        nbytes = (rng.randint(2, 24) if rng else 16) * MIB
        storage = TracedStorage(nbytes, position, died=end - position)
        storage.uses = sorted({position, position + 1, end - position})
        storage.writes = [position]
        trace.storages.append(storage)
    for position in range(end + 1):
        alive = sum(s.nbytes for s in trace.storages if s.born <= position <= s.died)
        reads = [s for s in trace.storages if position in s.uses[1:]]
        is_forward, is_product = position < 2 * layers, position % 2 == 0
        made = trace.storages[position].nbytes if is_forward else 0
        time = (seconds if is_product else 1e-4) * (2 - is_forward)
        trace.ops.append(StepOp(time, alive, reads, made, 0, 0 < position < 2 * layers, is_product))
    return trace


def branching(layers, rng):
    """Ops read one or two earlier results, and the backward pass only some of those."""
    trace, end = StepTrace(), 2 * layers - 1
    for position in range(layers):
        nbytes, is_product = rng.choice([1, 4, 16, 24]) * MIB, rng.random() < 0.4
        reads = {
            rng.choice(trace.storages[-n:]) for n in (1, 2, 12)[: min(position, rng.randint(1, 3))]
        }
        trace.storages.append(TracedStorage(nbytes, position, uses=[position], writes=[position]))
        seconds = rng.choice([2e-4, 2e-3]) if is_product else 1e-4
        trace.ops.append(StepOp(seconds, 0, [*reads], nbytes, 0, position > 0, is_product))
    for op in trace.ops[::-1]:
        trace.ops.append(
            StepOp(2 * op.seconds, 0, op.reads * (op.is_product or rng.random() < 0.6))
        )
    for position, op in enumerate(trace.ops):
        for storage in op.reads:
            storage.uses.append(position)
    for storage in trace.storages:
        storage.died = min(storage.uses[-1] + rng.choice([0, 0, 3]), end)
        for op in trace.ops[storage.born : storage.died + 1]:
            op.growth += storage.nbytes
    return trace


def highest_use(trace, plan):
    """Follow the plan, and fail if an op or a recipe lacks an operand."""
    away, coming, sources, highest = set(), set(), {}, 0

    def in_use(position):
        held = set()
        for dropped in sorted(sources, key=lambda storage: -storage.born):
            if dropped.died >= position or dropped in held:
                held |= sources[dropped]
        dead = [s.nbytes for s in held - (away - coming) if s.died < position]
        return sum(dead) - sum(s.nbytes for s in away - coming if s.died >= position)

    for position, op in enumerate(trace.ops):
        for move, storage, replays in plan.actions.get(position, ()):
            if move is Move.DROP:
                reads = {read for p in replays for read in trace.ops[p].reads}
                made = {s for s in reads if s.born in replays}
                sources[storage] = reads - made
            if move in (Move.DROP, Move.SWAP_OUT):
                away.add(storage)
            elif move is Move.H2D:
                coming.add(storage)
            elif move is Move.RESTORE:
                assert away.isdisjoint(sources.get(storage, ()))
                away.remove(storage)
                coming.discard(storage)
                highest = max(highest, op.growth - op.made + in_use(position))
                sources.pop(storage, None)
        assert away.isdisjoint(op.reads)
        highest = max(highest, op.growth + in_use(position))
    return highest


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_keeps_to_its_room(seed):
    rng = random.Random(seed)
    layers, seconds = rng.randint(30, 60), rng.choice([2e-4, 1e-3, 1e-2])
    trace = branching(2 * layers, rng) if seed % 3 else chain(layers, seconds, rng)
    room = max(100 * MIB, int(trace.peak * rng.uniform(0.15, 0.9)))
    plan = plan_step(trace, room, TYPICAL_GPU, rng.choice([0, GIB // 4, 64 * GIB]))
    assert highest_use(trace, plan) <= 1.05 * room < 1.05 * trace.peak
    assert plan.seconds >= trace.kernel_seconds


def test_more_room_is_never_much_slower():
    trace = chain(40, 1e-3)
    rooms = range(160 * MIB, trace.peak + 64 * MIB, 48 * MIB)
    times = [plan_step(trace, room, TYPICAL_GPU, 64 * GIB).seconds for room in rooms]
    assert all(time <= 1.05 * min(times[: n + 1]) for n, time in enumerate(times))
    assert times[-1] == pytest.approx(trace.kernel_seconds, rel=1e-3)


def test_copies_that_hide_behind_kernels_are_free_and_cover_only_what_is_missing():
    trace = chain(40, 1e-2)
    plan = plan_step(trace, trace.peak - 320 * MIB, TYPICAL_GPU, 64 * GIB)
    assert (plan.host_bytes, plan.recomputed_bytes) == (320 * MIB, 0)
    assert plan.seconds == pytest.approx(trace.kernel_seconds, rel=1e-3)


def test_with_little_ram_recomputing_beats_the_disk():
    trace = chain(40, 1e-2)
    plan = plan_step(trace, trace.peak - 320 * MIB, TYPICAL_GPU, 64 * MIB)
    assert plan.host_bytes <= 64 * MIB < plan.recomputed_bytes


def test_a_workspace_gets_room():
    trace = chain(40, 1e-2)
    trace.ops[78].workspace = 160 * MIB
    plan = plan_step(trace, trace.peak, TYPICAL_GPU, 64 * GIB)
    assert plan.host_bytes == 144 * MIB


def test_an_op_that_is_larger_than_the_room_has_no_plan():
    assert plan_step(chain(10, 1e-3), 24 * MIB, TYPICAL_GPU, 64 * GIB) is None
