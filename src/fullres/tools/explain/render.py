"""Lays an explanation out for a terminal. Our own words are ASCII, which every console has."""

import textwrap
from collections.abc import Iterator

from ...sizes import format_size
from .failure import Failure
from .wording import Advice

_WIDTH, _LABEL = 79, 11


def render(failure: Failure, place: str | None, advice: Advice) -> str:
    facts = [_row(label, value) for label, value in _figures(failure)]
    if place:
        facts.append(f"{'Where':<{_LABEL}}{place}")
    step = [_row("Why", advice.why), _row("Next", advice.step)]
    # Never wrapped, so that it can be copied.
    typed = [f"    {advice.typed}"] if advice.typed else []
    notes = [_row("Note", note) for note in advice.notes]
    parts = [[textwrap.fill(advice.headline, _WIDTH)], facts, step, typed, notes]
    text = "\n\n".join("\n".join(part) for part in parts if part)
    # Paths and quotations come from the log, which must not get to drive the terminal.
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)


def _row(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label.ljust(_LABEL),
        subsequent_indent=" " * _LABEL,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _figures(failure: Failure) -> Iterator[tuple[str, str]]:
    shape = "" if failure.shape is None else f"shape {list(failure.shape)}"
    if failure.requested is not None:
        yield "Asked for", ", ".join(filter(None, [_size(failure.requested), shape]))
    elif shape:
        yield "Asked for", shape
    on_device = failure.kind.value.memory == "device"
    is_pool = failure.cap == failure.capacity
    rows = [
        ("Held", failure.held, " in tensors" if on_device else " resident"),
        ("Idle", failure.idle, " reserved but unused"),
        ("Elsewhere", failure.outside or None, " in other processes, libraries and the driver"),
        ("Free", failure.free, ""),
        ("Limit", failure.cap, " for this process"),
        ("Capacity", None if is_pool else failure.capacity, ""),
    ]
    for label, count, words in rows:
        if count is not None:
            yield label, _size(count) + words


def _size(count: int) -> str:
    # A nonsense shape can be too large for a float.
    return "over 1024 EiB" if count >> 70 else format_size(count)
