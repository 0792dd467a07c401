import gc
import os
import signal
import sys
from collections import Counter

import pytest
import torch

from fullres.dispatch.session import Session


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Hide the libraries that earlier files imported from the heap scans of each budget."""
    import torch._dynamo  # noqa: F401

    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job starts with Ctrl-C ignored, and some tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_leftovers():
    """What one test's budget could not bring back must not reach the next test."""
    yield
    if Session.current is not None and not Session.in_a_budget():
        Session.current.exit(None, "abandon")


@pytest.fixture(autouse=True)
def no_races():
    """The simulated card counts the jobs that share memory and run in no fixed order."""
    card = sys.modules.get("card_kernels")
    before = card and card.counters()["races"]
    yield
    assert before == (card and card.counters()["races"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_configure(config):
    """Give each of several workers, and the programs that it starts, one thread."""
    if hasattr(config, "workerinput"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Skip the GPU tests without a GPU, and mark the cases that `one_in` leaves out as heavy."""
    has_gpu, seen = torch.cuda.is_available(), Counter()
    for item in items:
        needs_gpu = item.get_closest_marker("gpu") is not None
        if needs_gpu and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if (one_in := item.get_closest_marker("one_in")) and not item.get_closest_marker("heavy"):
            test = item.path, item.originalname, needs_gpu
            if seen[test] % one_in.args[0]:
                item.add_marker(pytest.mark.heavy)
            seen[test] += 1
