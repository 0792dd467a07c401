"""Kernels for ever new sizes do not fill a small budget."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
from fresh_process import linux, measured

import fullres
from fullres.compat.elf_symbols import addresses_of

VARIABLES = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_the_users_setting_wins_and_nothing_stays(monkeypatch):
    monkeypatch.setenv(VARIABLES[0], "7")
    with fullres.budget("120MiB", device="cpu"):
        assert [os.environ.get(name) for name in VARIABLES] == ["7", "128"]
    with fullres.budget("2GiB", device="cpu"):
        assert [os.environ.get(name) for name in VARIABLES] == ["7", None]


@pytest.mark.slow
@linux
@pytest.mark.parametrize("before", ["", "nn.Conv2d(2, 2, 5)(torch.rand(2, 2, 9, 9))"])
def test_a_new_size_at_every_step(before):
    (peak,) = measured(f"""
        {before}
        with fullres.budget("48MiB", device="cpu"):
            layer = nn.Conv2d(16, 16, 5, padding=2)
            for step in range(700):
                x = torch.rand(2, 16, 20 + step % 23, 20 + step // 7, requires_grad=True)
                layer(x).mean().backward()
    """)
    assert peak <= 48


@linux
def test_only_functions_that_the_library_has_are_found():
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    exported, other = "_ZN2at15get_num_threadsEv", "_ZN2at14get_thread_numEv"
    want = ctypes.cast(ctypes.CDLL(library)[other], ctypes.c_void_p).value
    assert addresses_of(library, exported, [other]) == [want]
    assert addresses_of(library, exported, [other, "no_such_function"]) is None
    assert addresses_of(Path(__file__), exported, [other]) is None
