"""Draws what `enable_tiling()` and fullres change in a picture from Stable Diffusion's VAE."""

import argparse
from pathlib import Path

import skimage.data
import torch
from matplotlib.figure import Figure

from fullres import budget

from .foundation import example

_GAIN = 10  # on the differences, to make them visible


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vae_seams", description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    script = example("decode_and_upscale")
    vae = script.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").to(args.device)
    photograph = script.read(Path(skimage.data.data_dir, "rocket.jpg"))[..., :384, 32:608]
    latents = script.encode(vae, photograph.to(args.device))

    def decoded():
        return script.decode(vae, latents)[0].clamp(0, 1).permute(1, 2, 0).cpu()

    plain = decoded()
    with budget("768MiB", device=args.device, tile="16MiB") as run:
        ours = decoded()
    print(f"fullres ran {sum(run.report().ops_tiled.values())} ops in tiles")
    vae.enable_tiling()
    figure = Figure(figsize=(8, 5.8), layout="constrained")
    columns = figure.subplots(2, 2, subplot_kw={"xticks": [], "yticks": []}).T
    sides = {"enable_tiling()": decoded(), "fullres": ours}
    for (above, below), (name, image) in zip(columns, sides.items()):
        error = (image - plain).abs()
        print(f"{name}: mean {255 * error.mean():.2g}, largest {255 * error.max():.2g} of 255")
        above.set_title(name)
        above.imshow(image)
        below.set_title(f"its difference from the untiled result, × {_GAIN}", fontsize=10)
        below.imshow((_GAIN * error).clamp(max=1))
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
