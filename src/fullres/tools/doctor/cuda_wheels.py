"""Finds NVIDIA's wheels for two CUDA versions that have overwritten each other's libraries.

`tensorflow[and-cuda]` and PyTorch can each bring their own cuDNN. Both wheels install the same
paths, pip says nothing, and the one that came last wins.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, PackagePath, distributions
from pathlib import Path

from .finding import Finding


def examine(installed: Iterable[Distribution] | None = None) -> Iterator[Finding]:
    owners = defaultdict[Path, dict[str, PackagePath]](dict)
    versions = {}
    for wheel in distributions() if installed is None else installed:
        name = _normalised(wheel.metadata["Name"] or "")
        if name.startswith("nvidia-"):
            versions[name] = wheel.version
            for file in wheel.files or ():
                if re.search(r"\.(so|dll)\b", file.name):
                    owners[Path(file.locate())][name] = file
    clashing, overwritten = set[str](), set[str]()
    for path, claims in owners.items():
        if len(claims) > 1:
            clashing.update(claims)
            size = path.stat().st_size if path.exists() else None
            overwritten.update(name for name, file in claims.items() if file.size != size)
    if not overwritten:
        return
    pins = " ".join(f"{name}=={versions[name]}" for name in sorted(overwritten))
    text = (
        f"{', '.join(sorted(clashing))} install the same files, and those of "
        f"{', '.join(sorted(overwritten))} are overwritten. The framework that needs them may fail "
        f"on the GPU. `pip install --force-reinstall --no-deps {pins}` repairs it and breaks the "
        "other. To keep both, install a PyTorch for TensorFlow's version of CUDA, as "
        "docs/tensorflow.md in the manual shows."
    )
    yield Finding("CUDA libraries", text, True, {"overwritten": sorted(overwritten)})


def _normalised(name: str) -> str:
    return name.lower().replace("_", "-")
