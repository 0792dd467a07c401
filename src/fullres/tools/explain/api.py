"""The public function and its result."""

import os
from dataclasses import asdict, dataclass, field
from typing import IO, Any

from ...errors import UsageError
from .advice import advise
from .diagnosis import diagnose
from .failure import Cause, Framework, Memory
from .read import blocks
from .render import render
from .scan import ScanResult, scan

_PASTED = "To explain pasted text, pass io.StringIO(text), or pipe it into: fullres explain -"


@dataclass(frozen=True)
class Explanation:
    """What a log says about its first fatal failure. Print it to read it.

    A fact that the log does not give is None. `certain` is False where the log does not settle
    whether memory ran out. `command` is the `fullres run` line to try, where one would help.
    """

    framework: Framework | None
    memory: Memory | None
    requested_bytes: int | None
    capacity_bytes: int | None
    shape: tuple[int, ...] | None
    cause: Cause
    certain: bool
    command: str | None
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text

    def to_json(self) -> dict[str, Any]:
        """Returns the fields and the readable text, as plain data for `json.dumps`."""
        fields = asdict(self)
        fields["shape"] = None if self.shape is None else list(self.shape)
        fields["text"] = fields.pop("_text")
        return {"format": 1, **fields}


def explain(log: str | os.PathLike[str] | IO[bytes] | IO[str]) -> Explanation:
    """Says what ran out in a log, the likely cause, and the next step.

    `log` is a path or an open stream, binary or text. A string is always a path: pass pasted text
    as `io.StringIO(text)`. A stream is left open, and may not be read to its end.

    Raises `UsageError` if the log cannot be read, is empty or is not text.
    """
    found = _read(log)
    failure, diagnosis = found.failure, diagnose(found.failure)
    advice = advise(found, diagnosis)
    return Explanation(
        framework=failure.framework,
        memory=diagnosis.memory,
        requested_bytes=failure.requested,
        capacity_bytes=failure.capacity,
        shape=failure.shape,
        cause=diagnosis.cause,
        certain=diagnosis.certain,
        command=advice.command,
        _text=render(failure, found.site.place, advice),
    )


def _read(log: str | os.PathLike[str] | IO[bytes] | IO[str]) -> ScanResult:
    if isinstance(log, (str, os.PathLike)):
        return _read_file(os.fspath(log))
    if not hasattr(log, "read"):
        raise UsageError(f"log must be a path or a stream, not {type(log).__name__}. {_PASTED}")
    if getattr(log, "closed", False):
        raise UsageError("the log's stream is closed. Pass an open stream, or the path")
    try:
        return scan(blocks(log, "the log"))
    except UnicodeError as error:
        raise UsageError(
            "the log is not in its stream's encoding. Pass the path, or open it with 'rb'"
        ) from error
    except OSError as error:
        raise UsageError(f"cannot read the log: {error}") from error


def _read_file(path: str) -> ScanResult:
    if "\n" in path or "\0" in path:
        raise UsageError(f"log is text, not a path. {_PASTED}")
    if os.path.isdir(path):  # Windows would call this "permission denied"
        raise UsageError(f"{path} is a folder. Name the log file in it")
    try:
        with open(path, "rb") as stream:
            return scan(blocks(stream, path))
    except OSError as error:
        hint = f". {_PASTED}" if " " in path and not os.path.exists(path) else ""
        raise UsageError(f"cannot read {path[:200]}: {error.strerror}{hint}") from error
