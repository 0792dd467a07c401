"""From a slide in a file to a mask in a file, beside MONAI and Dask. See `docs/files.md`."""

import argparse
import importlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import tifffile
import torch
from torch import nn
from torch.nn import functional

import fullres
from fullres.sizes import GIB, MIB

from . import machine, markdown
from .networks import UNet
from .peers.windows import as_input, with_dask, with_monai

WIDTHS = 8, 16
HALO = 10  # pixels, on which one of that network's results depends
TILE = 256
CAP = 3 * GIB // 2  # on a process with a budget
IMPORTS = {"monai": ["monai.inferers"], "dask": ["dask.array", "zarr"]}


def make_slide(path, size):
    """Writes a JPEG TIFF of blurred noise, in which 64 tiles repeat."""
    import imagecodecs

    noise = functional.interpolate(torch.rand(64, 3, 32, 32), TILE, mode="bicubic")
    tiles = (noise.clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).contiguous().numpy()
    encoded = itertools.cycle([imagecodecs.jpeg8_encode(tile, 80) for tile in tiles])
    tifffile.imwrite(
        path, itertools.islice(encoded, (-(-size // TILE)) ** 2), shape=(size, size, 3),
        dtype="uint8", tile=(TILE, TILE), compression="jpeg", bigtiff=True,
    )  # fmt: skip


def make_model(device, norm=None):
    """Returns a U-Net with frozen batch norms or with `norm`, that predicts every class."""
    torch.manual_seed(0)
    model = UNet(2, 3, WIDTHS)
    sample = functional.interpolate(torch.rand(4, 3, 8, 8), 64, mode="bicubic")
    with torch.no_grad():
        for _ in range(30):
            logits = model(sample)
        model.head.bias -= logits.mean((0, 2, 3))
    for layers in [each for each in model.modules() if norm and isinstance(each, nn.Sequential)]:
        for place, layer in enumerate(layers):
            if isinstance(layer, nn.BatchNorm2d):
                layers[place] = norm(layer.num_features)
    return model.eval().to(device)


def predict(side, slide, mask, args):
    name, _, layout = side.partition(":")
    model = make_model(args.device)
    if layout:
        model.to(memory_format=torch.channels_last)
    for module in IMPORTS.get(name, []):
        importlib.import_module(module)

    def labels(x):
        with torch.no_grad():
            return model(x.to(args.device)).argmax(1)[0].byte()

    options = {"tile": (512, 512), "compression": "zlib", "compressionargs": {"level": 1}}
    clocks, spilled = _clocks(), 0
    if name == "fullres":
        with fullres.budget(args.budget, device=args.device) as run:
            fullres.imwrite(mask, labels(as_input(fullres.imread(slide).to(args.device))))
        spilled = run.report().spilled_bytes
    elif name == "monai":
        with torch.no_grad():
            logits = with_monai(model, tifffile.imread(slide), args.window, HALO, args.device)
        tifffile.imwrite(mask, logits.argmax(1)[0].byte().numpy(), **options)
    else:
        import dask.array

        pixels = dask.array.from_zarr(tifffile.imread(slide, aszarr=True))
        result = with_dask(labels, pixels, args.window, HALO, "uint8")
        tifffile.imwrite(mask, result.compute(), **options)
    return _since(clocks) | {"spilled": spilled}


class Slides(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 2

    def __getitem__(self, index):
        before = psutil.Process().memory_info().rss
        x = as_input(fullres.imread(self.path))[0].flip(-1)
        return (x - 0.5) / 0.25, (x[:1] > 0.5).float(), before


def train(slide, args):
    """Takes one step, on the first batch of a loader with two workers."""
    model = make_model(args.device).train(args.statistics)
    optimiser = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(Slides(slide), num_workers=2, persistent_workers=True)
    clocks, start = _clocks(), _anonymous()
    with fullres.budget(args.budget, device=args.device) as run:
        x, target, before = next(iter(loader))
        logits = model(x.to(args.device))
        functional.binary_cross_entropy_with_logits(
            logits[:, :1], target.to(args.device)
        ).backward()
        optimiser.step()
        del logits
    workers = [_high_water(worker.pid) for worker in psutil.Process().children()]
    report = run.report()
    moved = {"written": report.spilled_bytes, "read": report.fetched_bytes}
    return _since(clocks) | moved | {"start": start, "worker": max(workers) - int(before)}


def draw_seams(slide, picture, args):
    """Draws each side's result under instance norm, and returns its error against plain PyTorch."""
    from matplotlib.figure import Figure

    model, pixels = make_model("cpu", nn.InstanceNorm2d), tifffile.imread(slide)
    pixels = pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2]
    with torch.no_grad():
        whole = model(as_input(torch.from_numpy(pixels)))[0, 0].numpy()
        with fullres.budget(args.budget, device="cpu"):
            ours = model(as_input(fullres.imread(slide)[: len(pixels), : pixels.shape[1]]))[
                0, 0
            ].clone()
        lazy = with_dask(lambda x: model(x)[0, 0].detach(), pixels, args.window, HALO, "float32")
        sides = {
            "fullres": ours.numpy(),
            "MONAI": with_monai(model, pixels, args.window, HALO, "cpu")[0, 0].numpy(),
            "Dask": lazy.compute(),
        }
    errors = {name: float(abs(got - whole).max() / np.ptp(whole)) for name, got in sides.items()}
    figure = Figure(figsize=(9, 3.3 * len(whole) / whole.shape[1]), layout="constrained")
    for axes, (name, got) in zip(figure.subplots(1, 3), sides.items()):
        axes.imshow(got, "gray", vmin=np.quantile(whole, 0.01), vmax=np.quantile(whole, 0.99))
        axes.set_title(name)
        axes.axis("off")
    figure.savefig(picture, dpi=100)
    return errors


def _clocks():
    return time.perf_counter(), time.process_time()


def _since(clocks):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds, cpu = (now - then for now, then in zip(_clocks(), clocks))
    return {
        "seconds": seconds,
        "cpu": cpu,
        "peak": _high_water("self"),
        "files": _status("self", "RssFile"),
    }


def _status(process, name):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024


def _high_water(process):
    return _status(process, "VmHWM")


def _anonymous():
    return _status("self", "RssAnon")


def _in_a_process(argv, side, slide, mask=""):
    """Returns one side's figures. One with a budget on the CPU is killed if it passes the cap."""
    command = [sys.executable, "-m", __spec__.name, *argv, "--side", side, str(slide), str(mask)]
    cap = (
        CAP
        if side in ("fullres", "train") and "cuda" not in argv
        else psutil.virtual_memory().available
    )
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if process.memory_info().rss > cap:
                    process.kill()
            time.sleep(0.1)
        if process.returncode:
            sys.exit(
                f"{side} ended with status {process.returncode}, under a cap of {cap // MIB} MiB."
            )
        return json.loads(process.stdout.read())


def _compare(argv, args, folder):
    titles = "pixels", "side", "seconds", "CPU seconds", "CPU ns a pixel", "peak of the process"
    print(markdown.header(*titles, "spilled", "labels that differ"))
    for size in args.sizes:
        make_slide(slide := folder / "slide.tif", size)
        for side in ["fullres", *args.peers]:
            mask = folder / ("mask.ome.tif" if side == "fullres" else "peer.tif")
            result = _in_a_process(argv, side, slide, mask)
            differ = (
                ""
                if side == "fullres"
                else (tifffile.imread(mask) != tifffile.imread(folder / "mask.ome.tif")).sum()
            )
            cells = f"{size}×{size}", side, f"{result['seconds']:.1f}", f"{result['cpu']:.1f}"
            cells += f"{1e9 * result['cpu'] / size**2:.0f}", f"{result['peak'] // MIB} MiB"
            print(markdown.row(*cells, f"{result['spilled'] // MIB} MiB", str(differ)), flush=True)


def _train(argv, args, folder):
    print(
        markdown.header("pixels", "CPU seconds", "growth", "a worker's growth", "written", "read")
    )
    for size in args.sizes:
        make_slide(slide := folder / "slide.tif", size)
        result = _in_a_process(argv, "train", slide)
        growth = result["peak"] - result["files"] - result["start"]
        cells = [f"{n // MIB} MiB" for n in (growth, result["worker"])]
        cells += [f"{result[key] / GIB:.1f} GiB" for key in ("written", "read")]
        print(markdown.row(f"{size}×{size}", f"{result['cpu']:.0f}", *cells), flush=True)


def _planes(folder):
    """Writes stacks of small planes, beside tifffile with the same kind of compression."""
    print(markdown.header("shape", "CPU time over tifffile's"))
    fullres.imwrite(folder / "first.tif", torch.ones(9, 9))
    for shape in (5000, 16, 16), (2000, 64, 64), (300, 256, 256):
        values = np.random.default_rng(0).integers(0, 4096, shape, dtype="u2")
        clocks = _clocks()
        fullres.imwrite(folder / f"{shape[0]}.ome.tif", values, axes="ZYX")
        ours, clocks = _since(clocks)["cpu"], _clocks()
        tifffile.imwrite(folder / "b.ome.tif", values, compression="zlib", metadata={"axes": "ZYX"})
        print(markdown.row("×".join(map(str, shape)), f"{ours / _since(clocks)['cpu']:.2f}"))


def main(argv=None):
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["predict", "train", "seams", "planes"])
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[3200, 8192], help="even, in pixels"
    )
    peers = ["monai", "monai:channels-last", "dask", "dask:channels-last"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--window", type=int, default=512, help="of the peers, with its overlap")
    parser.add_argument("--budget", default="512MiB")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--statistics", action="store_true", help="train with batch statistics")
    parser.add_argument("--slide", type=Path, help="a real one, for the seams")
    parser.add_argument("--picture", type=Path, default="seams.jpg")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.side:
        side, slide, mask = args.side
        print(
            json.dumps(train(slide, args) if side == "train" else predict(side, slide, mask, args))
        )
        return
    print(f"{machine.describe()}.\n")
    with tempfile.TemporaryDirectory() as name:
        if args.task == "seams":
            if args.slide is None:
                make_slide(Path(name, "slide.tif"), args.sizes[0])
            for side, error in draw_seams(
                args.slide or Path(name, "slide.tif"), args.picture, args
            ).items():
                print(f"{side}: the largest error is {error:.1e} of the result's range")
        elif args.task == "planes":
            _planes(Path(name))
        else:
            (_compare if args.task == "predict" else _train)(argv, args, Path(name))


if __name__ == "__main__":
    main()
