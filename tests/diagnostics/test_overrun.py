"""A peak above the budget is never silent."""

import inspect
import runpy
import sys
import time
from types import ModuleType

import numpy
import pytest
import torch

import fullres
from fullres.dispatch.session import Session
from fullres.sizes import MIB

READER = """
import numpy
def imread(wait):
    pixels = numpy.ones(300 << 20, numpy.uint8)
    wait()
    return pixels[:1000].copy()
"""


@pytest.mark.parametrize("more_ops", [False, True])
def test_a_librarys_allocation_is_named_with_its_line(tmp_path, more_ops):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "reader.py").write_text(READER)
    imread = runpy.run_path(str(folder / "reader.py"), run_name="reader")["imread"]

    def until_seen():
        watch = Session.current.engine.observer._overrun
        while watch.sighting is None:
            time.sleep(0.01)

    # The wait stands for the time that decoding takes, so it must look like the library's code.
    until_seen.__code__ = until_seen.__code__.replace(co_filename=str(folder / "reader.py"))
    with pytest.warns(UserWarning, match="over the budget of 128 MiB") as caught:  # noqa: PT031, SIM117
        with fullres.budget("128MiB", device="cpu") as run:
            line = inspect.currentframe().f_lineno + 1
            imread(until_seen)
            if more_ops:
                torch.ones(100_000).sum()
                assert len(caught) == 1
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, line)
    (listed,) = run.report().warnings
    assert (listed.kind, listed.where) == ("over budget", f"{__file__}:{line}")
    assert "`reader.imread` allocated memory outside PyTorch's ops" in listed.message
    assert run.report().peak_bytes > 128 * MIB


def test_tensors_that_were_there_before_are_named():
    weights = torch.ones(50 * MIB)
    with pytest.warns(UserWarning, match="when the budget began.*existed already"):  # noqa: SIM117
        with fullres.budget("128MiB", device="cpu"):
            weights[:9].sum()


def test_data_that_follows_many_imports_does_not_pass_for_a_library(monkeypatch):
    with pytest.warns(UserWarning, match="over the budget of 128 MiB"):  # noqa: PT031, SIM117
        with fullres.budget("128MiB", device="cpu"):
            for number in range(4000):
                monkeypatch.setitem(sys.modules, f"light_module_{number}", ModuleType("light"))
            while Session.current.host.probe._modules < len(sys.modules):
                time.sleep(0.01)
            pixels = numpy.ones(300 << 20, numpy.uint8)
            with pytest.raises(fullres.BudgetError, match="own arrays"):
                torch.ones(100_000).sum()
            del pixels
