"""Results far larger than the budget are used up tile by tile, or spill in suitable blocks."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, engine, randn, tiled

from fullres.planner.cost_model import CostModel
from fullres.runtime.pipeline import Pipeline


def moved():
    return engine().pool.spilled + engine().pool.fetched


@pytest.fixture(autouse=True)
def long_axes(monkeypatch):
    monkeypatch.setattr("fullres.planner.tiling._LONG_AXIS", 16)


def test_the_nearest_neighbours_are_found_without_storing_the_distances():
    x = randn(256, 4)
    with tiled(1 << 14, room=1 << 17):
        nearest = (x @ x.T).topk(20).indices
        nearest.sum().item()
        assert not moved()
    assert torch.equal(nearest, (x @ x.T).topk(20).indices)


def test_distances_that_the_program_keeps_are_stored_so_that_they_can_be_compared():
    x = randn(256, 4)
    with tiled(1 << 14):
        distances = x @ x.T
        distances.topk(20).values.sum().item()
        assert engine().storages.find(distances).node.data is not None


def test_a_spectrum_is_cut_for_its_next_pass_as_it_is_made(monkeypatch):
    monkeypatch.setattr("fullres.ops.aten.fft._LARGEST_SIGNAL", 64 * 64)
    monkeypatch.setattr(CostModel, "buffers", lambda costs: 1 << 20)
    volume = randn(32, 64, 64)

    def filtered():
        return torch.fft.ifftn(torch.fft.fftn(volume) * volume[0]).real.square().sum((0, 1))

    def watched(pipeline, task):
        pieces.add(len(task.results))
        run(pipeline, task)

    want, spectrum, pieces, run = filtered(), 2 * volume.nbytes, set(), Pipeline._run
    monkeypatch.setattr(Pipeline, "_run", watched)
    with tiled(spectrum // 8, room=0):
        got = filtered() + 0
        assert moved()
    assert pieces == {1, 4}
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("stride", [32, 22])
def test_windows_are_added_into_a_spilled_volume(stride, monkeypatch):
    monkeypatch.setattr("fullres.ops.primitives.partial_write._LEAF_BYTES", 1 << 10)
    patch = randn(8, 32, 32)

    def labels():
        total = torch.zeros(8, 100, 100, dtype=torch.float64)
        for y, x in product(range(0, 69, stride), repeat=2):
            total[:, y : y + 32, x : x + 32] += patch * (y - x)
        return total.argmax(0), total

    want, total = labels()
    with tiled(total.nbytes // 8, room=total.nbytes // 3):
        got, ours = labels()
        assert torch.equal(got, want)
        assert torch.equal(ours, total)
        assert moved()


@pytest.mark.parametrize("program", ["argmax", "attention"])
def test_partial_results_are_merged_again_after_an_oom(program, monkeypatch):
    x, where, failed = randn(1, 1, 40, 8), torch.Tensor.where, set()
    run, tasks = Pipeline._run, []

    def failing(original):
        def once_per_task(*args):
            if tasks and len(tasks) not in failed:
                failed.add(len(tasks))
                raise torch.OutOfMemoryError("Tried to allocate 1 MiB")
            return original(*args)

        return once_per_task

    def work():
        return (
            x.flatten().argmax() if program == "argmax" else F.scaled_dot_product_attention(x, x, x)
        )

    want = work()
    monkeypatch.setattr(Pipeline, "_run", lambda self, task: (tasks.append(0), run(self, task)))
    monkeypatch.setattr(torch, "where", failing(torch.where))
    monkeypatch.setattr(torch.Tensor, "where", failing(where))
    with tiled(1000):
        got = work()
    assert failed
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("writes", [1, 3, 5])
def test_a_small_read_sees_earlier_writes_with_steps(writes):
    def reads():
        total = x * 2
        for i in range(writes):
            total[i + 1 : 30 : i + 2, 2 * i :: 3] -= x[i, i]
        return [total[a : a + 9 : step, a + 1 : 20] + 0 for a in (0, 3, 17) for step in (1, 2)]

    x = randn(40, 40)
    want = reads()
    with tiled(1000):
        got = reads()
    torch.testing.assert_close(got, want, rtol=0, atol=0)
