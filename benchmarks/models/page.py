"""Judges the results, {model: {part: result}}, and writes them into a Markdown page."""

import math

from fullres.sizes import GIB, format_size

from .. import markdown
from .catalogue import ALL_PAIRS, CATALOGUE, GROUPS, LIBRARIES, group_of
from .exactness import is_exact

LARGE = 3 * GIB
_SAME_LOSS = 1e-2  # It shows that both did the same work. Plain float32 can be off by 6e-3.


def fits(record):
    """Whether it trained inside a quarter of a plain peak that was large enough to count."""
    plain, budgeted = record.get("plain", {}), record.get("budgeted", {})
    within = "peak_bytes" in budgeted and budgeted["peak_bytes"] <= budgeted["budget"]
    return within and plain["peak_bytes"] > LARGE and _same_loss(record)


def is_defect(record):
    """A wrong number, a crash or a broken budget. A `BudgetError` that names its op is none."""
    if "exact" in record and not is_exact(record["exact"]):
        return True
    if "failure" in record.get("plain", {}):
        return True
    return "budgeted" in record and "op" not in record["budgeted"] and not fits(record)


def outcome(part, record):
    result = record.get(part)
    if result is None:
        return "not measured"
    if "op" in result:
        return f"**`{result['op']}` does not fit**"
    if "failure" in result:
        return f"**{result['failure'].splitlines()[0].replace('|', '/')}**"
    if part == "exact":
        error = f"{result['error']:.0e}"
        return error if is_exact(result) else f"**{error} in {result['worst']}**"
    peak = format_size(result["peak_bytes"])
    if part == "plain":
        return peak if result["peak_bytes"] > LARGE else f"**{peak}, too small**"
    if result["peak_bytes"] > result["budget"]:
        return f"**{peak}, over its budget**"
    return peak if _same_loss(record) else f"**{peak}, with another loss**"


def summary(results):
    lines = [markdown.header("", "count", "exact", "inside a quarter", "not measured yet")]
    for title, pairs in (("architectures", False), ("all-pairs matrices", True)):
        records = [r for name, r in results.items() if (group_of(name) == ALL_PAIRS) == pairs]
        counts = [
            len(records),
            sum("exact" in record and is_exact(record["exact"]) for record in records),
            sum(map(fits, records)),
            sum("exact" not in record or "budgeted" not in record for record in records),
        ]
        lines.append(markdown.row(title, *map(str, counts)))
    return "\n".join(lines)


def rewrite(path, results):
    parts = [summary(results)]
    parts += [f"Measured on: {machine}." for machine in _distinct("machine", results.values())]
    for group in GROUPS:
        records = {name: record for name, record in results.items() if group_of(name) == group}
        library = ", ".join(_distinct("library", records.values())) or LIBRARIES[group][1]
        title = f"A thousand objects, with {library}" if group == ALL_PAIRS else library
        header = markdown.header(
            "model", "task", "loss", "error", "input", "plain peak", "peak in a quarter",
            "untiled", "note",
        )  # fmt: skip
        parts += [f"### {title}", "\n".join([header, *map(_row, records, records.values())])]
    markdown.put_between_markers(path, "\n\n".join(parts))


def _row(name, record):
    entry, shape = CATALOGUE[name], record.get("plain", {}).get("shape", ())
    size = f"side {entry.side}" if group_of(name) == ALL_PAIRS else "×".join(map(str, shape))
    whole = ", ".join(f"`{op}`" for op in sorted(record.get("budgeted", {}).get("ops_whole", ())))
    return markdown.row(
        entry.name, entry.task, entry.objective.title, outcome("exact", record), size,
        outcome("plain", record), outcome("budgeted", record), whole, entry.note,
    )  # fmt: skip


def _same_loss(record):
    return math.isclose(record["budgeted"]["loss"], record["plain"]["loss"], rel_tol=_SAME_LOSS)


def _distinct(field, records):
    return sorted({result[field] for record in records for result in record.values()})
