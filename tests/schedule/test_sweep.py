import torch
import torch.nn.functional as F
from harness import CLOSE, randn, tiled

from fullres.schedule.sweep import Sweep


def test_stages_that_read_small_results_still_advance_together(monkeypatch):
    """Run one after the other, each would hold a whole activation for the next."""

    def gradients():
        y = x
        for weight in weights:
            y = F.batch_norm(F.conv2d(y, weight, padding=1), mean, variance, gain).tanh()
        return torch.autograd.grad(y.sum(), [*weights, gain])

    def watched(sweep, task):
        run(sweep, task)
        passing = [stored for value, stored in sweep.results.items() if value not in sweep.kept]
        blocks = [block for stored in passing for block in stored.blocks.values()]
        held.append(sum(block.nbytes for block in blocks if block.tensor is not None))

    x, mean, variance, gain = randn(1, 4, 256, 16), randn(4), randn(4).exp(), randn(4)
    weights = [randn(4, 4, 3, 3).div(6).requires_grad_() for _ in range(4)]
    gain.requires_grad_()
    want, held, run = gradients(), [], Sweep._run
    monkeypatch.setattr(Sweep, "_run", watched)
    with tiled(x.nbytes // 32):
        got = gradients()
    torch.testing.assert_close(got, want, **CLOSE)
    assert 0 < max(held) < x.nbytes
