"""Prints the tables of a run of `benchmarks.gpu`, or rewrites those in the manual and README."""

import argparse
import json
import sys
from pathlib import Path

from fullres.sizes import format_size

from .. import markdown

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
SAVED = ROOT / "benchmarks" / "results" / "gpu.json"
_THIRD = 0.34  # A case for the README has at most this share of its plain peak for a budget.


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.tables", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=SAVED, help="default: the manual's")
    parser.add_argument("--write", action="store_true", help="rewrite the pages' marked tables")
    args = parser.parse_args(argv)
    try:
        made = tables(json.loads(args.file.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.file} is no result of `python -m benchmarks.gpu`: {error!r}")
    if not args.write:
        print("\n\n".join(f"## {name}\n\n{body}" for name, body in made.items() if body))
        return 0
    marked = [(page, name) for page in PAGES for name in made if markdown.has_markers(page, name)]
    if empty := sorted({name for _, name in marked if not made[name]}):
        parser.error(f"{args.file} has no figures for {', '.join(empty)}, so nothing was written")
    for page, name in marked:
        markdown.put_between_markers(page, made[name], name)
        print(f"Wrote {name} in {page}.")
    return 0


def tables(results):
    """Return the Markdown for each name that a page can mark, or "" where nothing was measured."""
    time = "simulated time" if results["gpu"]["simulated"] else "time"
    return {
        "gpu-machine": _machine(results),
        "gpu-tests": _tests(results["tests"]),
        "gpu-cases": _cases(results, time),
        "gpu-peers": _peers(results, time),
        "gpu-steps": _steps(results, time),
        "gpu-models": _models(results["models"], time),
        "gpu-sweep": _sweep(results["sweep"], time),
    }


def _machine(results):
    text = f"Measured on: {results['gpu']['name']}; {results['machine']}."
    if results["scale"] != 1:
        text += f" Inputs and budgets are {results['scale']:.0%} of their full size."
    if results["unfinished"]:
        text += f" The run ended before the last of: {', '.join(results['unfinished'])}."
    return text


def _tests(records):
    rows = []
    for r in records:
        if not r.get("selected"):
            rows.append([r["name"], "", "", _note(r)])
            continue
        counts = r["passed"], r["skipped"], len(r["failed"])
        rows.append([r["name"], *map(str, counts), str(max(0, r["selected"] - sum(counts)))])
    return _table(["tests", "passed", "skipped", "failed", "not reached in time"], rows)


def _cases(results, time):
    """Return the best, the median and the worst of the steps that had a third or less."""
    records = [
        r
        for r in results["steps"] + results["models"]
        if "over_plain" in r and 0 < (r["budget_bytes"] or 0) <= _THIRD * r["plain_peak_bytes"]
    ]
    if not records:
        return ""
    records.sort(key=lambda record: record["over_plain"])
    chosen = {"best": records[0], "median": records[len(records) // 2], "worst": records[-1]}
    titles = f"of {len(records)} steps in a third of their VRAM or less", "model"
    titles += "VRAM without fullres", "VRAM with it", "RAM", f"{time} over plain"
    rows = [
        [
            case,
            _title(r),
            *_sizes(r, "plain_peak_bytes", "peak_bytes", "host_bytes"),
            _note(r) or _ratio(r["over_plain"]),
        ]
        for case, r in chosen.items()
    ]
    return _table(titles, rows)


def _peers(results, time):
    for title, records in _by_workload(results["steps"]).items():
        rows = [
            [_side(r, results), *_sizes(r, "peak_bytes", "host_bytes"), _over_plain(r)]
            for r in records
            if "peak_bytes" in r
        ]
        return _table([title, "VRAM", "RAM", f"{time} over plain"], rows)
    return ""


def _steps(results, time):
    titles = "side", "peak VRAM", "RAM", f"{time} over plain", "first step", "new size"
    parts = []
    for title, records in _by_workload(results["steps"]).items():
        rows = []
        for r in records:
            rows.append([_side(r, results), *_sizes(r, "peak_bytes", "host_bytes"), _over_plain(r)])
            if "new_size_seconds" in r:
                rows[-1] += [
                    _ratio(r[f"{k}_seconds"] / r["seconds"]) for k in ("first", "new_size")
                ]
                rows[-1] += _sizes(r, "moved_bytes")
        parts += [f"### {title}", _table([*titles, "moved per step"], rows)]
    return "\n\n".join(parts)


def _models(records, time):
    titles = "model", "plain peak", "plain step", "peak VRAM", "RAM", f"{time} over plain"
    rows = [
        [
            r["name"],
            *_sizes(r, "plain_peak_bytes"),
            f"{r['plain_seconds']:.2f} s" if "plain_seconds" in r else "",
            *_sizes(r, "peak_bytes", "host_bytes"),
            _over_plain(r),
            _ratio(r["first_seconds"] / r["seconds"]) if "seconds" in r else "",
        ]
        for r in records
    ]
    return _table([*titles, "first step"], rows)


def _sweep(records, time):
    rows, last = [], None
    for r in records:
        step = f"{_title(r)}, in {format_size(r['budget_bytes'])}"
        figure = _note(r) or _ratio(r["over_default"])
        if r["constant"]:
            rows.append(
                [step, f"`{r['constant']}`", f"{r['default']:.3g}", f"{r['value']:.3g}", figure]
            )
        elif step == last or _note(r):
            rows.append([step, "none, to show the noise", "", "", figure])
        last = step
    return _table(["step", "constant", "default", "tried", f"{time} over the default's"], rows)


def _by_workload(records):
    """Group the sides: the plain one, then fullres by its budget, then the peers."""
    groups = {}
    for r in sorted(
        records, key=lambda r: (r["side"] != "plain", not r["gpu_gb"], r["gpu_gb"] or 0)
    ):
        groups.setdefault(_title(r), []).append(r)
    return groups


def _title(record):
    if "shape" not in record:
        return record["name"]
    return f"{record['workload']}, {'×'.join(map(str, record['shape']))}"


def _side(record, results):
    if not record["gpu_gb"]:
        return record["side"]
    if results["scale"] == 1:
        return f"fullres, as on a GPU of {record['gpu_gb']} GB"
    return f"fullres in {format_size(record['budget_bytes'])}"


def _sizes(record, *keys):
    return [format_size(record[key]) if key in record else "" for key in keys]


def _over_plain(record):
    return _note(record) or _ratio(record.get("over_plain"))


def _ratio(ratio):
    return "" if ratio is None else f"{ratio:.2f}"


def _note(record):
    return f"**{record['failure']}**" if record.get("error") else record.get("failure", "")


def _table(titles, rows):
    lines = [markdown.row(*row, *[""] * (len(titles) - len(row))) for row in rows]
    return "\n".join([markdown.header(*titles), *lines]) if rows else ""


if __name__ == "__main__":
    sys.exit(main())
