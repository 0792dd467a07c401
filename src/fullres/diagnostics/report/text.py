"""Summarises a report in a few lines, with phrases that the page uses too."""

from ...sizes import format_size
from .schema import LargerBudget, LargestInput, ReportFields

_LISTED = 5
_LONGEST_FAILURE = 2000
_BOTTLENECKS = {
    "kernels": "the kernels, which do the arithmetic",
    "host": "the host: Python took longer to hand out the work than the kernels took to do it",
    "bus": "the PCIe bus, which copies between the GPU and RAM",
    "disk": "the disk: a faster spill folder or more memory would help",
}


def was_short(report: ReportFields) -> bool:
    """Return whether fullres had to spill, recompute or tile anything."""
    return bool(report.ops_tiled or report.spilled_bytes or report.recomputed_bytes)


def summary(report: ReportFields) -> str:
    lines = _outcome(report)
    if largest := report.largest_input:
        lines.append(f"  input      up to {describe_input(largest)}, at {largest.where}")
    lines += [f"  warning    {warning.message}" for warning in report.warnings]
    return "\n".join(lines)


def _outcome(report: ReportFields) -> list[str]:
    if report.device == "none":
        return [f"fullres: no work reached a device in {format_seconds(report.seconds)}"]
    peak = (
        f"fullres: peak {format_size(report.peak_bytes)} of a {format_size(report.budget_bytes)} "
        f"budget on {report.device}, in {format_seconds(report.seconds)}"
    )
    if was_short(report):
        return [peak, *_work(report)]
    if report.failure or report.peak_bytes > report.budget_bytes:
        return [peak, "  nothing was tiled or spilled"]
    return [peak, "  everything fitted: nothing was tiled or spilled"]


def _work(report: ReportFields) -> list[str]:
    times, lines = report.times, []
    if report.plain_peak_bytes:
        needed = format_size(report.plain_peak_bytes)
        lines.append(f"  needs      at least {needed} without fullres")
    if report.slowdown and report.step_seconds:
        lines.append(
            f"  price      about {report.slowdown:.1f} times as long as with enough memory, at "
            f"{format_seconds(report.step_seconds)} a step"
        )
    steps = max(1, report.backward_passes)
    each = " a step" * (steps > 1)
    if report.kept_bytes is not None:
        lines.append(f"  kept       {format_size(report.kept_bytes / steps)} of activations{each}")
    lines.append(
        f"  spilled    {format_size(report.spilled_bytes / steps)} swapped out, "
        f"{format_size(report.fetched_bytes / steps)} read back{each}"
    )
    if room := describe_spill_peaks(report):
        lines.append(f"  spill room {room}")
    lines.append(f"  recomputed {format_size(recomputed_bytes(report) / steps)}{each}")
    common = ", ".join(f"{op} {n}" for op, n in list(report.ops_tiled.items())[:_LISTED])
    more = ", ..." if len(report.ops_tiled) > _LISTED else ""
    amount = f"{format_size(report.tiled_bytes)} in " if report.tiled_bytes else ""
    ops = f"{sum(report.ops_tiled.values())} ops ({common}{more})" if common else "nothing"
    lines.append(f"  tiled      {amount}{ops}")
    lines.append(f"  untiled    {sum(op.calls for op in report.ops_whole)} large ops")
    lines += [
        f"    {op.op} at {op.where}: {op.calls}x, up to {format_size(op.largest_bytes)}"
        for op in report.ops_whole[:_LISTED]
    ]
    lines.append(
        f"  time       {format_seconds(times.computing)} computing tiles, "
        f"{format_seconds(times.recomputing)} recomputing, "
        f"{format_seconds(times.waiting)} waiting for transfers"
    )
    if report.bottleneck:
        lines.append(f"  pace       set by {describe_bottleneck(report.bottleneck)}")
    return lines + [
        f"  more room  {format_size(offer.budget_bytes)} {describe_offer(offer)}"
        for offer in report.larger_budgets
    ]


def recomputed_bytes(report: ReportFields) -> int:
    """Return the total, which a report of version 0.1.0 gives only line by line."""
    if report.recomputed_bytes is None:
        return sum(line.recomputed_bytes for line in report.lines)
    return report.recomputed_bytes


def describe_spill_peaks(report: ReportFields) -> str:
    """Say how much RAM and disk the spilled tensors took at most, or nothing if none."""
    places = {"RAM": report.peak_host_bytes, "disk": report.peak_disk_bytes}
    used = [f"{format_size(nbytes)} of {place}" for place, nbytes in places.items() if nbytes]
    return f"up to {' and '.join(used)}" if used else ""


def describe_bottleneck(name: str) -> str:
    return _BOTTLENECKS.get(name, name)  # a later release may know more


def describe_input(largest: LargestInput) -> str:
    shape = "x".join(map(str, largest.shape))
    return f"{shape} {largest.dtype} ({format_size(largest.size_bytes)})"


def describe_offer(offer: LargerBudget) -> str:
    saving = format_seconds(offer.saves_seconds)
    return f"should need no {offer.avoids}, which cost this run about {saving}"


def failure_of(error: BaseException | None) -> str | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted by Ctrl-C."
    try:
        return f"{type(error).__name__}: {error}"[:_LONGEST_FAILURE]
    except Exception:  # the user's own `__str__`
        return type(error).__name__


def format_seconds(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.2f} s" if 0.005 <= seconds < 0.995 else f"{seconds:.1f} s"
