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
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEVICE = "cuda" if shutil.which("nvidia-smi") else "cpu"
CONDAS = ("micromamba", "mamba", "conda")


@dataclass(frozen=True)
class Example:
    script: str
    budget: str
    pip: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()
    # A tool may train through a command of its own. The script then only writes data for it. Both
    # run in a temporary folder, which `{folder}` stands for in the variables.
    command: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    python: str = ""  # the only version of Python that the packages are made for
    # These come without their requirements, most of which training never imports.
    alone: tuple[str, ...] = ()


def with_old_tensorflow(script: str, *pip: str, alone: tuple[str, ...] = ()) -> Example:
    """These tools need Keras 2, and 2.10 is the last TensorFlow for a GPU on native Windows."""
    pip = "tensorflow==2.10.*", "numpy<1.24", *pip
    return Example(script, "2GiB", pip, python="3.10", alone=alone)


EXAMPLES = {
    "cellpose": Example(
        "data_for_cellpose.py",
        "768MiB",
        ("cellpose>=3.1,<4",),
        command="-m cellpose --train --dir cells --pretrained_model None --chan 0 --n_epochs 1 "
        "--batch_size 8 --verbose" + " --use_gpu" * (DEVICE == "cuda"),
        variables={"CELLPOSE_LOCAL_MODELS_PATH": "{folder}/models"},
    ),
    "ultralytics": Example(
        "data_for_ultralytics.py",
        "768MiB",
        ("ultralytics>=8.3",),
        command="yolo train data=cells.yaml model=yolo11n.yaml imgsz=1280 batch=2 epochs=1 "
        "workers=0 plots=False project=runs",
        variables={"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": "{folder}/settings"},
    ),
    "nnunet": Example(
        "data_for_nnunet.py",
        "448MiB",
        ("nnunetv2>=2.8",),
        command=f"nnUNetv2_train 1 3d_fullres 0 -tr BriefTrainer -device {DEVICE}",
        variables={
            "nnUNet_raw": "{folder}/raw",
            "nnUNet_preprocessed": "{folder}/preprocessed",
            "nnUNet_results": "{folder}/results",
            "nnUNet_extTrainer": "{folder}/trainers",
            "nnUNet_n_proc_DA": "1",
            "nnUNet_def_n_proc": "1",
        },
    ),
    "deeplabcut-tf": with_old_tensorflow(
        "train_deeplabcut_tf.py", "deeplabcut[tf]==2.3.11", "opencv-python<4.12"
    ),
    "dannce-tf": with_old_tensorflow(
        "train_dannce_tf.py",
        *["attrs", "imageio[ffmpeg]", "matplotlib", "opencv-python-headless<4.12", "pyyaml"],
        "scikit-image",
    ),
    "faster-rcnn-tf": with_old_tensorflow(
        "train_faster_rcnn_tf.py",
        *["gin-config", "lvis", "matplotlib", "opencv-python<4.12", "pandas", "pycocotools"],
        *["pyyaml", "scipy", "tensorflow-addons==0.19.*", "tensorflow-io==0.27.*", "tf-slim"],
        "typeguard<3",
        alone=("tf-models-official==2.10.*",),
    ),
    "pspnet-tf": with_old_tensorflow("train_pspnet_tf.py", "scipy"),
    "stardist": Example(
        "train_stardist_tf.py",
        "1GiB",
        ("stardist", "tensorflow" if sys.platform == "darwin" else "tensorflow-cpu"),
    ),
    "deeplabcut": Example("train_deeplabcut.py", "1GiB", ("deeplabcut>=3.0,<4",)),
    "dannce": Example("train_dannce.py", "2GiB", ("keras>=3",)),
    "faster-rcnn": Example("train_faster_rcnn.py", "2GiB", ("timm", "torchvision")),
    "detectron2": Example(
        "train_detectron2.py",
        "1536MiB",
        ("opencv-python-headless",),  # RandomRotation needs it, and Detectron2 does not ask for it
        conda=("python=3.12", "pip", "pytorch>=2.7", f"detectron2=0.6={DEVICE}*"),
    ),
    "pspnet": Example("train_pspnet.py", "1GiB", ("segmentation-models-pytorch",)),
    "tensorflow": Example(
        "keras_from_tensorflow.py",
        "512MiB",
        ("keras>=3", "tf-keras", "tensorflow" if sys.platform == "darwin" else "tensorflow-cpu"),
    ),
}


def call(*command: str | Path) -> str:
    """Run one step of an installation, and return what it printed."""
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
    """Return the environment's Python. A broken install has no receipt, and is done again."""
    python, receipt = interpreter(example, folder), folder / "installed.json"
    wanted = json.dumps([example.pip + example.alone, example.conda, str(HERE), sys.executable])
    if receipt.is_file() and receipt.read_text() == wanted:
        return python
    if example.python not in ("", "{}.{}".format(*sys.version_info)):
        sys.exit(f"{example.script} needs Python {example.python}. Run this script with that one.")
    print(f"Installing into {folder}. This takes a few minutes, once.", file=sys.stderr)
    (create_with_conda if example.conda else create_with_venv)(example, folder)
    call(python, "-m", "pip", "install", "--editable", HERE.parent, *example.pip)
    if example.alone:
        call(python, "-m", "pip", "install", "--no-deps", *example.alone)
    receipt.write_text(wanted)
    return python


def train(example: Example, python: Path, launcher: list[str], flags: list[str]) -> int:
    """Run the example behind the launcher, if there is one, and return its exit status."""
    # On Windows, conda's libraries are found through PATH, which activation would set.
    folders = [python.parent, *[python.parent / "Library" / "bin"] * (sys.platform == "win32")]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    env, script = os.environ | {"PATH": path}, HERE / example.script
    if not example.command:
        return subprocess.run([python, *launcher, script, *flags], env=env).returncode
    words = example.command.split()
    if launcher or words[0] == "-m":
        words = [str(python), *launcher, *words]
    else:
        words[0] = str(python.with_name(words[0]))
    with tempfile.TemporaryDirectory() as folder:
        env |= {name: value.format(folder=folder) for name, value in example.variables.items()}
        status = subprocess.run([python, script], cwd=folder, env=env).returncode
        return status or subprocess.run([*words, *flags], cwd=folder, env=env).returncode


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
    try:
        return train(example, python, [] if args.plain else launcher, args.flags)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
