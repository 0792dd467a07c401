import os

import pytest

from fullres.devices.local_ranks import local_world_size


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("SLURM_STEP_TASKS_PER_NODE=4 SLURM_TASKS_PER_NODE=8 ENVIRONMENT=BATCH", 4),
        ("SLURM_TASKS_PER_NODE=4", 4),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=1", 4),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2", 3),
        ("SLURM_STEP_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=2", 2),  # torchrun under srun
        ("SLURM_NTASKS_PER_NODE=2", 2),
        ("SLURM_TASKS_PER_NODE=16 ENVIRONMENT=BATCH", 1),  # sbatch -n16, without srun
    ],
)
def test_ranks_are_counted_although_each_sees_one_gpu(variables, ranks, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert local_world_size(devices=1) == ranks
