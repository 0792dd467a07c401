"""Ops that read sizes and offsets from C++, where those are part of a virtual tensor."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, is_virtual, randn, tiled
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

CASES = {
    "tensor_split": lambda x, n: x.tensor_split(n.cumsum(0)[:4]),
    "sections": lambda x, n: x.tensor_split(n[0]),
    "ctc_loss": lambda x, n: F.ctc_loss(x.view(12, 2, 6), n[:6].view(2, 3), n[:2] * 4, n[:2]),
    "lengths": lambda x, n: F.ctc_loss(x.view(48, 1, 3), n[:3][None] - 1, (n * 9)[:1], n[5:6]),
    "packed": lambda x, n: pad_packed_sequence(PackedSequence(x, n[:4]))[0],
    "elements": lambda x, n: x.new_tensor([[n[3], 0.5]]),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("case", CASES)
def test_the_values_are_read(case, mode):
    x, ones = randn(12, 12), torch.ones(4096, dtype=torch.long)
    want = CASES[case](x, ones * 3)
    with tiled(1024), mode():
        counts = ones * 3
        assert is_virtual(counts)
        torch.testing.assert_close(CASES[case](x, counts), want, **CLOSE)
