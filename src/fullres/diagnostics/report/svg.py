"""Draws memory over time as SVG."""

from collections.abc import Sequence
from math import ceil, floor, log10

from ...sizes import KIB, format_size
from .schema import ReportFields
from .text import format_seconds

_WIDTH, _HEIGHT = 880, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 868, 12, 244
_STRIPS = 60  # each with its readings as a tooltip


def memory_chart(report: ReportFields) -> str:
    """Return the chart of `report.timeline`, which must not be empty."""
    samples = report.timeline
    highest = max(max(s.used_bytes, s.plain_bytes, s.spilled_bytes) for s in samples)
    shows_budget = report.budget_bytes <= 8 * highest  # else it would flatten all the rest
    highest = max(highest, report.budget_bytes if shows_budget else 0, KIB)
    rise, ceiling = 1 << (highest // 6).bit_length(), 1.05 * highest
    end = max(report.seconds, samples[-1].seconds, 0.001)

    def x(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * seconds / end

    def y(nbytes: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * nbytes / ceiling

    def curve(name: str, sizes: Sequence[int], filled: bool) -> str:
        path = " ".join(f"{x(s.seconds):.1f},{y(size):.1f}" for s, size in zip(samples, sizes))
        path += f" {_RIGHT},{y(sizes[-1]):.1f}"
        base = f"{_RIGHT},{_BOTTOM} {x(samples[0].seconds):.1f},{_BOTTOM}"
        area = f'<polygon class="fr-area fr-{name}" points="{path} {base}"/>' if filled else ""
        return f'{area}<polyline class="fr-curve fr-{name}" points="{path}"/>'

    parts = []
    for i in range(int(ceiling / rise) + 1):
        level, label = y(i * rise), format_size(i * rise) if i else "0"
        parts.append(f'<path class="fr-rule" d="M{_LEFT} {level:.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{level + 4:.1f}" text-anchor="end">{label}</text>')
    scales = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))
    word, scale = next((pair for pair in scales if end >= 3 * pair[1]), scales[-1])
    stride = _round_step(end / scale / 8)
    for i in range(int(0.98 * end / scale / stride) + 1):
        parts.append(
            f'<text x="{x(i * stride * scale):.1f}" y="{_BOTTOM + 20}" text-anchor="middle">'
            f"{i * stride:g} {word}</text>"
        )
    parts.append(curve("plain", [s.plain_bytes for s in samples], filled=True))
    if report.spilled_bytes:
        parts.append(curve("spilled", [s.spilled_bytes for s in samples], filled=False))
    parts.append(curve("used", [s.used_bytes for s in samples], filled=True))
    label, level = f"budget {format_size(report.budget_bytes)}", y(report.budget_bytes)
    if shows_budget:
        parts.append(f'<path class="fr-limit" d="M{_LEFT} {level:.1f}H{_RIGHT}"/>')
    else:
        label, level = f"{label}, far above", _TOP
    level += 16 if level < _TOP + 14 else -7
    parts.append(f'<text class="fr-label" x="{_LEFT + 6}" y="{level:.1f}">{label}</text>')
    count = ceil(len(samples) / _STRIPS)
    for first in range(0, len(samples), count):
        group, after = samples[first : first + count], first + count
        left, right = x(group[0].seconds), x(samples[after].seconds if samples[after:] else end)
        parts.append(
            f'<rect class="fr-strip" x="{left:.1f}" y="{_TOP}" width="{max(0, right - left):.1f}" '
            f'height="{_BOTTOM - _TOP}"><title>{format_seconds(group[0].seconds)}: '
            f"{format_size(max(s.used_bytes for s in group))} in use, "
            f"{format_size(max(s.plain_bytes for s in group))} without fullres, "
            f"{format_size(max(s.spilled_bytes for s in group))} spilled</title></rect>"
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Memory over time">'
        f"{''.join(parts)}</svg>"
    )


def _round_step(least: float) -> float:
    power = 10.0 ** floor(log10(least))
    return next(power * n for n in (1, 2, 5, 10, 20) if power * n >= least)
