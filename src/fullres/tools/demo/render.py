"""Puts the two runs next to each other, and says no more than the figures bear out."""

from statistics import mean

from ...sizes import format_size
from .job import CROP, EXACT, Crash, DemoResult, relative_difference

_SAME_ORDER = 10  # one reordering is one sample of the noise, so allow for its spread
_FLOAT32_FLOOR = 1e-5  # a reordering can happen to change almost nothing


def compare(plain: DemoResult | Crash, budgeted: DemoResult) -> tuple[str, bool]:
    """Return the text, and whether fullres kept its promises."""
    lines = [f"On {budgeted.device:<12}peak memory   time per step   last loss"]
    lines += [_row("plain PyTorch", plain), _row("fullres", budgeted), ""]

    within = budgeted.peak_bytes <= budgeted.budget_bytes
    verdict = "stayed within" if within else "WENT OVER"
    lines.append(f"fullres {verdict} its budget of {format_size(budgeted.budget_bytes)}.")
    if budgeted.ops_tiled or budgeted.spilled_bytes or budgeted.recomputed_bytes:
        spilled, again = map(format_size, (budgeted.spilled_bytes, budgeted.recomputed_bytes))
        lines.append(
            f"It spilled {spilled}, recomputed {again} and tiled {budgeted.ops_tiled} ops."
        )
    else:
        lines.append("Everything fitted, so nothing was tiled. Try a larger image.")
    if budgeted.device == "cpu":
        lines.append("Peaks are the operating system's, without Python and its libraries.")
    else:
        lines.append("Peaks are what the CUDA allocator reserved.")

    lines += ["", "Relative difference from plain PyTorch in the first step's gradients:"]
    assert budgeted.float64_difference is not None
    agree = budgeted.float64_difference <= EXACT
    if isinstance(plain, DemoResult):
        assert plain.rounding is not None
        difference = relative_difference(budgeted.gradient, plain.gradient)
        agree &= difference <= max(_SAME_ORDER * plain.rounding, _FLOAT32_FLOOR)
        lines.append(f"  {difference:.1e}  fullres, float32")
        lines.append(
            f"  {plain.rounding:.1e}  plain PyTorch itself, float32, summing in another order"
        )
    lines.append(
        f"  {budgeted.float64_difference:.1e}  fullres, float64, "
        f"in tiles on a corner of up to {CROP} x {CROP}"
    )
    lines.append("Rounding explains that." if agree else "That is MORE than rounding explains.")
    return "\n".join(lines), within and agree


def _row(name: str, run: DemoResult | Crash) -> str:
    if isinstance(run, Crash):
        return f"{name:<15}{run.reason}"
    peak, seconds = format_size(run.peak_bytes), mean(run.seconds)
    return f"{name:<15}{peak:>11}{seconds:>14.2f} s{run.losses[-1]:>12.6f}"
