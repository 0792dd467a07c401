"""Declares a message that a framework prints, and reads figures out of one.

Patterns are matched against squeezed text and compiled with `re.VERBOSE`, which ignores their own
spaces. So they read like the message, and match however its lines were wrapped or joined.
A pattern should start with fixed text, which `re` searches for many times faster than a choice.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from ..failure import Failure, Framework
from ..normalise import Passage

SIZE = r"(\d{1,20} (?:[.,]\d{0,6})? (?:[KMGTPE]i?B? | kB | bytes | B))"
SHAPE = r"((?:\d{1,19},){0,32} \d{0,19})"
DTYPE = r"((?:b?float|q?u?int|complex) (?:128|64|32|16|8) | float | double | half | bool | object)"
_BEFORE, _AFTER = 16_000, 2_000

# Ordered: JAX builds on TensorFlow's sources, and PyTorch trainers load TensorFlow for TensorBoard.
_SIGNS: dict[Framework, tuple[str, ...]] = {
    "jax": ("jaxlib", "jax.errors", "/jax/", "\\jax\\", "external/xla/", "external/tsl/"),
    "pytorch": ("/torch/", "\\torch\\", "torch.", "torch_xla", "PyTorch", "aten/src", "TORCH_"),
    "tensorflow": ("tensorflow", "/job:", "[Op:", "external/local_"),
}


@dataclass(frozen=True)
class Hit:
    """A match, which starts at `position` in the passage's squeezed text."""

    match: re.Match[str]
    passage: Passage
    position: int

    def before(self, length: int = _BEFORE) -> str:
        return self.passage.squeezed[max(0, self.position - length) : self.position]

    def onward(self) -> str:
        """Returns the text from the match to its next repeat, which may be another rank's."""
        end = self.position + _AFTER
        if repeat := self.match.re.search(self.passage.squeezed, self.match.end(), end):
            end = repeat.start()
        return self.passage.squeezed[self.position : end]

    def readable(self, length: int) -> tuple[str, str]:
        """Returns the text before the match and from it on, with its white space."""
        return self.passage.split_lines(self.position, length)

    def framework(self) -> Framework | None:
        """Guesses the framework from the surrounding text, for messages that several print."""
        return framework_in(self.before() + self.onward())


def framework_in(text: str) -> Framework | None:
    return next((name for name in _SIGNS if any(sign in text for sign in _SIGNS[name])), None)


Reader = Callable[[Hit], Failure]


@dataclass(frozen=True)
class Template:
    pattern: re.Pattern[str]
    read: Reader
    by_line: bool
    generic: bool  # reads lower case, and gives way to any other template for the same message


TEMPLATES: list[Template] = []


def message(
    *patterns: str, by_line: bool = False, generic: bool = False
) -> Callable[[Reader], Reader]:
    """Registers a reader. `by_line` keeps white space, for words too short to trust without it."""

    def register(read: Reader) -> Reader:
        flags = re.MULTILINE if by_line else re.VERBOSE
        TEMPLATES.extend(Template(re.compile(p, flags), read, by_line, generic) for p in patterns)
        return read

    return register


def fixed(failure: Failure, *patterns: str, by_line: bool = False) -> None:
    """Registers messages that carry no figures."""
    message(*patterns, by_line=by_line)(lambda hit: failure)


def to_bytes(size: str) -> int:
    """Reads a size. Every framework means powers of 1024, even where it prints GB or kB."""
    number = size.rstrip("KMGTPEkmgpiBbytes")
    power = "KMGTPE".find(size[len(number)].upper()) + 1
    if number.isdigit():
        return int(number) * 1024**power
    return int(float(number.replace(",", ".")) * 1024**power)


def size_in(text: str, *patterns: str) -> int | None:
    """Returns the size caught by the first pattern that matches."""
    for pattern in patterns:
        if found := re.search(pattern, text, re.VERBOSE):
            return to_bytes(found[1])
    return None


def to_shape(numbers: str) -> tuple[int, ...]:
    return tuple(int(number) for number in numbers.split(",") if number)


def array_bytes(shape: tuple[int, ...], dtype: str) -> int | None:
    """Returns the size of an array, or None if its type's name does not give the width."""
    named = {"bool": 1, "half": 2, "float": 4, "double": 8, "object": 8}
    if dtype in named:
        return math.prod(shape) * named[dtype]
    if bits := re.fullmatch(r"(?:b?float|q?u?int|complex)(\d+)", dtype):
        return math.prod(shape) * int(bits[1]) // 8
    return None
