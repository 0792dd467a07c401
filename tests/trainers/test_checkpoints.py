"""Each library saves and resumes a model that exceeds the budget, with its tied weights."""

import pytest
import torch
from harness import engine
from torch import nn
from torch.utils.data import DataLoader

import fullres
from fullres.dispatch.storage.record import State

pytestmark = pytest.mark.slow
WIDTH, DEPTH = 512, 36  # Each layer has 1 MiB.


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)])
        self.layers[-1].weight = self.layers[0].weight

    def forward(self, x):
        return self.layers(x)


def step(model, optimizer, device):
    optimizer.zero_grad()
    model(torch.ones(2, WIDTH, device=device)).square().mean().backward()
    optimizer.step()


def with_safetensors(folder, device):
    from safetensors.torch import load_model, save_model

    model, resumed = Tied().to(device), Tied().to(device)
    save_model(model, str(folder / "model.safetensors"))
    load_model(resumed, folder / "model.safetensors")
    return model, resumed


def with_accelerate(folder, device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def prepared():
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, model = Accelerator(cpu=device == "cpu"), Tied()
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    accelerator, model, optimizer = prepared()
    step(model, optimizer, device)
    accelerator.save_state(folder)
    accelerator, resumed, resumed_optimizer = prepared()
    accelerator.load_state(folder)
    step(model, optimizer, device)
    step(resumed, resumed_optimizer, device)
    return model, resumed


def language_model(device):
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(vocab_size=900, n_positions=8, n_embd=256, n_layer=11, n_head=4, **drops)
    return GPT2LMHeadModel(config).to(device)


def with_transformers(folder, device):
    model = language_model(device)
    model.save_pretrained(folder, max_shard_size="10MB")
    resumed = type(model).from_pretrained(folder).to(device)
    assert resumed.lm_head.weight is resumed.transformer.wte.weight
    return model, resumed


def with_trainer(folder, device):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    def trained(name, checkpoint=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = TrainingArguments(
            folder / name, max_steps=2, save_steps=1, use_cpu=device == "cpu", report_to=[],
            disable_tqdm=True,
        )  # fmt: skip
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        trainer = Trainer(language_model(device), arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model

    return trained("straight"), trained("resumed", str(folder / "straight/checkpoint-1"))


def with_diffusers(folder, device):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(192,), layers_per_block=2).to(device)
    model.save_pretrained(folder, max_shard_size="10MB")
    return model, AutoencoderKL.from_pretrained(folder).to(device)


def with_peft(folder, device):
    from peft import LoraConfig, PeftModel, get_peft_model

    def base():
        torch.manual_seed(1)
        return Tied().to(device)

    config = LoraConfig(r=256, target_modules=r"layers\.\d+", init_lora_weights=False)
    model = get_peft_model(base(), config)
    model.save_pretrained(folder)
    return model, PeftModel.from_pretrained(base(), folder)


def with_lightning(folder, device):
    import lightning

    class Module(lightning.LightningModule, Tied):
        forward = Tied.forward

        def training_step(self, x):
            return self(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def trained(steps, checkpoint=None):
        torch.manual_seed(int(checkpoint is None))
        trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=steps, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(model := Module(), DataLoader(torch.ones(2, WIDTH), 2), ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / f"{steps}.ckpt")
        return model

    trained(1)
    return trained(2), trained(2, folder / "1.ckpt")


LIBRARIES = {name[5:]: value for name, value in globals().items() if name.startswith("with_")}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_checkpoint_is_whole_and_pins_nothing(library, device, tmp_path):
    with fullres.budget("32MiB", device=device) as run:
        torch.empty(1, device=device)  # A GPU gets its engine at the first op.
        storages, probe = engine().storages, engine().pool.probe
        if device == "cpu":  # Only tensors count, and not the libraries' own memory.
            probe.used = probe.peak = int
            engine().pool.measure()
        model, resumed = LIBRARIES[library](tmp_path, device)
        assert storages.virtual_bytes or library == "lightning"  # which ends on the CPU
        assert not [r for r in storages.records.values() if r.counted and r.state is State.ESCAPED]
    assert run.report().spilled_bytes
    want = {name: value.cpu() for name, value in model.state_dict().items()}
    got = {name: value.cpu() for name, value in resumed.state_dict().items()}
    torch.testing.assert_close(got, want, rtol=0, atol=1e-6 * (library in TRAINING))


TRAINING = "accelerate", "trainer", "lightning"  # Their steps may be tiled in different ways.
