"""Warnings that point at the user's line."""

import warnings
from typing import Literal, NamedTuple

from .source_location import SourceLocation, locate_op


class Notice(NamedTuple):
    """A problem of the user's program that a budget would hide. The report lists these too."""

    kind: Literal["growth", "unused graphs", "over budget", "on the CPU", "libraries"]
    origin: SourceLocation
    message: str

    def warn(self) -> None:
        _warn_at(self.origin, self.message)


class WarnOnce:
    """A warning that is given once in a budget."""

    def __init__(self, message: str) -> None:
        self._message, self._given = message, False

    def give(self) -> None:
        if not self._given:
            self._given = True
            _warn_at(locate_op(""), self._message)


def _warn_at(origin: SourceLocation, message: str) -> None:
    file = origin.file or "<backward>"
    warnings.warn_explicit(f"fullres: {message}", UserWarning, file, origin.line)
