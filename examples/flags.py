"""Command-line flags that the examples have in common."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def parser_for(docstring: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="keeps checkpoints and generated data; needed with your own data",
    )
    return parser


def add_pretrained(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pretrained", action=argparse.BooleanOptionalAction, help="default: with --data"
    )


def pretrained(args: argparse.Namespace) -> bool:
    return bool(args.data) if args.pretrained is None else args.pretrained


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_source(parser: argparse.ArgumentParser, repository: str, landmark: str) -> None:
    """Add the flag for a tool that PyPI lacks. Its folder is known by the file `landmark`."""

    def folder(text: str) -> Path:
        if not Path(text, landmark).is_file():
            raise argparse.ArgumentTypeError(f"{text} has no {landmark}, as {repository} has")
        return Path(text).resolve()

    parser.add_argument(
        "--source", type=folder, required=True, metavar="FOLDER", help=f"your copy of {repository}"
    )


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[x×](\d+)", text)
    if not match or min(map(int, match.groups())) < 64:
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, from 64x64 up")
    return int(match[1]), int(match[2])


@contextmanager
def output_folder(chosen: Path | None, *, own_data: bool) -> Iterator[Path]:
    """A run on generated data leaves nothing behind unless asked. A real run must be kept."""
    if chosen is not None:
        try:
            chosen.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(f"--output {chosen} cannot be a folder: {error.strerror}.") from None
        yield chosen
    elif own_data:
        raise SystemExit("Add --output FOLDER, so that the trained weights are kept.")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Path(folder)
