"""Undoes what terminals, launchers and web pages do to a log."""

import html
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

_JSON_SIGNS = ("\\u001b", '\\n"', 'File \\"')
_JSON_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{4}|[nrtb"\\/])')
_JSON_LETTERS = {"n": "\n", "r": "\n", "t": " ", "b": ""}
# Copying from a terminal may turn the escape character into a visible stand-in.
_COLOUR = re.compile(
    r"[\x1b\u241b\ufffd]\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]{0,999}(?:\x07|\x1b\\)|\x1b\(B"
    r"|\^\[\[[0-9;]*[A-Za-z]|\[[0-9]{1,2}(?:;[0-9]{1,3}){0,9}m(?![a-z]*\])"
)
_BREAK_TAG = re.compile(r"<br ?/?>|</?(?:p|div|pre|li|tr)(?: [^<>]{0,200})?>")
_INLINE_TAG = re.compile(r"</?(?:span|code|b|i|em|strong|td|a)(?: [^<>]{0,200})?>")
_ENTITY = re.compile(r"&(?:[a-z]{2,6}|#[0-9]{1,6}|#x[0-9a-fA-F]{1,5});")
_PLAIN = {
    "\r\n": "\n",
    "\r": "\n",
    "\u00a0": " ",
    "\u2502": " ",  # the frame of a rich traceback
    "\u200b": "",
    "\u00ad": "",
    "**": "",
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
}
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|STDERR|stderr|stdout)"
# These go wherever they stand, since joining lines moves them into the middle of one.
_STAMP = re.compile(rf"20\d\d[-/]\d\d[-/]\d\d[T _]{_CLOCK}")
_RANK = re.compile(r"\[(?:rank|default) ?\d+\]:?")
_PREFIX = re.compile(
    rf"""\n(?:[ \t]*(?:
        \[\]:? | :(?=[ ][IWEF][ ]) | [-|](?=[ ])     # what a removed stamp leaves
      | \[[^\[\]\n]{{0,30}}{_CLOCK}[^\[\]\n]{{0,60}}\]:?
      | [A-Z][a-z]{{2}}[ ]+\d+[ ]{_CLOCK}[ ]\S+[ ]\S+:   # syslog
      | (?:\d\d/\d\d[ ])?{_CLOCK}
      | \[{_LEVEL}\]:? | {_LEVEL}(?::|(?=[ ]))
      | \[[ ]*\d+\.\d+\]                             # dmesg
      | \[\d+(?:,\d+)?\](?:<std(?:out|err)>)?:       # mpirun
      | (?:rank[ ]?)?\d+:(?=[ ])                     # srun --label
      | \d+\.\d+s[ \t]+\d+(?=[ \t])                  # Kaggle
      | \(\w+[ ]pid=\d+[^()\n]{{0,40}}\)             # Ray
      | [\w.-]{{1,60}}[ ]+\|(?=[ ])                  # docker compose
      | [>\#]                                        # a quotation or a comment
    )){{1,12}}""",
    re.VERBOSE,
)


def clean(text: str) -> str:
    """Returns the lines as the program printed them, as far as that can be known."""
    # Notebooks and container logs are JSON. Elsewhere a backslash is part of a Windows path.
    if any(sign in text for sign in _JSON_SIGNS):
        text = _JSON_ESCAPE.sub(_unescape, text)
    text = _COLOUR.sub("", text)
    text = _INLINE_TAG.sub("", _BREAK_TAG.sub("\n", text))
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    for fancy, plain in _PLAIN.items():
        text = text.replace(fancy, plain)
    text = _RANK.sub("", _STAMP.sub("", text))
    return _PREFIX.sub("\n", "\n" + text)[1:]


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if code[0] == "u" else _JSON_LETTERS.get(code, code)


def squeeze(text: str) -> str:
    """Drops all white space, so that wrapped lines and joined lines read the same.

    Undecodable bytes go too. In a Windows code page they may be no-break spaces or curly quotes.
    """
    return "".join(text.replace("\ufffd", "").split())


@dataclass(frozen=True)
class Passage:
    """A block of the log with some text on either side. Its messages start in the block."""

    lines: str
    lines_span: tuple[int, int]
    squeezed: str
    span: tuple[int, int]
    has_ranks: bool

    @classmethod
    def around(cls, before: str, block: str, after: str) -> "Passage":
        lines = [clean(part) for part in (before, block, after)]
        squeezed = [squeeze(part) for part in lines]
        return cls(
            lines="".join(lines),
            lines_span=(len(lines[0]), len(lines[0]) + len(lines[1])),
            squeezed="".join(squeezed),
            span=(len(squeezed[0]), len(squeezed[0]) + len(squeezed[1])),
            has_ranks=bool(_RANK.search(block)),
        )

    @cached_property
    def _word_starts(self) -> tuple[list[int], list[int]]:
        """Returns where each word starts in the squeezed text, and in the lines."""
        spans = [word.span() for word in re.finditer(r"[^\s\ufffd]+", self.lines)]
        lengths = accumulate((end - start for start, end in spans), initial=0)
        return list(lengths), [*(start for start, _ in spans), len(self.lines)]

    def split_lines(self, position: int, length: int) -> tuple[str, str]:
        """Returns the readable text before and after a position in the squeezed text."""
        squeezed, readable = self._word_starts
        word = bisect_right(squeezed, position) - 1
        cut = readable[word] + position - squeezed[word]
        return self.lines[max(0, cut - length) : cut], self.lines[cut : cut + length]
