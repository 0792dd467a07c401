"""The arguments of `fullres.budget`, as options of a subcommand."""

import argparse
from typing import Any

from ..sizes import parse_size
from ..store.folder import Folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("budget")
    group.add_argument(
        "--budget",
        default="auto",
        metavar="SIZE",
        help="4GiB, 1.5g, a share of the device (80%%), or auto: what is free now (the default)",
    )
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: where the large work runs)")
    group.add_argument(
        "--spill-dir",
        metavar="FOLDER",
        help="where tensors go when memory is full (default: your cache folder)",
    )
    group.add_argument(
        "--host-limit",
        default="auto",
        metavar="SIZE",
        help="a cap on what spills from a GPU into host memory (default: auto)",
    )
    group.add_argument(
        "--disk-limit",
        default="auto",
        metavar="SIZE",
        help="a cap on what spills onto disk (default: auto)",
    )
    group.add_argument(
        "--tile", metavar="SIZE", help="force tiles of about this size, even on work that would fit"
    )


def checked(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `fullres.budget`. It checks them too, but only after PyTorch's slow import."""
    parse_size(args.budget, "budget")
    parse_size(args.host_limit, "host limit", zero=True)
    if args.tile is not None:
        parse_size(args.tile, "tile", relative=False)
    Folder(args.spill_dir, parse_size(args.disk_limit, "disk limit", zero=True))
    names = ("device", "spill_dir", "host_limit", "disk_limit", "tile")
    return {"limit": args.budget, **{name: getattr(args, name) for name in names}}
