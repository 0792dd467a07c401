"""Checks where a report is to be saved, and saves it without losing an earlier one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import UsageError


def is_page(path: Path) -> bool:
    ending = path.suffix.lower()
    if ending not in (".html", ".htm", ".json"):
        raise UsageError(f"The report's name must end in .html or .json, and {path} does not.")
    return ending != ".json"


def checked(name: str) -> Path:
    """Return the report's path if it can be written, so that a bad one fails before the run.

    The path is absolute, since the program may change its working folder.
    """
    path = Path(os.path.abspath(os.path.expanduser(name)))
    is_page(Path(name))
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise _unwritable(path, "it is read-only")
    with _drafting(path) as draft:
        draft.touch(exist_ok=False)
    return path


def write(path: Path, text: str) -> None:
    """Write a draft beside `path` and rename it, so that a failure leaves the old file whole."""
    path = Path(os.path.realpath(path.expanduser()))
    with _drafting(path) as draft:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        draft.replace(path)


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Yield the path of a draft beside `path`, and remove it afterwards. Errors name `path`."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")  # ranks share folders
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise _unwritable(path, _cause(error)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _cause(error: OSError) -> str:
    if isinstance(error, (FileExistsError, NotADirectoryError)):
        return "a file stands where its folder should be"
    return str(error.strerror).lower()


def _unwritable(path: Path, cause: str) -> UsageError:
    return UsageError(f"Cannot write the report {path}: {cause}. Name another file.")
