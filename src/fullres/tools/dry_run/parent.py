"""Starts a dry run, and clears up after it. It does not import PyTorch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...errors import FullresError, UsageError
from ...launch import resolve
from ...launch.torch_install import require_torch
from .file_sandbox import remove_new_files

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from fullres.tools.dry_run.child import main; main(sys.argv[1])"
)
_LAUNCHERS = ("torch.distributed.", "accelerate.commands.", "deepspeed.")
_TAIL = 30  # lines


class ProgramFailed(FullresError):
    def __init__(self, message: str, output: str, facts: dict[str, Any]) -> None:
        super().__init__(message)
        self.output, self.facts = output, facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] {resolve.USAGE}"
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    parser.add_argument(
        "--show-output",
        action="store_true",
        help="pass the program's own output on to standard error, and let it read input",
    )
    resolve.add_arguments(parser)


class DryRuns:
    """Runs one program, each time in a fresh process, since a program can only start once."""

    framework: str | None = None  # until the program shows that it is not PyTorch's

    def __init__(self, args: argparse.Namespace) -> None:
        self._program, self._shown = resolve.locate(args), args.show_output
        self._name = args.subcommand
        source = self._program.source
        if source.startswith(_LAUNCHERS) or os.path.basename(source) == "deepspeed":
            raise UsageError(
                "This launcher trains in other processes, where fullres cannot stop the step. "
                "Name the script that it starts."
            )

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a folder for all runs. A failure's output is shown only if it ends the command."""
        with tempfile.TemporaryDirectory(prefix="fullres-", ignore_cleanup_errors=True) as folder:
            self._folder = Path(folder)
            try:
                yield self._folder
            except ProgramFailed as failure:
                if failure.output:
                    print(failure.output, file=sys.stderr)
                raise

    def run(self, doing: str, entry: str, /, **options: Any) -> dict[str, Any]:
        """Call `entry` ("module:name") in a child, and return what it hands to `Child.finish`."""
        print(f"fullres {self._name}: {doing}", file=sys.stderr, flush=True)
        while "framework" in (result := self._start(entry, options)):
            self.framework = result["framework"]
        return result

    def _start(self, entry: str, options: dict[str, Any]) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp(prefix="", dir=self._folder))
        job = {"entry": entry, "options": options, "program": asdict(self._program)}
        (folder / "job").write_text(json.dumps({**job, "framework": self.framework}), "utf-8")
        (folder / "tmp").mkdir()
        # The dry run is no experiment to be tracked, and sets must keep their order between runs.
        environment = {"PYTHONHASHSEED": "0", **os.environ, "WANDB_MODE": "disabled"}
        environment |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp"))
        environment |= {"PYTHONIOENCODING": "utf-8"} if not self._shown else {}
        try:
            with open(folder / "output", "wb") as output:
                status = subprocess.run(
                    [sys.executable, "-u", "-c", _START, str(folder), *sys.path],
                    stdin=None if self._shown else subprocess.DEVNULL,
                    stdout=2 if self._shown else output,
                    stderr=subprocess.STDOUT,
                    env=environment,
                ).returncode
        finally:
            remove_new_files(folder)
        if (folder / "result").exists():
            result: dict[str, Any] = json.loads((folder / "result").read_text("utf-8"))
        else:
            require_torch()  # which this process has had no need of so far
            how = f"was killed by signal {-status}" if status < 0 else f"died with status {status}"
            why = " The system does that when memory runs out." if status == -9 else ""
            failure = f"The program {how} before its first step ended.{why}"
            result = {"failure": failure, "died": True}
        if "failure" in result:
            lines = (folder / "output").read_text("utf-8", "replace").splitlines()
            raise ProgramFailed(result["failure"], "\n".join(lines[-_TAIL:]), result)
        return result
