"""`fullres estimate` and `fullres verify` on unedited TensorFlow scripts, and `fullres doctor`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fullres.cli import main
from fullres.sizes import MIB
from fullres.tools.doctor import tensorflow_check
from fullres.tools.dry_run.parent import DryRuns

pytestmark = pytest.mark.slow

SESSION = """
import sys, numpy as np, tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
side = int(sys.argv[1])
images = tf.placeholder(tf.float32, [None, None, None, 1])
with tf.variable_scope("first"):
    x = tf.nn.conv2d(images, tf.get_variable("kernel", [3, 3, 1, 64]), 1, "SAME")
    x = tf.tanh(x)  # the largest
with tf.variable_scope("second"):
    x = tf.nn.avg_pool(x, 2, 2, "VALID")
    x = tf.nn.conv2d(x, tf.get_variable("kernel", [3, 3, 64, 2]), 1, "SAME")
loss = tf.reduce_mean(tf.square(tf.nn.dropout(x, rate=0.1)))
train = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
tf.gfile.DeleteRecursively("results")
tf.gfile.MakeDirs("results/new")
with tf.gfile.GFile("notes.txt", "a") as notes:
    notes.write(" and more")
assert tf.gfile.GFile("notes.txt").read().endswith(" and more")
with tf.train.MonitoredTrainingSession(checkpoint_dir="run") as session:
    while True:
        session.run(train, {images: np.random.rand(1, side, side, 1)})
"""
KERAS = """
import sys, numpy as np, tensorflow as tf, keras
side = int(sys.argv[1])
model = keras.Sequential([
    keras.Input((None, None, 1)),
    keras.layers.Conv2D(64, 3, padding="same", activation="tanh", name="first"),
    keras.layers.AveragePooling2D(2),
    keras.layers.Conv2D(2, 3, padding="same", name="second"),
    keras.layers.BatchNormalization(),
])
x, y = np.random.rand(2, side, side, 1), np.random.rand(2, side // 2, side // 2, 2)
model.save_weights("best.weights.h5")
model.save("new.keras")
tf.train.CheckpointManager(tf.train.Checkpoint(model), "run", max_to_keep=1).save()
tf.summary.create_file_writer("results")
tf.io.write_file("notes.txt", "other notes")
tf.io.TFRecordWriter("results/table").close()
"""
FIT = f"""{KERAS}
model.compile(keras.optimizers.Adam(), "mse", jit_compile=True)
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(1).cache("cache")
model.fit(data, epochs=10**6)  # the largest
"""
EAGER = f"""{KERAS}
optimizer = keras.optimizers.Adam()
while True:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x[:1], training=True) - y[:1]) ** 2)  # the largest
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
"""
SCRIPTS = {"session": SESSION, "fit": FIT, "eager": EAGER}
FILES = "notes.txt", "best.weights.h5", "results/table", "run/ckpt-1.index", "run/model.ckpt-0.meta"
FAULT = """
from fullres.ops.primitives.map import elementwise
from fullres.ops.registry import RULES
right = RULES["aten::avg_pool2d_backward"]
RULES["aten::avg_pool2d_backward"] = lambda *args: elementwise(lambda t: t * 1.05, right(*args))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def answer(tmp_path, monkeypatch, capsys):
    """Run a command on a script, and check that no file has changed."""

    def run(command, script, side, status=0):
        monkeypatch.chdir(tmp_path)
        for name in FILES:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text("a week of training")
        Path("train.py").write_text(script)
        before = contents(tmp_path)
        assert main.main([*command.split(), "--json", "train.py", str(side)]) == status
        assert contents(tmp_path) == before
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def known(monkeypatch):
    """Save the run that only finds out that the script is TensorFlow's."""
    monkeypatch.setattr(DryRuns, "framework", "tensorflow")


@pytest.mark.parametrize(
    "name", ["session", *[pytest.param(name, marks=pytest.mark.heavy) for name in ("fit", "eager")]]
)
def test_estimate_follows_the_shapes(name, answer, request):
    if name != "fit":
        request.getfixturevalue("known")
    found, activation = answer("estimate", SCRIPTS[name], 2048), 2048 * 2048 * 64 * 4
    assert (found["method"], found["notes"]) == ("shapes", [])
    # The backward op of tanh holds that result, its gradient and the gradient of its input.
    assert 3 * activation <= found["peak_bytes"] <= 5.5 * activation
    assert found["smallest_budget_bytes"] < activation
    weights = 4 * 9 * 64 * 3
    assert weights <= found["at_most"]["gradients_bytes"] <= weights + 400
    assert 2 * weights <= found["at_most"]["optimizer_bytes"] <= 2 * weights + 800
    line = next(n for n, text in enumerate(SCRIPTS[name].split("\n"), 1) if "largest" in text)
    named = [row for row in found["lines"] if row["where"] == f"train.py:{line}"]
    assert sum(row["held_bytes"] for row in named) >= activation
    assert name == "eager" or any("first" in row["inside"] for row in named)


@pytest.mark.heavy
@pytest.mark.usefixtures("known")
def test_estimate_runs_a_real_step_where_the_data_decides_a_shape(answer):
    choice = """
scores = tf.reshape(x, [-1])[:500]
boxes = tf.stack([scores, scores, scores + 1, scores + 1], 1)
x = tf.gather(scores, tf.image.non_max_suppression(boxes, scores, 9))
loss ="""
    found = answer("estimate", SESSION.replace("\nloss =", choice), 256)
    assert found["method"] == "real step"
    assert "`NonMaxSuppressionV3` returns at train.py:14" in found["notes"][0]
    assert 48 * MIB <= found["peak_bytes"] <= 88 * MIB


@pytest.mark.heavy
@pytest.mark.usefixtures("known")
def test_verify_names_the_variables_in_front_of_a_planted_fault(answer):
    found = answer("verify --tile 32KiB", FAULT + SESSION, 32, status=1)
    rows = [row for row in found["differences"] if row["kind"] == "gradients"]
    beyond = {row["name"]: row["difference"] > row["tolerance"] for row in rows}
    assert beyond == {"first/kernel": True, "second/kernel": False}
    assert all(row["noise"] > 0 for row in rows)
    assert found["dtype"] == "float32"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["fit", "eager"])
def test_verify_runs_keras_in_float64(name, answer):
    found = answer("verify", SCRIPTS[name], 32)
    assert (found["verdict"], found["dtype"], found["notes"]) == ("same", "float64", [])
    assert "convolution_backward" in found["ops_tiled"]
    rows = {row["name"].removeprefix("sequential/"): row for row in found["differences"]}
    assert rows["first/kernel"]["noise"] > 0
    assert {row["kind"] for row in rows.values()} == {"loss", "gradients", "buffers"}


@pytest.mark.heavy
def test_a_pytorch_program_that_makes_a_variable_in_tensorflow(answer):
    script = """
import tensorflow as tf, torch
tf.Variable(1.0)
layer = torch.nn.Conv2d(1, 64, 1)
optimizer = torch.optim.SGD(layer.parameters())
while True:
    layer(torch.rand(1, 1, 1024, 1024)).mean().backward()
    optimizer.step()
"""
    found = answer("estimate", script, 0)
    assert found["at_most"]["weights_bytes"] == 2 * 64 * 4


def test_the_doctors_step_is_tiled_and_exact():
    finding = tensorflow_check.judge(tensorflow_check._compare("cpu"), torch.device("cpu"))
    assert not finding.is_problem, finding.text


@pytest.mark.heavy
def test_the_doctor_trains_a_step_in_a_process_of_its_own():
    (finding,) = tensorflow_check.examine(torch.device("cpu"))
    assert not finding.is_problem, finding.text
    assert finding.facts["ops_tiled"] > 0


@pytest.mark.heavy
@pytest.mark.usefixtures("known")
def test_estimate_ends_the_step_of_a_graph_from_a_file(answer, tmp_path):
    saving = SESSION.partition("tf.gfile")[0] + "tf.train.export_meta_graph('graph.meta')"
    subprocess.run([sys.executable, "-c", saving, "0"], cwd=tmp_path, check=True)
    script = """
import numpy as np, tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
tf.train.import_meta_graph("graph.meta")
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    while True:
        session.run("Adam", {"Placeholder:0": np.ones((1, 512, 512, 1))})
"""
    assert answer("estimate", script, 0)["peak_bytes"] >= 3 * 64 * MIB


@pytest.mark.gpu
@pytest.mark.usefixtures("known")
def test_verify_swaps_on_a_gpu(answer):
    found = answer("verify --tile 64KiB", SESSION, 64)
    assert found["verdict"] == "same"
    assert found["swapped_bytes"] >= MIB
