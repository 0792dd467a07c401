"""A Lightning module. As a script it trains on two ranks, and knows nothing of budgets."""

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from trainers.comparing import pictures, segmenter

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = segmenter()

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.network(images.to(self.network[0].weight.dtype)), labels)

    def training_step(self, batch):
        self.log("training", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("validation", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", precision="64-true", max_epochs=1,
        accumulate_grad_batches=2, enable_checkpointing=False, **QUIET,
    )  # fmt: skip
    trainer.fit(model := Segmenter(), DataLoader(pictures(8, 200, 220), 1))
    torch.save(model.state_dict(), f"rank{trainer.global_rank}.pt")
