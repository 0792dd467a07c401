"""Declares the arguments of `fullres.budget` as options of a subcommand."""

import argparse
from typing import Any

from ..memory.tiers.spill_dir import SpillDir
from ..sizes import parse_size

_OPTIONS = {
    "budget": (
        "SIZE",
        "auto",
        "4GiB, 1.5g, a share of the device (80%%), or auto: what is free now (the default)",
    ),
    "device": (None, None, "cpu, cuda or cuda:N (default: where the large work runs)"),
    "spill_dir": (
        "FOLDER",
        None,
        "where tensors go when memory is full (default: your cache folder)",
    ),
    "host_limit": (
        "SIZE",
        "auto",
        "a cap on what spills from a GPU into host memory (default: auto)",
    ),
    "disk_limit": ("SIZE", "auto", "a cap on what spills onto disk (default: auto)"),
    "tile": ("SIZE", None, "force tiles of about this size, even on work that would fit"),
}


def add_arguments(parser: argparse.ArgumentParser, **reworded: str | None) -> None:
    """Add the options. `reworded` gives one another help text, or with None leaves it out."""
    group = parser.add_argument_group("budget")
    for name, (metavar, default, usual) in _OPTIONS.items():
        if (text := reworded.get(name, usual)) is None:
            parser.set_defaults(**{name: default})
        else:
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, default=default, metavar=metavar, help=text)


def checked(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `fullres.budget`, checked without waiting for PyTorch's import."""
    parse_size(args.budget, "budget")
    parse_size(args.host_limit, "host limit", zero=True)
    if args.tile is not None:
        parse_size(args.tile, "tile", relative=False)
    SpillDir(args.spill_dir, parse_size(args.disk_limit, "disk limit", zero=True))
    names = ("device", "spill_dir", "host_limit", "disk_limit", "tile")
    return {"limit": args.budget, **{name: getattr(args, name) for name in names}}
