import ast
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]


def test_the_training_examples_never_import_fullres(example):
    scripts = {FOLDER / entry.script for entry in example("run").EXAMPLES.values()}
    assert scripts < set(FOLDER.glob("*.py"))
    training = set(FOLDER.glob("*.py")) - {FOLDER / "segment_slide.py"}  # which shows `imread`
    imported = {name for path in training for name in imports_of(path)}
    assert "torch" in imported
    assert "fullres" not in imported


def test_a_failed_install_is_redone_and_a_finished_one_is_not(example, tmp_path, monkeypatch):
    run, attempts = example("run"), []

    def pip(*command):
        attempts.append(command[-1])
        if len(attempts) == 1:
            raise SystemExit("no network")

    monkeypatch.setattr(run, "create_with_venv", lambda *_: None)
    monkeypatch.setattr(run, "call", pip)
    old, new = (run.Example("a.py", "1GiB", (pin,)) for pin in ("a==1", "a==2"))
    with pytest.raises(SystemExit, match="no network"):
        run.install(old, tmp_path)
    for entry in (old, old, new):
        run.install(entry, tmp_path)
    assert attempts == ["a==1", "a==1", "a==2"]


def test_only_a_run_on_generated_data_is_thrown_away(example, tmp_path):
    output_folder = example("flags").output_folder
    with output_folder(None, own_data=False) as folder:
        assert folder.is_dir()
    assert not folder.exists()
    with output_folder(tmp_path / "a" / "b", own_data=True) as folder:
        pass
    assert folder.is_dir()
    with pytest.raises(SystemExit, match="--output"), output_folder(None, own_data=True):
        pass


@pytest.mark.parametrize("launcher", [[], ["-u"]])
def test_a_tools_own_command_runs_beside_its_data(example, tmp_path, monkeypatch, capfd, launcher):
    run = example("run")
    (tmp_path / "data.py").write_text(
        "open('tool.py', 'w').write('import os, sys\\n'"
        ' \'print(os.path.samefile(os.environ["WHERE"], "."), sys.argv[1:]); sys.exit(3)\')'
    )
    monkeypatch.setattr(run, "HERE", tmp_path)
    entry = run.Example("data.py", "1GiB", command="-m tool a", variables={"WHERE": "{folder}"})
    assert run.train(entry, Path(sys.executable), launcher, ["b"]) == 3
    assert capfd.readouterr().out.strip() == "True ['a', 'b']"
