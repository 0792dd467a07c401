"""Checks whether fullres can serve the TensorFlow that is installed, if there is one.

The step runs in a process of its own, since TensorFlow can crash at its import, and never gives a
GPU's memory back.
"""

import json
import subprocess
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from ...api import budget
from . import cuda_wheels
from .finding import Finding

_TOLERANCE = 1e-9
_SECONDS = 600
_ANSWER = "fullres answer: "


def examine(device: torch.device) -> Iterator[Finding]:
    spec = find_spec("tensorflow")
    if spec is None or spec.origin is None:  # An empty folder may have the name.
        yield Finding("TensorFlow", "not installed", facts={"version": None})
        return
    yield from cuda_wheels.examine()
    command = [sys.executable, "-m", __name__, str(device)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        yield _problem(f"a small step did not end within {_SECONDS} s.")
        return
    _, found, answer = done.stdout.rpartition(_ANSWER)
    if found:
        yield judge(json.loads(answer.partition("\n")[0]), device)
    else:
        said = done.stderr.strip().rpartition("\n")[2]
        said = said.removeprefix("UserWarning: fullres: ").rstrip(".")
        yield _problem(f"a small step failed. {said or f'Its status was {done.returncode}'}.")


def judge(facts: dict[str, Any], device: torch.device) -> Finding:
    """Return the finding for the facts that `_compare` has gathered."""
    version, difference = facts["version"], facts["difference"]
    if not facts["ops_tiled"]:
        return _problem(f"no op of {version} came under the budget.", facts)
    if not difference <= _TOLERANCE:
        return _problem(f"in {version}, gradients differ by {difference:.1e}.", facts)
    text = f"{version} trains under a budget on {device}, with gradients within {difference:.1e}"
    return Finding("TensorFlow", text, facts=facts)


def _problem(text: str, facts: dict[str, Any] | None = None) -> Finding:
    return Finding("TensorFlow", f"{text} PyTorch programs are not affected.", True, facts or {})


def _compare(device: str) -> dict[str, Any]:
    """Take a gradient in tiles, and then with TensorFlow's own kernels."""
    random = np.random.default_rng(0)
    warnings.filterwarnings("error", "fullres: The budget does not apply")
    with budget(device=device, tile="64KiB") as run:
        tf: Any = import_module("tensorflow")
        image = tf.constant(random.standard_normal((1, 64, 64, 3)))
        kernel = tf.Variable(random.standard_normal((3, 3, 3, 8)))

        def gradient() -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.tanh(tf.nn.conv2d(image, kernel, 1, "SAME")) ** 2)
            return tape.gradient(loss, kernel)

        got = tf.function(gradient, autograph=False)().numpy()
    want = gradient().numpy()
    return {
        "version": tf.__version__,
        "ops_tiled": sum(run.report().ops_tiled.values()),
        "difference": float(np.linalg.norm(got - want) / np.linalg.norm(want)),
    }


if __name__ == "__main__":
    print(_ANSWER + json.dumps(_compare(sys.argv[1])), flush=True)
