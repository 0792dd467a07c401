"""The guides' scripts with the real libraries. The heavy tests download pretrained weights.

With `-s` they print the differences that the guides quote.
"""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_tiled
from PIL import Image

import fullres


def compare(compute, device, limit, tile, tolerance=1e-10):
    """Returns the report of `compute` in a budget, whose results equal the plain ones."""
    want = compute()
    with fullres.budget(limit, device=device, tile=tile) as run:
        got = compute()
    for name in want:
        error = torch.cat([(a - b).flatten() for a, b in zip(got[name], want[name], strict=True)])
        difference = error.norm() / torch.stack([each.norm() for each in want[name]]).norm()
        print(f"{name} on {device}: {difference:.0e}")
        assert difference < tolerance, name
    return run.report()


def two_steps(model, loss_on, inputs, device):
    """LoRA's first factor has a gradient only from the second step on."""
    model = copy.deepcopy(model).double().to(device).train()
    inputs = [(x.double() if x.is_floating_point() else x).to(device) for x in inputs]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    for _ in range(2):
        optimizer.zero_grad()
        loss = loss_on(model, *inputs)
        loss.backward()
        optimizer.step()
    trained = [p for p in model.parameters() if p.grad is not None]
    return {
        "loss": [loss.detach().cpu()],
        "gradients": [p.grad.cpu() for p in trained],
        "weights": [p.detach().cpu() for p in trained],
    }


@pytest.fixture
def folder(tmp_path):
    """Has one labelled image of 90 x 50 pixels."""
    labels = np.zeros((50, 90), np.uint8)
    labels[10:30, 45:72] = 1
    for name, pixels in {"images/a.jpg": 200 * labels, "labels/a.png": labels}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(pixels).save(tmp_path / name)
    return tmp_path


@pytest.fixture
def run_script(example, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device", "cpu"])
        example(name).main()

    return run


def test_images_are_paired_with_their_labels(example, folder):
    read = example("labelled_images").LabelledImages
    pixels, labels = read(folder, 0)[7]
    assert (pixels.shape, labels.sum()) == ((50, 90, 3), 20 * 27)
    Image.new("L", (9, 9)).save(folder / "labels/a.png")
    with pytest.raises(SystemExit, match="size of its image"):
        read(folder, 0)[0]
    (folder / "labels/a.png").unlink()
    with pytest.raises(SystemExit, match="same name"):
        read(folder, 0)
    with pytest.raises(SystemExit, match="has no images"):
        read(folder / "labels", 0)


@pytest.mark.heavy
def test_sam_is_exact(example, device):
    sam = example("finetune_sam")
    model = sam.SamModel.from_pretrained("facebook/sam-vit-base", use_kernels=False)
    model = sam.resized(model, 128)
    inputs = sam.batch(*sam.LabelledImages(None, 128)[0], 128)
    on_gpu = device == "cuda"  # where the weights and AdamW's state are what exceeds the budget
    limit, tile = ("768MiB", None) if on_gpu else ("8GiB", "4MiB")
    report = compare(lambda: two_steps(model, sam.loss_on, inputs, device), device, limit, tile)
    assert report.spilled_bytes if on_gpu else report.ops_tiled


@pytest.mark.heavy
@pytest.mark.gpu
def test_sams_fused_attention_agrees_in_tiles(example):
    """The fused kernel has no float64. Its mask is learned, so it has a gradient too."""
    sam = example("finetune_sam")
    model = sam.SamModel.from_pretrained("facebook/sam-vit-base", use_kernels=False)
    model = sam.resized(model, 448).cuda().train()
    inputs = [x.cuda() for x in sam.batch(*sam.LabelledImages(None, 448)[0], 448)]

    def gradients():
        model.zero_grad()
        sam.loss_on(model, *inputs).backward()
        tables = [p for name, p in model.named_parameters() if "rel_pos" in name]
        return {
            "float32 gradients": [p.grad.cpu() for p in model.vision_encoder.parameters()],
            "those of the mask": [p.grad.cpu() for p in tables],
        }

    report = compare(gradients, "cuda", "2GiB", "8MiB", tolerance=1e-3)
    assert_tiled(report, "*_attention *_attention_backward")


@pytest.mark.heavy
def test_dinov2_is_exact(example, device):
    dinov2 = example("finetune_dinov2")
    backbone = dinov2.Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)
    # transformers resizes the position table in float32, whose rounding would hide a mistake.
    table = backbone.embeddings.interpolate_pos_encoding(torch.empty(1, 257, 384), 224, 224)
    backbone.embeddings.position_embeddings.data = table.detach()
    model = dinov2.adapted(backbone, 2, 8)
    pixels, labels = dinov2.LabelledImages(None, 220)[0]
    inputs = dinov2.batch(pixels, labels.clip(max=1))
    on_gpu = device == "cuda"
    limit, tile = ("256MiB", None) if on_gpu else ("2GiB", "1MiB")
    report = compare(lambda: two_steps(model, dinov2.loss_on, inputs, device), device, limit, tile)
    assert report.spilled_bytes if on_gpu else report.ops_tiled


@pytest.mark.heavy
@torch.no_grad()
def test_the_vae_is_exact(example, device):
    script = example("decode_and_upscale")
    vae = script.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").to(device).double()
    image = torch.rand(1, 3, 75, 96, dtype=torch.float64)

    def round_trip():
        return {"pixels": [script.decode(vae, script.encode(vae, image.to(device))).cpu()]}

    assert_tiled(compare(round_trip, device, "2GiB", "4MiB"), "*convolution* native_group_norm")


@pytest.mark.heavy
@torch.no_grad()
def test_the_upscaler_is_exact(example, device):
    pytest.importorskip("spandrel")
    model = example("decode_and_upscale").load_upscaler("random").to(device).double()
    image = torch.rand(1, 3, 40, 48, dtype=torch.float64)
    report = compare(lambda: {"pixels": [model(image.to(device)).cpu()]}, device, "2GiB", "1MiB")
    assert_tiled(report, "*convolution*")


@pytest.mark.heavy
def test_a_tuned_sam_loads_at_its_size(example, run_script, folder):
    sam = example("finetune_sam")
    _, boxes, _ = sam.batch(*sam.LabelledImages(folder, 0)[0], 180)
    assert boxes.tolist() == [[[90, 20, 143, 59]]]
    run_script("finetune_sam", "--data", folder, "--output", folder, "--size", 64, "--steps", 1)
    model, found = sam.SamModel.from_pretrained(folder, output_loading_info=True)
    assert model.vision_encoder.pos_embed.shape[1:3] == (4, 4)
    assert not any(found.values())


@pytest.mark.heavy
def test_dinov2s_adapters_and_head_are_saved(example, run_script, folder):
    dinov2 = example("finetune_dinov2")
    run_script("finetune_dinov2", "--data", folder, "--output", folder, "--steps", 2)
    backbone = dinov2.Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)
    fresh = dinov2.Segmenter(backbone, 2)
    untrained = fresh.head.weight.clone()
    model = dinov2.PeftModel.from_pretrained(fresh, folder)
    assert not torch.equal(model.head.weight, untrained)
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert model(torch.rand(1, 3, 50, 90)).shape == (1, 2, 50, 90)


@pytest.mark.heavy
def test_a_picture_and_latents_are_decoded(run_script, folder):
    run_script("decode_and_upscale", folder / "images/a.jpg", folder / "b.png")
    with Image.open(folder / "images/a.jpg") as before, Image.open(folder / "b.png") as after:
        assert np.abs(np.float32(before) - np.float32(after.convert("L"))).mean() < 8
    torch.save(torch.randn(1, 4, 3, 5).half(), folder / "latents.pt")
    run_script("decode_and_upscale", folder / "latents.pt", folder / "c.png")
    with Image.open(folder / "c.png") as decoded:
        assert decoded.size == (40, 24)


@pytest.mark.heavy
def test_an_upscalers_weights_load_from_a_file(run_script, folder):
    pytest.importorskip("spandrel")
    from spandrel.architectures.ESRGAN import ESRGAN

    torch.save(ESRGAN(num_filters=8, num_blocks=1).state_dict(), folder / "x4.pth")
    flags = "--vae", "none", "--upscaler", folder / "x4.pth"
    run_script("decode_and_upscale", folder / "images/a.jpg", folder / "b.png", *flags)
    with Image.open(folder / "b.png") as upscaled:
        assert upscaled.size == (360, 200)


@pytest.mark.heavy
@pytest.mark.gpu
def test_the_benchmark_tells_what_fits():
    command = [sys.executable, "-m", "benchmarks.foundation", "--workloads", "dinov2"]
    command += ["--size", "28", "--limit", "0.25", "--sides", "plain", "fullres"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "| plain | no |" in table
    assert "| fullres | yes |" in table
