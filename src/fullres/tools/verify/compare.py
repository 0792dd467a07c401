"""Compares the differences that a budget makes with the noise between two plain runs."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf, isfinite

import torch
from torch import Tensor

from .budgeted import BudgetWork
from .record import Observed
from .result import Difference, Verdict, Verification

_MARGIN = 30  # times the noise, which one disturbance only samples
_KINKED = re.compile(r"relu|threshold|hardtanh|clamp|max_pool|maximum|minimum")
_LARGEST_JUMP = 0.1


def judge(
    plain: Observed, again: Observed, tiled: Observed, swapped: Observed | None, tile: int,
    notes: list[str],
) -> Verification:  # fmt: skip
    budgeted = [tiled, swapped] if swapped else [tiled]
    ops_tiled = BudgetWork(*tiled["strategies"]).ops_tiled
    moved = BudgetWork(*swapped["strategies"]) if swapped else None
    trained = [*plain["tensors"]["gradients"].values()]
    dtype = max((t.real.dtype for t in trained), key=lambda d: torch.finfo(d).eps)
    eps = torch.finfo(dtype).eps
    # A sum over an activation may drift by a rounding error for each term. Perturbed weights leave
    # that drift as it is, while tiles change it. Kernels sum half precision in float32.
    drift = plain["largest_bytes"] / dtype.itemsize * min(eps, torch.finfo(torch.float32).eps)
    # Beyond `noisiest`, a tolerance would let real errors through.
    noisiest, floor = 1e-2, min(300 * eps, 0.1)
    if dtype == torch.float64:
        noisiest, floor = 1e-7, max(1e-10, drift)
    by_run = [
        [row for kind in plain["tensors"] for row in _compare(kind, plain, again, run, eps, floor)]
        for run in budgeted
    ]
    ascending = sorted(chain(*by_run), key=lambda row: row.difference)
    differences = [*{(row.kind, row.name): row for row in ascending}.values()]  # the worse of each
    same_stream = all(_same(plain["random_state"], run["random_state"]) for run in budgeted)
    steady = _same(plain["random_state"], again["random_state"])
    noise = max(row.noise for row in differences)
    verdict: Verdict = "inconclusive"
    beyond = [row for row in differences if row.difference > row.tolerance]
    if beyond or (steady and not same_stream):
        verdict = "different"
    if not all(t.isfinite().all() for t in (*trained, *plain["tensors"]["loss"].values())):
        verdict = "inconclusive"
        notes.append("The plain step's own loss or gradients are not finite.")
    elif not any(t.any() for t in trained):
        verdict = "inconclusive"
        notes.append("The plain step's gradients are all zero, so there is nothing to compare.")
    elif noise > noisiest or not steady:
        verdict = "inconclusive"
        notes.append(
            "Plain runs differ too much from each other. Look for a random source that no global "
            "seed reaches, such as numpy.random.default_rng(), data that changes between runs, "
            "or a loss whose true gradient is zero."
        )
    elif beyond and dtype != torch.float64 and same_stream and _may_be_a_kink(beyond, ops_tiled):
        verdict = "inconclusive"
        notes.append(
            "Below float64, one value that rounds to the other side of a ReLU or a maximum can "
            "move gradients by as much as the differences. Try another input, or float64."
        )
    elif beyond and all(row.difference <= drift for row in beyond) and same_stream:
        verdict = "inconclusive"
        notes.append(
            "At this size, the plain run's own long sums can be off by as much as the differences. "
            "Verify with a smaller input."
        )
    elif not ops_tiled:
        notes.append("No op ran in tiles, so nothing was tested. Give a smaller tile.")
    elif verdict != "different":
        verdict = "same"
    if moved and not (moved.swapped_bytes or moved.recomputed_bytes):
        notes.append("No tensor was large enough to be swapped. A larger input tests that too.")
    elif moved and beyond and all(row.difference <= row.tolerance for row in by_run[0]):
        notes.append("The run in tiles agrees. Only the run that swaps and recomputes does not.")
    if plain["faked_cuda"]:
        notes.append("The step asked for a GPU and there is none, so this checks a CPU's kernels.")
    return Verification(
        verdict=verdict,
        dtype=str(dtype).removeprefix("torch."),
        tile_bytes=tile,
        ops_tiled=ops_tiled,
        differences=tuple(sorted(differences, key=lambda row: -row.difference)),
        same_random_stream=same_stream,
        notes=tuple(notes),
        swapped_bytes=moved.swapped_bytes if moved else None,
        recomputed_bytes=moved.recomputed_bytes if moved else None,
    )


def _may_be_a_kink(beyond: list[Difference], ops: Iterable[str]) -> bool:
    """Return whether an op whose gradient jumps could explain these. It leaves the loss alone."""
    are_small = all(row.kind != "loss" and row.difference <= _LARGEST_JUMP for row in beyond)
    return are_small and any(map(_KINKED.search, ops))


def _compare(
    kind: str, plain: Observed, again: Observed, tiled: Observed, eps: float, floor: float
) -> Iterator[Difference]:
    wanted, perturbed, got = (run["tensors"][kind] for run in (plain, again, tiled))
    # A loss has no others of its kind to show what counts as large.
    peers = [*wanted.values(), *(plain["tensors"]["gradients"].values() if kind == "loss" else ())]
    largest = max((_norm(t) for t in peers if t.is_floating_point() or t.is_complex()), default=0)
    errors = {name: _error(perturbed.get(name), want) for name, want in wanted.items()}
    scales = {name: _scale(want, errors[name], largest, eps) for name, want in wanted.items()}
    noises = {name: _ratio(errors[name], scales[name]) for name in wanted}
    tolerance = max(floor, _MARGIN * max(noises.values(), default=0))
    for name in wanted | got:
        difference = _ratio(_error(got.get(name), wanted.get(name)), scales.get(name, 0))
        yield Difference(kind, name, difference, noises.get(name, 0.0), tolerance)


def _scale(want: Tensor, noise: float, largest: float, eps: float) -> float:
    """Return the size against which a tensor's errors are measured. Usually that is its norm.

    A tensor that is tiny beside the others may be a sum that cancels, as is the gradient of a bias
    in front of a norm. Its value is then only rounding, in proportion to the terms of the sum. Its
    noise is of that size too, so the noise over `eps` stands for the terms.
    """
    norm, tiny = _norm(want), eps ** (1 / 3) * largest
    if norm >= tiny or not (want.is_floating_point() or want.is_complex()):
        return norm
    if not noise or norm <= _MARGIN * eps * largest:  # the sample of noise says too little
        return largest
    return min(max(tiny, noise / eps), largest)


def _error(got: Tensor | None, want: Tensor | None) -> float:
    """Return the norm of the difference, or infinity if the two cannot be compared."""
    if got is None or want is None or got.shape != want.shape:
        return inf
    got, want = _wide(got), _wide(want)
    alike = (got == want) | (got.isnan() & want.isnan())  # masks hold infinities
    error = float(torch.where(alike, 0, got - want).norm())
    return error if isfinite(error) else inf


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else inf if error else 0.0


def _wide(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _norm(tensor: Tensor) -> float:
    """Return the norm of the finite elements."""
    return float(_wide(tensor).nan_to_num(0, 0, 0).norm())


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
