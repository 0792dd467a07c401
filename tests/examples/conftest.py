import importlib
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch):
    """Imports a module of examples/ as a script there would."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module
