"""Counts the ranks that share this machine's memory, so that "auto" does not give each all."""

import os
import re

import torch.distributed as dist

_COUNTS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"  # torchrun and Open MPI set these.


def local_world_size(devices: int | None = None) -> int:
    """Return the launcher's count of ranks on this machine, or else the most that there can be.

    `devices` is the number of devices on this machine, if each rank needs one of its own.
    """
    for name in _COUNTS:
        if (count := os.environ.get(name, "")).isdecimal():
            return max(1, int(count))
    if tasks := _slurm_tasks():
        return tasks
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return ranks if devices is None else max(1, min(ranks, devices))


def _slurm_tasks() -> int:
    """Return this node's entry in a list such as "4(x2),3", or zero outside Slurm."""
    names = ["SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"]
    if os.environ.get("ENVIRONMENT") != "BATCH":  # A batch script is one process, whatever `-n`.
        names.append("SLURM_TASKS_PER_NODE")
    listed = next(filter(None, map(os.environ.get, names)), "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    is_listed = node.isdecimal() and int(node) < len(counts)
    return counts[int(node)] if is_listed else max(counts, default=0)
