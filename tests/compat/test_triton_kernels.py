"""A kernel that is launched by hand holds its arguments for that call only."""

import ctypes

import pytest
import torch
from harness import CLOSE, finish_spilling, is_virtual, randn, tiled

jit = pytest.importorskip("triton.runtime.jit")


class Copy(jit.KernelInterface):
    """Takes addresses as Triton's launcher does, which would need a GPU."""

    def run(self, source, *, wrapped, grid, warmup):
        addresses = wrapped[0].base.data_ptr(), source.data_ptr()
        finish_spilling()
        ctypes.memmove(*addresses, source.nbytes)


class Wrapper:
    def __init__(self, base):
        self.base = base


def test_arguments_spill_again_after_the_launch():
    x = randn(60, 60)
    with tiled(room=0):
        source, target = x * 2, x * 3
        earlier = target + 1
        Copy()[1,](source, wrapped=[Wrapper(target)])
        finish_spilling()
        assert is_virtual(source)
        assert is_virtual(target)
        torch.testing.assert_close([target, earlier], [x * 2, x * 3 + 1], **CLOSE)
