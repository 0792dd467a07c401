"""Decodes with Stable Diffusion's VAE, and upscales, on the whole image at any size.

    pip install diffusers spandrel psutil
    fullres run examples/decode_and_upscale.py latents.pt result.png
    fullres run examples/decode_and_upscale.py photo.jpg result.png --upscaler RealESRGAN_x4plus.pth

The source is a picture, which the VAE encodes first, or what a pipeline returned with
output_type="latent", saved by torch.save. This is ordinary diffusers and spandrel code.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from meter import Meter
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

STRIDE = 8  # pixels to a latent


def read(path: Path) -> Tensor:
    """Returns a batch of one picture, from 0 to 1."""
    with Image.open(path) as image:
        pixels = torch.from_numpy(np.array(image.convert("RGB")))
    return pixels.permute(2, 0, 1)[None].contiguous() / 255


def as_bytes(image: Tensor) -> np.ndarray:
    return (image[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()


def encode(vae: AutoencoderKL, image: Tensor) -> Tensor:
    height, width = image.shape[2:]
    image = functional.pad(image, (0, -width % STRIDE, 0, -height % STRIDE), "replicate")
    return vae.encode(2 * image - 1).latent_dist.mode() * vae.config.scaling_factor


def decode(vae: AutoencoderKL, latents: Tensor) -> Tensor:
    return vae.decode(latents / vae.config.scaling_factor).sample / 2 + 0.5


def load_upscaler(weights: str) -> nn.Module:
    import spandrel

    if weights == "random":
        return spandrel.architectures.ESRGAN.ESRGAN().eval()  # Real-ESRGAN's network, x4
    return spandrel.ModelLoader().load_from_file(weights).eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a picture, or latents (.pt)")
    parser.add_argument("result", type=Path, help="the picture to write")
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse", help="name, folder or 'none'")
    parser.add_argument("--upscaler", metavar="FILE", help="weights for spandrel, or 'random'")
    parser.add_argument("--tiling", action="store_true", help="use enable_tiling(), to compare")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    is_latent = args.source.suffix == ".pt"
    if not args.source.is_file():
        parser.error(f"{args.source} is not a file")
    if args.result.suffix.lower() not in Image.registered_extensions():
        parser.error(f"{args.result} must end like a picture, such as .png")
    if not args.result.parent.is_dir():
        parser.error(f"{args.result.parent} is not a folder")
    if args.vae == "none" and (is_latent or not args.upscaler):
        parser.error("--vae none needs a picture and --upscaler")

    meter = Meter()
    torch.manual_seed(0)
    upscaler = args.upscaler and load_upscaler(args.upscaler).to(args.device)
    source = torch.load(args.source, "cpu").float() if is_latent else read(args.source)
    image = source.to(args.device)
    if args.vae != "none":
        vae = AutoencoderKL.from_pretrained(args.vae).to(args.device)
        latents = image if is_latent else encode(vae, image)
        if args.tiling:
            vae.enable_tiling()
        image = decode(vae, latents)
        if not is_latent:
            image = image[..., : source.shape[2], : source.shape[3]]
    if upscaler:
        image = upscaler(image.clamp(0, 1))
    Image.fromarray(as_bytes(image)).save(args.result)
    meter.lap(f"wrote {image.shape[3]}x{image.shape[2]} pixels")
    meter.finish()


if __name__ == "__main__":
    main()
