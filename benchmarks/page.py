"""Writes the results, {workload: {side: record}}, between the markers of a Markdown page."""

from fullres.sizes import format_size

from . import markdown
from .labels import label
from .workloads import LARGE, SMALL_OPS, WORKLOADS, spelled

_UNNEEDED_TARGET, _SMALL_OPS_TARGET, _PLANNING_TARGET = 1.05, 1.15, 1.3


def rewrite(path, results):
    from .plot import draw  # only this needs matplotlib

    body = tables(results)
    if large := {name: sides for name, sides in results.items() if name in LARGE}:
        picture = path.with_suffix(".svg")
        draw(large, picture)
        body = f"![Step time against peak memory, on a CPU]({picture.name})\n\n{body}"
    markdown.put_between_markers(path, body)


def tables(results):
    machines = {record["machine"] for sides in results.values() for record in sides.values()}
    parts = [f"Measured on: {machine}." for machine in sorted(machines)]
    for name, sides in results.items():
        shape = spelled(sides["plain"]["trial"]["shape"])
        lines = [
            markdown.header("side", "peak memory", "time over plain", "moved per step", "note")
        ]
        lines += [_row(name, side_name, record) for side_name, record in sides.items()]
        parts += [f"### {WORKLOADS[name].title}, {shape}", "\n".join(lines)]
    planning = [
        markdown.row(name, *_planning(sides["tight"]))
        for name, sides in results.items()
        if "new_size_seconds" in sides.get("tight", {})
    ]
    if planning:
        parts += [
            "### Planning",
            f"Time over a later step, at the tighter budget. The target is {_PLANNING_TARGET}.",
            "\n".join([markdown.header("workload", "first step", "step at a new size"), *planning]),
        ]
    return "\n\n".join(parts)


def _row(name, side_name, record):
    if "failure" in record:
        return markdown.row(label(side_name, record), "", "", "", record["failure"])
    return markdown.row(
        label(side_name, record),
        format_size(record["peak_bytes"]) if "peak_bytes" in record else "",
        f"{record['over_plain']:.2f}" if "over_plain" in record else "",
        format_size(record["moved_bytes"]) if record["trial"]["budget"] else "",
        "; ".join(_notes(name, side_name, record)),
    )


def _notes(name, side_name, record):
    budget = record["trial"]["budget"]
    if side_name == "plain" or "over_plain" not in record:
        yield f"{record['seconds']:.3g} s a step"
    elif side_name == "floor":
        yield f"{record['flops'] / 1e9:.0f} GFLOP at {record['flops_per_second'] / 1e9:.0f} GFLOP/s"
    elif side_name == "compile":
        yield f"the first step, which compiles, took {record['first_seconds']:.0f} s"
    elif side_name == "unneeded":
        target = _SMALL_OPS_TARGET if name == SMALL_OPS else _UNNEEDED_TARGET
        yield f"{'meets' if record['over_plain'] <= target else 'misses'} the target of {target}"
    if budget and record["peak_bytes"] > budget:
        yield "**over its budget**"
    if not record.get("same_gradient", True):
        yield "**its gradient differs from plain's**"


def _planning(record):
    return [
        f"{record[key] / record['seconds']:.2f}" for key in ("first_seconds", "new_size_seconds")
    ]
