import os
import subprocess
import sys

import pytest

from fullres import __version__
from fullres.cli import main


def fullres(*arguments, cwd=None):
    """Runs the command, and asserts that it answers without PyTorch."""
    command = [sys.executable, "-X", "importtime", "-m", "fullres", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    lines = done.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    assert "argparse" in imported
    assert "torch" not in imported
    return done.returncode, done.stdout, [s for s in lines if not s.startswith("import time:")]


@pytest.mark.parametrize("subcommand", [[], *([name] for name in main._SUBCOMMANDS)], ids=str)
def test_help(subcommand):
    status, out, errors = fullres(*subcommand, "--help")
    assert (status, errors) == (0, [])
    assert out.startswith(" ".join(["usage: fullres", *subcommand]))


def test_version():
    assert fullres("--version") == (0, f"fullres {__version__}\n", [])


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as EINVAL")
@pytest.mark.parametrize("arguments", ["explain log", "explain --json log", "--help", "--version"])
def test_a_closed_pipe_ends_the_command_quietly(tmp_path, arguments):
    (tmp_path / "log").write_text("Killed\n")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fullres", *arguments.split()]
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            command, stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path, env=buffered
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_no_subcommand_lists_them(capsys):
    assert main.main([]) == 2
    listing = capsys.readouterr().err
    assert all(name in listing for name in main._SUBCOMMANDS)


def test_explain(tmp_path, capsys):
    (tmp_path / "log").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert main.main(["explain", str(tmp_path / "log")]) == 0
    assert "2 GiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "invalid choice"),
        ("run", "Name the program"),
        ("run --budget", "expected one argument"),
        ("run --budget lots ok.py", "'lots'"),
        ("run --host-limit 200% ok.py", "host limit"),
        ("run --disk-limit x ok.py", "disk limit"),
        ("run --tile auto ok.py", "tile"),
        ("run --spill-dir ok.py/below ok.py", "spill folder"),
        ("run missing.py", "Cannot find missing.py"),
        ("run -m missing.module", "No module named missing.module"),
        ("run -m ok.py", "Leave out -m"),
        ("run python ok.py", "Leave out `python`"),
        ("run .", "no __main__.py"),
        ("estimate", "Name the program"),
        ("estimate --card 8 ok.py", "with the unit"),
        ("estimate -m torch.distributed.run ok.py", "other processes"),
        ("verify --seed -1 ok.py", "The seed"),
        ("demo missing.png", "Cannot read missing.png"),
        ("demo ok.py", "as an image"),
        ("demo --budget lots", "'lots'"),
        ("demo --steps 0", "at least 1"),
        ("doctor --spill-dir ok.py/below", "spill folder"),
        ("explain missing.log", "missing.log"),
    ],
)
def test_bad_input_is_one_line(tmp_path, arguments, message):
    (tmp_path / "ok.py").write_text("print('ran')")
    status, out, (line,) = fullres(*arguments.split(), cwd=tmp_path)
    assert (status, out) == (2, "")
    assert message in line
