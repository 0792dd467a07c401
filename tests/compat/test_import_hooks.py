"""An action runs once, after its module's import, unless it was cancelled."""

import sys
from importlib import import_module

from fullres.compat.import_hooks import when_imported


def test_actions_run_in_order_unless_cancelled(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):  # A module that is imported anew can be awaited anew.
        when_imported("imported_late", lambda module: seen.append("cancelled"))()
        when_imported("imported_late", lambda module: seen.append(module.value))
        cancel = when_imported("imported_late", lambda module: seen.append("second"))
        assert seen == []
        import_module("imported_late")
        cancel()
        when_imported("imported_late", lambda module: seen.append("at once"))
        del sys.modules["imported_late"]
        assert seen == [7, "second", "at once"]
        seen.clear()
