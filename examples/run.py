"""Installs what an example needs into an environment of its own, and runs it inside a budget.

    python examples/run.py deeplabcut
    python examples/run.py --budget 1GiB pspnet --data ADE20K/training --table classes.csv
    python examples/run.py --plain dannce --voxels 32

Options before the name are this script's, and the rest are the example's. The tools pin libraries
that exclude each other, so each gets an environment, which the next run reuses. It also sees the
packages of the Python that runs this script: your PyTorch is neither downloaded again nor changed.
"""

import argparse
import ast
import json
import os
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CONDAS = ("micromamba", "mamba", "conda")


@dataclass(frozen=True)
class Example:
    script: str
    budget: str
    pip: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()


def detectron2_build() -> str:
    return "cuda*" if shutil.which("nvidia-smi") else "cpu*"


EXAMPLES = {
    "deeplabcut": Example("train_deeplabcut.py", "1GiB", ("deeplabcut>=3.0,<4",)),
    "dannce": Example("train_dannce.py", "2GiB", ("keras>=3",)),
    "faster-rcnn": Example("train_faster_rcnn.py", "2GiB", ("timm", "torchvision")),
    "detectron2": Example(
        "train_detectron2.py",
        "1536MiB",
        ("opencv-python-headless",),  # RandomRotation needs it, and Detectron2 does not ask for it
        conda=("python=3.12", "pip", "pytorch>=2.10", f"detectron2=0.6={detectron2_build()}"),
    ),
    "pspnet": Example("train_pspnet.py", "1GiB", ("segmentation-models-pytorch",)),
    "tensorflow": Example(
        "keras_from_tensorflow.py",
        "512MiB",
        ("keras>=3", "tf-keras", "tensorflow" if sys.platform == "darwin" else "tensorflow-cpu"),
    ),
}


def call(*command: str | Path) -> str:
    """Runs one step of an installation, and gives what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis failed, for the reason above: {' '.join(words)}")
    return done.stdout.strip()


def interpreter(example: Example, folder: Path) -> Path:
    if sys.platform != "win32":
        return folder / "bin" / "python"
    return folder / "python.exe" if example.conda else folder / "Scripts" / "python.exe"


def create_with_conda(example: Example, folder: Path) -> None:
    tool = next(filter(None, map(shutil.which, CONDAS)), None)
    if tool is None:
        sys.exit(f"{example.script} needs conda-forge. Put one of {', '.join(CONDAS)} on PATH.")
    verb = "install" if (folder / "conda-meta").is_dir() else "create"
    call(tool, verb, "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *example.conda)


def create_with_venv(example: Example, folder: Path) -> None:
    call(sys.executable, "-m", "venv", folder)
    query = "import sysconfig; print(ascii(sysconfig.get_path('purelib')))"
    packages = ast.literal_eval(call(interpreter(example, folder), "-c", query))
    ours = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    # --system-site-packages would skip this Python's packages if it is itself in a venv.
    Path(packages, "inherited.pth").write_text(f"import sys; sys.path += {ours!a}\n")


def install(example: Example, folder: Path) -> Path:
    """The environment's Python. The receipt is written last, so a broken install is redone."""
    python, receipt = interpreter(example, folder), folder / "installed.json"
    wanted = json.dumps([example.pip, example.conda, str(HERE), sys.executable])
    if receipt.is_file() and receipt.read_text() == wanted:
        return python
    print(f"Installing into {folder}. This takes a few minutes, once.", file=sys.stderr)
    (create_with_conda if example.conda else create_with_venv)(example, folder)
    call(python, "-m", "pip", "install", "--editable", HERE.parent, *example.pip)
    receipt.write_text(wanted)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--budget", metavar="SIZE", help="default: the one in the example's guide")
    how.add_argument("--plain", action="store_true", help="run without fullres, to compare")
    how.add_argument("--install-only", action="store_true", help="print the environment's Python")
    parser.add_argument("--tile", metavar="SIZE", help="force tiles, even of work that would fit")
    parser.add_argument(
        "--environments", type=Path, default=HERE.parent / ".venv-examples", metavar="FOLDER"
    )
    parser.add_argument("name", choices=EXAMPLES)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the example's own, or --help")
    args = parser.parse_args()
    if args.plain and args.tile:
        parser.error("a plain run has no tiles: leave out --plain or --tile")

    example = EXAMPLES[args.name]
    python = install(example, args.environments.resolve() / args.name)
    if args.install_only:
        print(python)
        return 0
    launcher = ["-m", "fullres", "run", "--budget", args.budget or example.budget]
    launcher += ["--tile", args.tile] if args.tile else []
    command = [python, *([] if args.plain else launcher), HERE / example.script, *args.flags]
    # As activation would: on Windows, conda's libraries are found through PATH.
    folders = [python.parent, *[python.parent / "Library" / "bin"] * (sys.platform == "win32")]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    try:
        return subprocess.run(command, env=os.environ | {"PATH": path}).returncode
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
