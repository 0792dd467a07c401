"""Finds the line of the user's code behind an op."""

import os
import sys
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

import torch

_FRAMEWORK = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
    "<frozen",
)


class Origin(NamedTuple):
    op: str
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else "a line of the backward pass"


@lru_cache(maxsize=4096)
def _standing(file: str) -> int:
    """2 for the user's own files, 1 for installed libraries, 0 for PyTorch and fullres."""
    return 0 if file.startswith(_FRAMEWORK) else 1 if "-packages" in file else 2


def origin_of(op: str) -> Origin:
    """The innermost frame of the user's own files, or failing that of the trainer they run."""
    frame: FrameType | None = sys._getframe(1)
    best = Origin(op, "", 0)
    while frame is not None:
        standing = _standing(frame.f_code.co_filename)
        if standing == 2 or (standing and not best.line):
            best = Origin(op, frame.f_code.co_filename, frame.f_lineno)
            if standing == 2:
                break
        frame = frame.f_back
    return best
