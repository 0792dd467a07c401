"""These tests run only when the command names them, as in `pytest tests/tensorflow`.

TensorFlow's threads do not survive a fork, and its import would slow every other test's budget.
"""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# TensorFlow turns oneDNN on for newer CPUs only, and cannot differentiate dilations without it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


@pytest.fixture(autouse=True)
def small_heap():
    """Leave Keras, and the graphs that TensorFlow keeps of earlier tests, out of later scans."""
    yield
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    named = [Path(config.invocation_params.dir, a.partition("::")[0]) for a in config.args]
    is_named = any(path.resolve().is_relative_to(HERE) for path in named)
    spec = find_spec("tensorflow")  # Without TensorFlow, this folder itself has that name.
    return None if is_named and spec is not None and spec.origin else True
