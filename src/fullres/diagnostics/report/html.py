"""Renders a report as HTML without scripts. All that it holds goes through `_tag` as text."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from ...sizes import format_size
from .schema import ReportFields, TiledOp
from .svg import memory_chart
from .text import (
    describe_bottleneck,
    describe_input,
    describe_offer,
    describe_spill_peaks,
    format_seconds,
    recomputed_bytes,
    was_short,
)

_LINES, _OPS = 8, 4  # shown before the rest is folded away
_TITLES = {
    "over budget": "Over the budget",
    "growth": "Memory grows from step to step",
    "unused graphs": "Graphs that go unused",
    "on the CPU": "The GPU waits for the CPU",
    "libraries": "PyTorch is loaded beside TensorFlow",
}


class _Markup(str):
    """A string that is already HTML. Any other string is text, and gets escaped."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    """Return an element with escaped content. "p.note" is a `p` with the class "fr-note"."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(f"fr-{each}" for each in classes)
    listed = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, _Markup) else escape(child) for child in children)
    return _Markup(f"<{name}{listed}>{inner}</{name}>")


def document(report: ReportFields) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"{_tag('title', f'fullres: {report.program}' if report.program else 'fullres report')}"
        f'</head><body class="fr-page">{fragment(report)}</body></html>\n'
    )


def fragment(report: ReportFields) -> str:
    """Return the page's body, which a notebook can show too.

    Its styles reach nothing else, and a `$` in it is not taken for mathematics.
    """
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    sections = [
        _header(report), *_alerts(report), _figures(report), _memory(report),
        _tag("div.pair", _time(report), _larger_budgets(report)), _tiled(report), _whole(report),
    ]  # fmt: skip
    return (
        f'<style>{style}</style><div class="fr-report tex2jax_ignore mathjax_ignore">'
        f"{''.join(sections)}</div>"
    ).encode(errors="backslashreplace").decode()  # fmt: skip


def _header(report: ReportFields) -> str:
    passes = report.backward_passes
    facts = [
        report.program, report.device, format_seconds(report.seconds),
        f"{passes:,} backward pass{'' if passes == 1 else 'es'}",
        report.torch_version and f"PyTorch {report.torch_version}",
    ]  # fmt: skip
    peak, budget = format_size(report.peak_bytes), format_size(report.budget_bytes)
    title = f"Peak {peak} of a {budget} budget"
    if report.device == "none":
        title = "No work reached a device"
    return _tag(
        "header",
        _tag("p.brand", "fullres report"),
        _tag("h1", title),
        _tag("p.note", " · ".join(fact for fact in facts if fact)),
    )


def _alerts(report: ReportFields) -> list[str]:
    alerts: list[str] = []
    if report.failure:
        heading = _tag("strong", "The run did not finish")
        alerts.append(_tag("div.alert.failure", heading, _tag("p", report.failure)))
    for warning in report.warnings:
        heading = _tag("strong", _TITLES.get(warning.kind, warning.kind))
        code = _tag("code", warning.code) if warning.code else ""
        alerts.append(_tag("div.alert", heading, _tag("p", warning.message), code))
    return alerts


def _figures(report: ReportFields) -> str:
    def figure(label: str, value: str, *notes: str) -> str:
        lines = [_tag("p.note", note) for note in notes]
        return _tag("div.figure", _tag("p.note", label), _tag("p.value", value), *lines)

    share = report.plain_peak_bytes / max(1, report.budget_bytes)
    plain = f"{share:.1f} times the budget" if share >= 1 else f"{share:.0%} of the budget"
    largest = figure("Largest input", "None seen", "no convolution or large linear layer ran")
    if found := report.largest_input:
        shape, _, rest = describe_input(found).partition(" ")
        largest = figure("Largest input", shape.replace("x", "×"), f"{rest}, {_short(found.where)}")
    held = figure("Plain PyTorch would hold", format_size(report.plain_peak_bytes), plain)
    strategies = []
    if report.kept_bytes is not None and was_short(report):
        strategies.append(figure("Kept", format_size(report.kept_bytes), "stayed in memory"))
    ops = f"{sum(report.ops_tiled.values()):,} ops"
    tiled = [ops] if report.tiled_bytes is None else [format_size(report.tiled_bytes), f"in {ops}"]
    spill_notes = f"{format_size(report.fetched_bytes)} read back", describe_spill_peaks(report)
    strategies += [
        figure("Swapped out", format_size(report.spilled_bytes), *filter(None, spill_notes)),
        figure("Recomputed", format_size(recomputed_bytes(report)), "dropped, then made again"),
        figure("Tiled", *tiled),
    ]
    return _tag("div.figures", held, largest) + _tag("div.figures", *strategies)


def _memory(report: ReportFields) -> str:
    if not report.timeline:
        return ""
    keys = [_key("used", "In use"), _key("plain", "Tensors in plain PyTorch")]
    keys += [_key("spilled", "Spilled")] if report.spilled_bytes else []
    return _tag(
        "section",
        _tag("div.heading", _tag("h2", "Memory over time"), _tag("p.keys", *keys)),
        _tag("div.scroll", _Markup(memory_chart(report))),
    )


def _time(report: ReportFields) -> str:
    times = report.times
    parts = [
        ("used", "Computing tiles", times.computing),
        ("again", "Recomputing tiles", times.recomputing),
        ("planning", "Planning tiles", times.planning),
        ("spilled", "Waiting for transfers", times.waiting),
    ]
    rest = max(0.0, report.seconds - sum(seconds for *_, seconds in parts))
    parts.append(("plain", "Untiled ops and the program itself", rest))
    total = max(1e-9, sum(seconds for *_, seconds in parts))
    bar = [_tag(f"span.{name}", style=f"width:{s / total:.2%}") for name, _, s in parts]
    rows = [
        _row(_key(name, label), format_seconds(seconds), f"{seconds / total:.0%}")
        for name, label, seconds in parts
    ]
    notes = []
    if report.bottleneck:
        notes.append(f"The pace was set by {describe_bottleneck(report.bottleneck)}.")
    if times.transferring:
        notes.append(f"Transfers ran for about {format_seconds(times.transferring)} alongside.")
    if report.device.startswith("cuda"):
        notes.append("These are the host's times: the GPU does the work later.")
    return _tag(
        "section",
        _tag("h2", "Time"),
        _tag("div.bar", *bar),
        _tag("table.bare", *rows),
        _tag("p.note", " ".join(notes)),
    )


def _larger_budgets(report: ReportFields) -> str:
    body = [
        _tag("div.offer", _tag("p.value", format_size(o.budget_bytes)), f"{describe_offer(o)}.")
        for o in report.larger_budgets
    ]
    if body:
        note = "Estimates from this run's largest step. Tiling may speed an op up, or slow it."
        body.append(_tag("p.note", note))
    elif report.tile_bytes:
        body = [_tag("p", f"Unknown: tiles of {format_size(report.tile_bytes)} were forced.")]
    elif report.failure:
        body = [_tag("p", "Unknown: the run ended before anything was tiled or spilled.")]
    elif not was_short(report):
        body = [_tag("p", "Nothing. Everything fitted, and ran on PyTorch's own kernels.")]
    return _tag("section", _tag("h2", "What a larger budget would buy"), *body)


def _tiled(report: ReportFields) -> str:
    places: defaultdict[str, list[TiledOp]] = defaultdict(list)
    for line in report.lines:
        places[line.where].append(line)
    if not places and not report.spilled_bytes:
        return ""
    groups = []
    for ops in sorted(places.values(), key=lambda ops: -sum(op.seconds for op in ops)):
        shown = ops if len(ops) <= _OPS + 1 else ops[:_OPS]
        rows = [_totals(_tag("span.op", op.op), [op]) for op in shown]
        if rest := ops[len(shown) :]:
            names = ", ".join(op.op for op in rest)
            rows.append(_totals(_tag("span.op", f"{len(rest)} more ops", title=names), rest))
        groups.append(_tag("tbody.group", _totals(_place(ops[0].where, ops[0].code), ops), *rows))
    head = "Line and op", "Calls", "Largest", "Time", "Recomputed", "Spilled"
    body = _tables(head, groups) if groups else []
    if (other := report.spilled_bytes - sum(line.spilled_bytes for line in report.lines)) > 0:
        note = f"{format_size(other)} spilled from weights, inputs and other untiled tensors."
        body.append(_tag("p.note", note))
    return _tag("section", _tag("h2", "Tiled, recomputed and spilled"), *body)


def _whole(report: ReportFields) -> str:
    if not report.ops_whole:
        return ""
    rows = [
        _tag(
            "tbody",
            _row(_place(op.where, op.code), op.op, f"{op.calls:,}", format_size(op.largest_bytes)),
        )
        for op in report.ops_whole
    ]
    return _tag(
        "section",
        _tag("h2", "Untiled ops"),
        _tag("p.note", "These were not split, so their inputs and results had to fit at once."),
        *_tables(("Line", "Op", "Calls", "Largest"), rows),
    )


def _tables(head: Sequence[str], groups: Sequence[str]) -> list[str]:
    def table(shown: Sequence[str]) -> str:
        titles = _tag("thead", _tag("tr", *[_tag("th", title) for title in head]))
        return _tag("div.scroll", _tag("table.lines", titles, *shown))

    if len(groups) <= _LINES:
        return [table(groups)]
    more = _tag("summary", f"{len(groups) - _LINES} more")
    return [table(groups[:_LINES]), _tag("details", more, table(groups[_LINES:]))]


def _totals(label: str, ops: Sequence[TiledOp]) -> str:
    seconds = sum(op.seconds for op in ops)
    sizes = sum(op.recomputed_bytes for op in ops), sum(op.spilled_bytes for op in ops)
    return _row(
        label,
        f"{sum(op.calls for op in ops):,}",
        format_size(max(op.largest_bytes for op in ops)),
        format_seconds(seconds) if seconds >= 0.005 else "–",
        *[format_size(size) if size else "–" for size in sizes],
    )


def _row(*cells: str) -> str:
    return _tag("tr", *[_tag("td", cell) for cell in cells])


def _key(name: str, label: str) -> str:
    return _tag("span.key", _tag(f"span.swatch.{name}"), label)


def _place(where: str, code: str) -> str:
    return _tag("span", _tag("strong", _short(where), title=where), " ", _tag("code", code))


def _short(where: str) -> str:
    return where.replace("\\", "/").rpartition("/")[2]
