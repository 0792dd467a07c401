"""A search for the largest batch ends, although a budget would let every batch through."""

import pytest
import torch
from torch import nn

import fullres

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BUDGET = {"limit": "64MiB", "device": "cpu", "disk_limit": "600MiB"}


def step(batch, side):
    x = torch.ones(batch, 1, side, side, requires_grad=True)
    return nn.Sequential(*[nn.Tanh()] * 8)(x).mean()


@pytest.mark.parametrize(("side", "least", "most"), [(512, 8, 24), (2560, 1, 1)])
def test_accelerate(side, least, most):
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=16 * most)
    def train(batch):
        step(batch, side).backward()
        return batch

    with fullres.budget(**BUDGET) as run:
        assert least <= train() <= most
    assert run.report().ops_tiled


def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.batch_size, self.gain = 2, nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.gain * step(len(batch), 512)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(10_000), self.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    with fullres.budget(**BUDGET):
        assert Tuner(trainer).scale_batch_size(Module(), steps_per_trial=1) in (8, 16)
