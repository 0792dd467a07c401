"""Times a step with each of the planner's constants below and above its default."""

from dataclasses import dataclass, replace

from fullres.devices.tuning import TUNING

from .. import side
from ..trial import Trial
from ..workloads import LARGE
from .steps import judged

_SCALE = 1 / 2  # of the inputs of the other benchmarks
# For each step and GPU's size in GB: the constants that decide its plan, and the values to try.
SWEEP = {
    ("resnet", 6): {"copy_margin": (1.0, 1.6), "longest_recipe": (4, 24)},
    ("unet", 4): {
        "tile_share": (1 / 64, 1 / 16),
        "prefetched_tiles": (1, 4),
        "beside_tiles_share": (1 / 8, 0.4),
    },
    ("unet3d", 7): {"untiled_tensor_share": (0.25, 0.55), "untiled_op_share": (0.5, 0.95)},
}


@dataclass(frozen=True)
class TunedTrial:
    trial: Trial
    changes: dict[str, float]
    device: str


def records(bench):
    """Yield one record for each value. The defaults run before and after, to show the noise."""
    bench = replace(bench, scale=bench.scale * _SCALE)
    for (name, gpu_gb), constants in SWEEP.items():
        trial, default = bench.trial(name, gpu_gb), None
        values = [(constant, value) for constant in constants for value in constants[constant]]
        for constant, value in [(None, None), *values, (None, None)]:
            changes = {constant: value} if constant else {}
            result = bench.run(_measure, TunedTrial(trial, changes, trial.device))
            record = judged(result, default := default or result, trial.budget, bench)
            yield {
                "name": f"{name}, " + (f"{constant} = {value:.3g}" if constant else "defaults"),
                "workload": LARGE[name].title,
                "shape": trial.shape,
                "constant": constant,
                "value": value,
                "default": constant and getattr(TUNING, constant),
                "over_default": record.get("over_plain"),
                **{key: figure for key, figure in record.items() if "plain" not in key},
            }


def _measure(tuned):
    for constant, value in tuned.changes.items():
        setattr(TUNING, constant, value)
    return side.measure(tuned.trial)
