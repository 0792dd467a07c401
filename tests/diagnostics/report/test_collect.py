"""The figures of a report, against what the run is known to have done."""

import random
import time
from functools import partialmethod

import pytest
import torch
from harness import engine, finish_spilling, tiled

import fullres
from fullres.diagnostics.timeline import MOST_POINTS, Point, Timeline
from fullres.memory.tiers.io_thread import Finished, IOJob
from fullres.sizes import MIB


def step(x, weight):
    hidden = torch.conv2d(x, weight)
    active = hidden.sin()
    loss = torch.conv2d(active, weight).square().mean()
    loss.backward()


def at(offset):
    return f"{__file__}:{step.__code__.co_firstlineno + offset}"


def arguments(side):
    return torch.rand(1, 8, side, side), torch.rand(8, 8, 1, 1, requires_grad=True)


def test_work_and_waiting_go_to_the_users_lines(monkeypatch):
    waits = []

    def slowly(job, wait):
        if len(waits) < 50:
            waits.append(time.sleep(0.002))
        wait(job)

    for kind in (IOJob, Finished):  # which of them a transfer is depends on the number of cores
        monkeypatch.setattr(kind, "wait", partialmethod(slowly, kind.wait))
    with tiled("256KiB", room=MIB) as run:
        step(*arguments(256))
        finish_spilling()
        pool = engine().pool
        pool.collect()
        assert pool.away <= 2 * MIB  # the input, at most
    report = run.report()
    lines = {(line.op, line.where): line for line in report.lines}
    first, sine = lines["convolution", at(1)], lines["sin", at(2)]
    assert (first.calls, first.largest_bytes) == (1, 2 * MIB)
    assert first.code == "hidden = torch.conv2d(x, weight)"
    assert sine.recomputed_bytes >= 2 * MIB
    assert [lines["convolution_backward", at(n)].calls for n in (1, 3)] == [1, 1]
    assert lines["convolution_backward", at(3)].recomputed_bytes == 0
    assert 0 < sum(line.spilled_bytes for line in report.lines) <= report.spilled_bytes
    times = report.times
    assert times.waiting >= 0.002 * len(waits) > 0
    assert min(times.computing, times.planning, times.transferring) > 0
    assert times.computing + times.recomputing + times.planning + times.waiting <= report.seconds
    assert max(sample.spilled_bytes for sample in report.timeline) > 0
    assert (report.backward_passes, report.larger_budgets) == (1, ())


def test_the_plain_peak_is_that_of_a_plain_run_and_the_larger_budgets_do_what_they_say():
    def run_in(limit):
        with fullres.budget(limit, device="cpu") as run:
            step(*arguments(768))
        return run.report()

    tight = run_in("64MiB")
    assert tight.spilled_bytes
    unspilled, untiled = tight.larger_budgets
    assert (unspilled.avoids, untiled.avoids) == ("spilling", "tiling")
    assert run_in(unspilled.budget_bytes).spilled_bytes == 0
    roomy = run_in(untiled.budget_bytes)
    assert (roomy.ops_tiled, roomy.larger_budgets) == ({}, ())
    assert tight.plain_peak_bytes == pytest.approx(roomy.plain_peak_bytes, rel=0.2)
    assert 4 * 18 * MIB < roomy.plain_peak_bytes <= roomy.peak_bytes
    assert max(sample.plain_bytes for sample in tight.timeline) == tight.plain_peak_bytes
    assert 0 < max(sample.used_bytes for sample in tight.timeline) <= tight.peak_bytes


def test_a_budget_without_spills_has_room_for_all_tensors_even_if_some_outlive_the_run(device):
    x, weight = (tensor.detach().to(device) for tensor in arguments(1024))
    with fullres.budget("192MiB", device=device) as run:
        outliving = [torch.conv2d(x, weight).cumsum(1) for _ in range(8)]
        outliving[0].sum().item()
    report = run.report()
    assert report.larger_budgets
    assert min(offer.budget_bytes for offer in report.larger_budgets) > 9 * 32 * MIB


def test_the_strategies_and_the_room_that_spills_took(device):
    x, weight = arguments(1024)  # 32 MiB for each activation
    weight = weight.detach().to(device).requires_grad_()
    with tiled("2MiB", room=8 * MIB, device=device, host_limit="64MiB") as run:
        step(x.to(device), weight)
    report = run.report()
    assert report.swapped_bytes == report.spilled_bytes >= 16 * MIB
    assert report.recomputed_bytes >= sum(line.recomputed_bytes for line in report.lines) > 0
    assert report.tiled_bytes >= 4 * 32 * MIB
    assert report.kept_bytes < report.plain_peak_bytes
    away = max(sample.spilled_bytes for sample in report.timeline)
    assert report.peak_host_bytes + report.peak_disk_bytes >= away > 0
    assert (report.peak_host_bytes > 0) == (device != "cpu")
    assert f"pace       set by the {report.bottleneck}" in str(report)


def test_a_run_that_fitted_has_no_bottleneck():
    with fullres.budget("2GiB", device="cpu") as run:
        step(*arguments(64))
    report = run.report()
    assert (report.swapped_bytes, report.tiled_bytes, report.peak_disk_bytes) == (0, 0, 0)
    assert report.bottleneck is None


def test_a_week_fits_in_the_time_line_with_its_peak():
    timeline, week, rng = Timeline(), 7 * 86400, random.Random(0)
    for second in range(0, week, 20):
        timeline.add(Point(second, 1000 if second == 123_460 else rng.randrange(100), second, 0))
        assert len(timeline.points) <= MOST_POINTS
    assert len(timeline.points) > MOST_POINTS // 3
    (peak,) = [point for point in timeline.points if point.used == 1000]
    assert 0 <= 123_460 - peak.seconds < week / 200
    assert timeline.points[-1].plain == week - 20


def test_steps_leave_no_records_behind():
    def sizes():
        monitor = engine().observer
        records = [
            *vars(monitor).values(),
            *vars(monitor.leaks).values(),
            *vars(monitor.graphs).values(),
        ]
        return sum(len(each) for each in records if isinstance(each, (list, dict, set)))

    with fullres.budget("2GiB", device="cpu"):
        counts = []
        for _ in range(100):
            step(*arguments(64))
            counts.append(sizes())
    assert max(counts[50:]) <= max(counts[:10])


def test_an_error_is_in_the_report_only_if_it_ended_the_budget():
    with pytest.raises(KeyError), fullres.budget("1GiB", device="cpu") as run:  # noqa: PT012
        try:
            raise ValueError("handled")
        except ValueError:
            assert run.report().failure is None
        raise KeyError("label")
    assert run.report().failure == "KeyError: 'label'"


def test_a_budget_that_saw_no_work_says_so():
    with fullres.budget() as run:
        pass
    assert str(run.report()).startswith("fullres: no work reached a device in ")
