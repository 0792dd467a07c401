"""Imports a format's library when a file needs it, and makes its errors name that file."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ..errors import FullresError, ImageFileError, MissingReaderError


def library(module: str, extra: str, name: object) -> Any:
    """Import the library that the file of that name needs."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OpenSlide's Python part may lack its C part.
        raise missing_reader(module, extra, name) from error


def missing_reader(module: str, extra: str, name: object) -> MissingReaderError:
    return MissingReaderError(
        f'{name} needs {module}, which is not installed. Run: pip install "fullres[{extra}]"'
    )


@contextmanager
def blaming(name: object, verb: str = "read") -> Iterator[None]:
    """Turn whatever a library raises into one error that names the file."""
    try:
        yield
    except (FullresError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise ImageFileError(f"Cannot {verb} {name}: {error.strerror}.") from error
        cause = str(error).rstrip(".") or type(error).__name__
        is_healthy = verb != "read" or isinstance(error, (NotImplementedError, MemoryError))
        hint = "" if is_healthy else " The file may be damaged or cut short."
        raise ImageFileError(f"Cannot {verb} {name}: {cause}.{hint}") from error
