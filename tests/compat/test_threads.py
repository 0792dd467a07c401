"""Threads that start inside a budget join it, and older ones are refused clearly."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from harness import CLOSE, assert_tiled, engine, finish_spilling, is_virtual, randn, tiled
from torch import nn

import fullres
from fullres.dispatch.pytorch import torch_private


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def gradients(seed):
    random = torch.Generator().manual_seed(seed)
    x, first, second = (
        torch.randn(shape, dtype=torch.float64, generator=random).requires_grad_()
        for shape in ((2, 3, 14, 12), (6, 3, 3, 3), (2, 6, 3, 3))
    )
    y = nn.functional.group_norm(torch.conv2d(x, first), 2).relu()
    torch.conv2d(y, second).square().sum().backward()
    return x.grad.clone(), first.grad, second.grad


@pytest.mark.parametrize("room", [None, 0])
def test_threads_train_side_by_side(room):
    want = [gradients(seed) for seed in range(6)]
    with tiled(1000, room=room) as run, ThreadPoolExecutor(3) as pool:
        got = list(pool.map(gradients, range(6)))
    assert_tiled(run.report(), "convolution convolution_backward")
    torch.testing.assert_close(got, want, **CLOSE)


def test_a_thread_reads_a_virtual_tensor():
    x = randn(40, 40)
    with tiled():
        y = x * 2
        assert is_virtual(y)
        total = in_a_thread(lambda: y.sum())
    torch.testing.assert_close(total, 2 * x.sum(), **CLOSE)


def test_a_threads_write_does_not_reach_earlier_readers():
    x = randn(40, 40)
    want = x * 2
    with tiled():
        y = x * 2
        in_a_thread(x.zero_)
    assert torch.equal(y, want)
    assert not x.any()


def test_a_thread_outlives_its_budget_serves_the_next_and_enters_its_own():
    def in_its_own():
        with tiled(1000) as run:
            return gradients(0), run

    want = gradients(0)
    with ThreadPoolExecutor(1) as pool:
        with tiled():
            pool.submit(int).result()
        torch.testing.assert_close(pool.submit(gradients, 0).result(), want, rtol=0, atol=0)
        with tiled(1000) as run:
            results = [(pool.submit(gradients, 0).result(), run)]
        results.append(pool.submit(in_its_own).result())
    for got, run in results:
        assert_tiled(run.report(), "convolution")
        torch.testing.assert_close(got, want, **CLOSE)


def test_a_loaders_thread_does_not_count_as_steps():
    weight = randn(2, 3, 3, 3).requires_grad_()
    with tiled(1000):
        y = torch.conv2d(randn(2, 3, 14, 12), weight)
        y.register_hook(lambda grad: in_a_thread(lambda: randn(40, 40).sum()) * 0 + grad)
        y.square().sum().backward()
        assert engine().observer.backward_passes == 1


def test_ctrl_c_goes_to_the_main_thread_while_another_is_in_the_engine():
    inside, go_on = threading.Event(), threading.Event()

    @torch.library.custom_op("fullres_tests::stall", mutates_args=())
    def stall(x: torch.Tensor) -> torch.Tensor:
        inside.set()
        go_on.wait(10)
        return x.clone()

    x = randn(2)
    with tiled(), ThreadPoolExecutor(1) as pool:
        result = pool.submit(stall, x)
        inside.wait(10)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        go_on.set()
    assert torch.equal(result.result(), x)


def test_an_older_pool_joins_for_the_jobs_of_a_budget():
    x = randn(40, 40)
    want = x * 2
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with tiled():
            y = x * 2
            pool.submit(x.zero_).result()
            assert is_virtual(y)
            sums = pool.submit(torch.sum, y, dim=0).result()
            torch.testing.assert_close(y, want, **CLOSE)
        assert not pool.submit(torch_private.is_under_a_mode).result()
    torch.testing.assert_close(sums, want.sum(0), **CLOSE)


def test_one_job_starts_a_budget_and_later_ones_use_and_stop_it():
    run = fullres.budget("2GiB", tile=1000, device="cpu")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run.start).result()
        got = pool.submit(gradients, 0).result()
        pool.submit(run.stop).result()
    assert_tiled(run.report(), "convolution")
    torch.testing.assert_close(got, gradients(0), **CLOSE)


@pytest.fixture
def in_an_older_thread():
    with ThreadPool(1) as pool:
        yield lambda work, *args: pool.apply(work, args)


def test_an_older_thread_can_export_a_virtual_tensor(in_an_older_thread):
    x = randn(40, 40)
    with tiled():
        y = x * 2
        seen = in_an_older_thread(lambda: y.tolist())
    assert seen == (x * 2).tolist()


@pytest.mark.parametrize("read", [torch.sum, torch.sin, torch.clone, torch.Tensor.zero_])
@pytest.mark.parametrize("spilled", [False, True])
def test_an_older_threads_read_is_refused_and_says_what_to_do(in_an_older_thread, read, spilled):
    x = torch.nn.Parameter(randn(40, 40), requires_grad=False)  # Any other would stay in place.
    want = read(x.clone())
    with tiled(room=0):
        y = x if spilled else x * 1
        finish_spilling()
        with pytest.raises(RuntimeError, match="data_ptr"):
            in_an_older_thread(read, y)
        y.data_ptr()
        got = in_an_older_thread(read, y)
    torch.testing.assert_close(got, want, **CLOSE)
