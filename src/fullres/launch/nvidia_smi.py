"""Asks the NVIDIA driver which GPUs there are. That works whatever PyTorch is installed."""

import csv
import re
import shutil
import subprocess
from typing import NamedTuple

_PATIENCE = 10  # seconds: a driver that hangs must not stop the program


class NvidiaGpu(NamedTuple):
    name: str
    driver: str
    capability: tuple[int, int] | None  # None if the driver is too old to say

    @property
    def driver_series(self) -> int:
        return int(self.driver.partition(".")[0])


def nvidia_gpus() -> list[NvidiaGpu]:
    """Return this machine's NVIDIA GPUs, or none if no driver answers."""
    rows = _query("name,driver_version,compute_cap") or _query("name,driver_version")
    gpus = []
    for name, driver, *rest in rows:
        found = re.fullmatch(r"(\d+)\.(\d+)", "".join(rest))
        gpus.append(NvidiaGpu(name, driver, (int(found[1]), int(found[2])) if found else None))
    return gpus


def _query(fields: str) -> list[list[str]]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        done = subprocess.run(
            [program, f"--query-gpu={fields}", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(done.stdout.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) > 1 and re.fullmatch(r"\d+(\.\d+)*", row[1])]
