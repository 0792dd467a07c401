"""What a verification found, for people and as JSON."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any, Literal

from ...sizes import format_size
from ..output import labelled

Verdict = Literal["same", "different", "inconclusive"]
_LISTED = 8
_HEADLINES = {
    "same": "Same: with fullres the step agrees with the plain one, up to rounding.",
    "different": "Different: with fullres the step does not agree with the plain one.",
    "inconclusive": "Inconclusive: this step cannot show whether fullres changes the result.",
}


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from the plain run's, relative to its norm.

    A tensor that is only rounding, such as a gradient that cancels, is measured against the size of
    the terms that cancelled.
    """

    kind: str
    """It is "loss", "gradients" or "buffers"."""
    name: str
    difference: float
    """The distance with fullres, or infinity if one run lacks the tensor or only one has a NaN."""
    noise: float
    """The distance of a second plain run, whose weights were moved by one rounding error."""
    tolerance: float


@dataclass(frozen=True)
class Verification:
    """A step with fullres against plain PyTorch. It is true only if the verdict is "same"."""

    verdict: Verdict
    dtype: str
    tile_bytes: int
    ops_tiled: dict[str, int]
    differences: tuple[Difference, ...]
    """One entry for each tensor, with the largest difference first."""
    same_random_stream: bool
    notes: tuple[str, ...]
    swapped_bytes: int | None = None
    """This and `recomputed_bytes` describe the untiled run, which only a GPU has."""
    recomputed_bytes: int | None = None

    def __bool__(self) -> bool:
        return self.verdict == "same"

    def to_json(self) -> dict[str, Any]:
        """Return plain data for `json.dump`, with None for infinity. Later formats add keys."""
        rows = [
            {k: v if isinstance(v, str) or isfinite(v) else None for k, v in vars(row).items()}
            for row in self.differences
        ]
        return {"format": 1, **asdict(self), "differences": rows, "notes": list(self.notes)}

    def __str__(self) -> str:
        table = [f"{'':11}{'tensors':>8}{'fullres':>10}{'noise':>10}{'allowed':>10}  largest in"]
        for kind in ("loss", "gradients", "buffers"):
            if rows := [row for row in self.differences if row.kind == kind]:
                worst, noise = rows[0], max(row.noise for row in rows)
                name = worst.name if worst.difference and len(rows) > 1 else ""
                figures = f"{worst.difference:10.1e}{noise:10.1e}{worst.tolerance:10.1e}"
                table.append(f"  {kind:9}{len(rows):8}{figures}  {name}".rstrip())
        parts = [_HEADLINES[self.verdict], "\n".join(table)]
        if beyond := [row for row in self.differences if row.difference > row.tolerance]:
            listed = [f"  {r.difference:8.1e}  {r.kind:9}  {r.name}" for r in beyond[:_LISTED]]
            more = [f"  and {len(beyond) - _LISTED} more"] if len(beyond) > _LISTED else []
            parts.append("\n".join(["Beyond what is allowed:", *listed, *more]))
        ran = f"{sum(self.ops_tiled.values())} ops in tiles of {format_size(self.tile_bytes)}"
        stream = "The same" if self.same_random_stream else "Another"
        rest = [("Ran", f"{ran}, in {self.dtype}.")]
        if self.swapped_bytes is not None and self.recomputed_bytes is not None:
            swapped, again = format_size(self.swapped_bytes), format_size(self.recomputed_bytes)
            rest.append(("Also", f"Untiled, {swapped} swapped and {again} recomputed."))
        rest.append(("Random", f"{stream} stream afterwards."))
        rest += [("Note", note) for note in self.notes]
        if self.verdict == "different":
            rest.append(("Next", "Do not train this model under a budget, and report this output."))
        return "\n\n".join([*parts, labelled(rest)])
