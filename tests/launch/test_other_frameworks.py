"""`fullres run` on JAX: on a stand-in with its layout, and on the real one."""

import pytest
from trainers.comparing import python

WATCH = """
import runpy
from fullres.launch.other_frameworks import OtherFrameworks
OtherFrameworks().install()
runpy.run_path("train.py")
"""
STAND_INS = {
    "jax/__init__.py": "grad = value_and_grad = lambda f: f\nvjp = lambda f, x: f(x)",
}
TORCH = "import torch\n(torch.ones(10**6, requires_grad=True) * 2).sum().backward()\n"


@pytest.fixture
def stand_ins(tmp_path):
    for name, source in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)


def run(source, folder, *how):
    (folder / "train.py").write_text(source)
    return python(*how or ("-m", "fullres", "run", "--tile=1MiB", "train.py"), cwd=folder)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("call", "framework"),
    [
        ("jax.value_and_grad(abs)(-3)", "JAX"),
        ("jax.vjp(abs, -3)", "JAX"),
        ("jax.grad(abs) and 3", None),
    ],
)
def test_a_gradient_gives_one_notice_and_an_import_none(call, framework, tmp_path):
    done = run(f"import jax\nprint({call}, {call})", tmp_path, "-c", WATCH)
    assert done.stdout == "3 3\n"
    notices = [f"trains in {framework}," in line for line in done.stderr.splitlines()]
    assert notices == ([True] if framework else [])


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.slow
def test_the_notice_takes_the_place_of_the_report(tmp_path):
    lines = run("import jax\njax.grad(abs)(1)", tmp_path).stderr.splitlines()
    assert len(lines) == 2
    assert all("cannot apply" in line and "docs/tensorflow.md" in line for line in lines)


FIT = """
import os
os.environ["KERAS_BACKEND"] = {!r}
import keras, numpy
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(numpy.ones((4, 2)), numpy.ones(4), verbose=0)
"""


@pytest.mark.heavy
def test_the_real_jax(tmp_path):
    assert "trains in JAX," in run(FIT.format("jax"), tmp_path).stderr.splitlines()[-1]


@pytest.mark.heavy
def test_training_in_torch_beside_the_real_frameworks(tmp_path):
    log = run(f"import jax, tensorflow as tf\ntf.constant(1) + 1\n{TORCH}", tmp_path).stderr
    assert "cannot apply" not in log
    assert "mul" in log.partition("\n  tiled ")[2]
