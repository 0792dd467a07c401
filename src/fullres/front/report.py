"""What a run did, for people and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from ..capture.session import Session
from ..sizes import format_size

_LISTED = 5


@dataclass(frozen=True)
class WholeOp:
    """A large op that ran on whole tensors while memory was short."""

    op: str
    where: str
    calls: int
    largest_bytes: int


@dataclass(frozen=True)
class Report:
    device: str
    budget_bytes: int
    peak_bytes: int
    """As the operating system or the CUDA allocator counts it."""
    spilled_bytes: int
    fetched_bytes: int
    seconds: float
    ops_tiled: dict[str, int]
    """Calls per op."""
    ops_whole: tuple[WholeOp, ...]
    """The largest first."""

    @classmethod
    def _of(cls, session: Session, seconds: float) -> "Report":
        engine = session.engine
        if engine is None:  # no work ever reached a device
            return cls("none", session.settings.limit.nbytes or 0, 0, 0, 0, seconds, {}, ())
        whole = [WholeOp(o.op, o.place, *figures) for o, figures in engine.tally.whole.items()]
        return cls(
            device=str(engine.device),
            budget_bytes=engine.pool.limit,
            peak_bytes=session.peak or engine.backend.gauge.peak(),
            spilled_bytes=engine.pool.spilled,
            fetched_bytes=engine.pool.fetched,
            seconds=seconds,
            ops_tiled=engine.tally.tiled_by_op(),
            ops_whole=tuple(sorted(whole, key=lambda entry: -entry.largest_bytes)),
        )

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dump`. Later formats only add keys."""
        return {"format": 1, **asdict(self), "ops_whole": [asdict(op) for op in self.ops_whole]}

    def __str__(self) -> str:
        lines = [
            f"fullres: peak {format_size(self.peak_bytes)} of a {format_size(self.budget_bytes)} "
            f"budget on {self.device}, in {self.seconds:.1f} s"
        ]
        if not self.ops_tiled and not self.spilled_bytes:
            return f"{lines[0]}\n  everything fitted: nothing was tiled or spilled"
        lines.append(
            f"  spilled    {format_size(self.spilled_bytes)}, "
            f"read back {format_size(self.fetched_bytes)}"
        )
        common = ", ".join(f"{op} {n}" for op, n in list(self.ops_tiled.items())[:_LISTED])
        more = ", ..." if len(self.ops_tiled) > _LISTED else ""
        lines.append(f"  tiled      {sum(self.ops_tiled.values())} ops ({common}{more})")
        lines.append(f"  ran whole  {sum(op.calls for op in self.ops_whole)} large ops")
        lines += [
            f"    {op.op} at {op.where}: {op.calls}x, up to {format_size(op.largest_bytes)}"
            for op in self.ops_whole[:_LISTED]
        ]
        return "\n".join(lines)
