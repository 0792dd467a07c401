"""Streams a log and keeps only the failure that best accounts for its end."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from .failure import Failure, Kind, Weight
from .normalise import Passage, squeeze
from .patterns.registry import TEMPLATES, Hit
from .patterns.tensorflow import BfcPool
from .traceback import ErrorSite, find_site

_BEFORE, _AFTER = 1 << 15, 1 << 13
_SAME_LINE = 200  # characters: Python prints a `raise` line, and then the error's class
# Cleaning and matching cost far more than reading, so blocks with none of these are passed over.
_CUES: tuple[str, ...]
_CUES = ("error", "alloc", "kill", "oom", "inuse", "exit", "assert", "abort", "crash", "abrupt")
_CUES += ("out of", "enough", "insufficient", "totalmemory", "total memory", "devicememorysize")
_SAME_MESSAGE = 60  # characters on either side of a template's match
_MOST_MATCHES = 100  # of a generic pattern in one block
_TOOLS = ("deeplabcut", "dannce", "object_detection", "detectron2", "nnunet")


@dataclass(frozen=True)
class ScanResult:
    failure: Failure
    site: ErrorSite = field(default_factory=ErrorSite)
    tools: tuple[str, ...] = ()
    has_ranks: bool = False
    earlier_error: str | None = None  # the log's first error, if it is not part of the failure


def scan(blocks: Iterator[str]) -> ScanResult:
    result, pool = ScanResult(Failure(Kind.NO_ERROR, Weight.NOTHING)), BfcPool()
    for passage in _passages(blocks):
        failure_at, found = len(passage.squeezed), list(_failures(passage))
        best = max(found, key=lambda each: (each[0].weight, -each[1]), default=None)
        if best and best[0].weight > result.failure.weight:
            failure, failure_at = best
            before, after = passage.split_lines(failure_at, _BEFORE)
            after = after[:_AFTER]
            nearby = squeeze(before + after).lower()
            tools = tuple(tool for tool in _TOOLS if tool in nearby)
            site, earlier = find_site(before, after), _earlier_error(found, failure_at)
            result = ScanResult(failure, site, tools, passage.has_ranks, earlier)
        pool.read(passage.squeezed, passage.span[0], failure_at)
        if result.failure.weight is Weight.FATAL:
            break
    return replace(result, failure=pool.complete(result.failure))


def _earlier_error(found: list[tuple[Failure, int]], failure_at: int) -> str | None:
    errors = [
        (position, failure.detail)
        for failure, position in found
        if failure.kind in (Kind.BUG, Kind.OTHER_ERROR) and position < failure_at - _SAME_LINE
    ]
    return min(errors, key=lambda error: error[0])[1] if errors else None


def _passages(blocks: Iterator[str]) -> Iterator[Passage]:
    before, block = "", next(blocks)
    for following in blocks:
        lower = (block + following[:_AFTER]).lower()
        # Errors gather at the end of a log, so its last full block needs no cue.
        near_end = len(following) < len(block) // 2
        if near_end or any(cue in lower for cue in _CUES):
            yield Passage.around(before, block, following[:_AFTER])
        before, block = block[-_BEFORE:], following
    yield Passage.around(before, block, "")


def _failures(passage: Passage) -> Iterator[tuple[Failure, int]]:
    """Yields the messages that start in the passage's block, and where in its squeezed text."""
    taken: list[range] = []
    lower = passage.squeezed.lower()
    for template in sorted(TEMPLATES, key=lambda each: each.generic):
        if template.by_line:
            start, end = passage.lines_span
            match = template.pattern.search(passage.lines, start)
            if match and match.start() < end:
                position = len(squeeze(passage.lines[: match.start()]))
                yield template.read(Hit(match, passage, position)), position
            continue
        start, end = passage.span
        matches = template.pattern.finditer(lower if template.generic else passage.squeezed, start)
        for match in islice(matches, _MOST_MATCHES if template.generic else None):
            if match.start() >= end:
                break
            if template.generic and any(match.start() in span for span in taken):
                continue
            failure = template.read(Hit(match, passage, match.start()))
            if not template.generic and failure.weight is not Weight.VAGUE:
                taken.append(range(match.start() - _SAME_MESSAGE, match.end() + _SAME_MESSAGE))
            yield failure, match.start()
            if failure.weight is Weight.FATAL:
                break
