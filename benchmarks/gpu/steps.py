"""Times three large steps in the budgets of small GPUs, beside other ways to save VRAM."""

from dataclasses import replace

from .. import side
from ..peers import GPU_PEERS
from ..workloads import LARGE

# Each is a peer, and the GB of the GPU that a budget imitates. The most telling come first.
_SIDES = [
    ("plain", None),
    ("plain", 4),
    ("plain", 6),
    ("checkpoints", None),
    ("plain", 8),
    ("plain", 11),
    ("save_on_cpu", None),
    ("torchtune", None),
]


def records(bench):
    """Yield one record for each side of each workload."""
    plains = {}
    for peer, gpu_gb in _SIDES:
        for name, workload in LARGE.items():
            trial = replace(bench.trial(name, gpu_gb), peer=peer, new_size=bool(gpu_gb))
            result = bench.run(side.measure, trial)
            title = "fullres" if gpu_gb else GPU_PEERS[peer].title if peer != "plain" else peer
            yield {
                "name": f"{name}, {title}" + (f" as on {gpu_gb} GB" if gpu_gb else ""),
                "workload": workload.title,
                "shape": trial.shape,
                "side": title,
                "gpu_gb": gpu_gb,
                **judged(result, plains.setdefault(name, result), trial.budget, bench),
            }


def judged(result, plain, budget, bench):
    """Return a result with its budget, its time over the plain step's, and what is wrong in it."""
    result = {**result, "budget_bytes": budget}
    if "failure" in result:
        return result
    if budget and result["peak_bytes"] > budget:
        result |= {"failure": "over its budget", "error": True}
    if "failure" not in plain:
        result["over_plain"] = result["seconds"] / plain["seconds"]
        result["plain_peak_bytes"], result["plain_seconds"] = plain["peak_bytes"], plain["seconds"]
        if bench.has_values and "gradient_norm" in plain and not side.same_gradient(result, plain):
            result |= {"failure": "its gradient differs", "error": bool(budget)}
    result.pop("gradient_norm", None)  # JSON has no NaN
    return result
