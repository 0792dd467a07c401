"""Errors with no template of their own. They are explained only if the log has nothing better."""

import re

from ..failure import Failure, Kind, Weight
from .registry import Hit, message

# A lack of memory raises none of these. Of any other error, the log does not settle it.
_BUG_CLASSES = ("ModuleNotFound", "FileNotFound", "Name", "Syntax", "Indentation")
_BUG_MESSAGES = "|".join(
    words.replace(" ", r"\s+")
    for words in (
        "mat1 and mat2 shapes cannot be multiplied",
        "The size of tensor a",
        "Sizes of tensors must match",
        "Given groups=",
        "Expected all tensors to be on the same device",
        r"Error\(s\) in loading state_dict",
    )
)
_NO_BUG_CLASS = "".join(f"(?<!{name}Error)" for name in _BUG_CLASSES)


@message(
    *(f"{name}Error:" for name in _BUG_CLASSES), rf"Error:\s*(?:{_BUG_MESSAGES})", by_line=True
)
def _bug(hit: Hit) -> Failure:
    return Failure(Kind.BUG, Weight.BUG, hit.framework(), detail=_quote(hit))


@message(
    rf"(?:Error|Exception)(?<=[a-zA-Z]....[rn]){_NO_BUG_CLASS}(?: \(see above for traceback\))?:"
    rf"(?!\s*(?:CUDA\s*out|{_BUG_MESSAGES}))",
    r"KeyboardInterrupt",
    r"Segmentation fault",
    r"Aborted \(core dumped\)",
    by_line=True,
)
def _other_error(hit: Hit) -> Failure:
    return Failure(Kind.OTHER_ERROR, Weight.OTHER_ERROR, hit.framework(), detail=_quote(hit))


def _quote(hit: Hit) -> str:
    """Returns the error's line, from the start of its class's name."""
    before, after = hit.readable(160)
    name = re.split(r"[\W_]", before[-60:])[-1]
    return (name + after)[:160].partition("\n")[0].strip()
