"""Failed allocations of any library. Which memory, and how much, is read from the message's words.

The answer is certain only if the failure was raised, and its own line names one kind of memory.
"""

import re

from ..failure import Failure, Kind, Weight
from ..traceback import innermost_package
from .registry import Hit, framework_in, message, to_bytes

_CLASS = r"(?:Error|Exception|Fail|\.error|what\(\))"
_RAISED = re.compile(rf"{_CLASS}(?::|\s*$)|terminate called|panicked|[Ff]atal")
_START = re.compile(rf"[\w.]*{_CLASS}(?::|\s*$)")
_FRAME = re.compile(r'File "[^"]*", line \d+')
_GOES_ON = re.compile(r"(?i)not a failure|skipping tactic|retrying|falling back")
_HOST = re.compile(
    r"(?<![a-z/])(?:host(?! ?(?:to|->|=))|cpu(?!\s?to\b)|heap|system memory|pinned|page-?locked)"
    r"|(?<!gpu )(?<!video )\bram\b(?! ?[:=])|hostalloc|allochost"
)
_PINNED = re.compile(r"pinned|page-?locked|hostalloc|allochost|on host\b")
_DEVICE = re.compile(
    r"gpu|cuda|cupy|\b(?:v|video )ram|video mem|device(?!\W{0,3}(?:cpu|$))|cumem|\bhip[ _me]"
    r"|\brmm|\bhbm|opencl|mem_object|vulkan|\bmetal\b|\bmtl|\btrt\b|\bdml|directml|dxgi"
)
_USUALLY_HOST = re.compile(
    r"(?<!of)memoryerror|bad.alloc|\b(?:re|c|m)alloc|errno 12|\(-4:|dfti|openblas|vector of size"
)
_LACKS = "not enough", "insufficient", "no available"
_SIZE = r"(\d[\d,]*(?:\.\d*)?)(?:[ -]?([kmgtp])(?:i?[bo])?\b|[ -]?(?:bytes?|b)\b)"
_COUNT = r"(?<![\w.])(\d[\d,]{3,25})()(?![\d.]\d|[,x]| ?(?:elements|items))"
# A request follows its verb. What is free, or allocated already, follows other words.
_NOT_ASKED = r"(?:(?!free|avail|total|limit|used|allocated|so far|\.[ch]\w*:)[^\n]){0,50}?"
_FREE = re.compile(r"(?:free|available) memory[a-z :\[]{0,12}\d[\d.,]*")
_REQUESTS = [
    re.compile(rf"(?:alloc(?!ated)|request|requir|need|size){_NOT_ASKED}(?<![\w.]){_SIZE}"),
    re.compile(rf"(?:size|bytes|requested memory)\W{{1,3}}{_COUNT}"),
    re.compile(rf"(?<![\w.]){_SIZE}\W{{0,3}}(?:requested|required|needed|could not)"),
]


@message(
    r"out _? of _? (?:(?:gpu|cpu|host|device|video|system) _?)? memory",
    *(rf"{lack} [a-z]{{0,10}}? (?:memory | v?ram)" for lack in _LACKS),
    *(rf"{lead} (?:cuda|hip)? m?alloc" for lead in ("failed to", "unable to", "not", "n't")),
    r"alloc (?: (?:ation|ator)? error | (?!ated) [\w().,]{0,40}? fail)",
    r"memory (?:error | exhausted)",
    r"bad _? alloc",
    r"not be allocated",
    r"resource exhausted error",
    r"maximum allowed buffer",
    generic=True,
)
def _failed_allocation(hit: Hit) -> Failure:
    before, after = hit.readable(2000)
    source = _FRAME.split(before)[-1][-400:]
    lead, _, start = source.rpartition("\n")
    after = _FRAME.split(after[:700])[0]
    end = after.partition("\n")[0]
    raised = bool(_RAISED.search(start + end))
    if opening := _START.search(start + end[:40]):
        lead, start = "", start[opening.start() :]  # what comes before it is the user's source
    own = start + (after if end.rstrip().endswith(":") else end)
    near = f"{lead[-120:]}\n{start}{after}".lower()
    package = innermost_package(before)
    framework = framework_in(f"/{package}/ {own}")
    if not raised and _GOES_ON.search(own):
        return Failure(Kind.WARNING_ONLY, Weight.HARMLESS, framework)
    kind = _place(own.lower())
    guessed = kind is None
    if kind is None and _USUALLY_HOST.search(own.lower()) and not _DEVICE.search(near):
        kind, guessed = Kind.HOST_FULL, bool(_DEVICE.search(f"{package} {source}".lower()))
    provider = re.findall(r"(\w+)ExecutionProvider", before)[:1]  # ONNX Runtime's first choice
    kind = kind or _place(f"{near} {package} {provider}".lower()) or Kind.UNREAD_MEMORY_ERROR
    if kind is Kind.HOST_FULL and (framework is None or "MemoryError" in own):
        kind, framework = Kind.ARRAY_TOO_LARGE, "python"
    return Failure(
        kind,
        Weight.VAGUE if not raised else Weight.SYMPTOM if guessed else Weight.RAISED,
        framework,
        requested=_request(own.lower()) or _request(near[len(lead[-120:]) :]),
        guessed=guessed or not raised,
        remark="Java has a limit of its own: raise -Xmx." if "Java heap" in own else None,
    )


def _place(words: str) -> Kind | None:
    """Returns the kind of memory that the words name, or None if they name none or both."""
    on_host, on_device = _HOST.search(words), _DEVICE.search(words)
    if on_host and on_device:
        return Kind.PINNING_FAILED if _PINNED.search(words) else None
    return Kind.HOST_FULL if on_host else Kind.DEVICE_FULL if on_device else None


def _request(words: str) -> int | None:
    words = _FREE.sub("free", words)
    found = next(filter(None, (pattern.search(words) for pattern in _REQUESTS)), None)
    return to_bytes(found[1].replace(",", "")[:30] + (found[2] or "b")) if found else None
