"""On a GPU a graph is recorded once and replayed, and its variables stay there between calls.

Without a GPU, the CPU stands in for one.
"""

import gc
import re
import signal
from contextlib import nullcontext, suppress
from inspect import signature

import numpy as np
import pytest
import tensorflow as tf
import torch
from harness import engine
from tensorflow_harness import SHAPE, TILE, Network, as_on_a_gpu, assert_same, flat, random, v1
from torch.utils._python_dispatch import TorchDispatchMode

import fullres
from fullres.compat.patch import wrapped
from fullres.diagnostics.report.collect import gather
from fullres.dispatch.session import Session
from fullres.tensorflow.core import tf_private
from fullres.tensorflow.interpreter import placement
from fullres.tensorflow.interpreter import program as programs
from fullres.tensorflow.ops import UPDATES, philox
from fullres.tensorflow.resources import cpu_time

from .test_functions import MIDDLES
from .test_keras import X, Y, build, fit, keras  # noqa: F401
from .test_sessions import MIDDLES as SESSION_MIDDLES
from .test_sessions import graph, images, network

BATCHES = [random(2, side, 20, 3, seed=i) * (1 + i) for i, side in enumerate([18, 18, 16, 18])]
HALVES = [pytest.param(name, marks=pytest.mark.heavy) for name in ("float16", "bfloat16")]
WEIGHT = 3, 3, 8, 8


def check(program, device, tolerance=1e-10, **options):
    """Assert that `program()` returns what it does without a budget, and return the counts."""
    tf.random.set_seed(1)
    want = flat(program())
    tf.random.set_seed(1)
    with as_on_a_gpu(device, **options) as counts:
        got = flat(program())
    assert_same(got, want, tolerance)
    assert counts["recorded"]
    return counts


def stepper(net, loss=None):
    specs = [tf.TensorSpec([None] * 3 + [3], tf.float64)]
    return tf.function(lambda x: net.step(x, loss), input_signature=specs, autograph=False)


def chosen(net, x):
    """Its shapes depend on its values."""
    y = net.second(x)
    picked = tf.boolean_mask(y, y[..., 0] > 0.5)
    return y * tf.reduce_mean(picked[: tf.reduce_sum(tf.cast(y > 0.99, tf.int32)) // 9 + 1])


@pytest.mark.parametrize("middle", [*MIDDLES, "chosen"])
def test_a_function_trains_exactly(middle, device):
    def program():
        net, run = Network(), MIDDLES.get(middle, chosen)
        step = stepper(net, lambda x: net.loss(x, lambda y: run(net, y)))
        return [step(x) for x in BATCHES], net.weights

    check(program, device, tile=TILE if middle in ("dropout", "nested") else None)


@pytest.mark.parametrize("middle", ["branch", "loop", "dropout", "python", "averaged"])
@pytest.mark.parametrize("resources", [False, True], ids=["references", "resources"])
def test_a_session_trains_exactly(middle, resources, device):
    def program():
        with graph(), v1.Session() as session:
            loss = network(x := images(), SESSION_MIDDLES.get(middle, averaged), resources)
            step = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.create_global_step())
            session.run(v1.global_variables_initializer())
            losses = [session.run([step, loss], {x: batch})[1] for batch in BATCHES]
            return losses, session.run(v1.global_variables())

    counts = check(program, device, tile=TILE if middle == "dropout" else None)
    assert counts["D2H", WEIGHT] == 3  # a weight and its two slots


def averaged(layer, x):
    mean = v1.Variable(np.zeros(8), trainable=False, use_resource=False)
    return layer(x - tf.stop_gradient(v1.assign_add(mean, tf.reduce_mean(x, [0, 1, 2]))))


@pytest.mark.heavy
@pytest.mark.parametrize("compiles", [False, True], ids=["plain", "jit"])
def test_keras_trains_exactly(keras, compiles, device):  # noqa: F811
    if compiles and keras.__version__ < "3":
        pytest.skip("XLA ignores the seeds of its dropout")

    def program():
        model, seen = build(keras, jit_compile=compiles), []
        look = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(model.get_weights())
        )
        fit(model, X, Y, batch_size=2, epochs=2, callbacks=[look])
        model.set_weights(seen[0])
        return seen, model.predict(X, 2, verbose=0)

    check(program, device, 1e-9, tile=TILE if compiles else None)


def test_later_steps_translate_nothing_and_move_no_weight(device):
    with as_on_a_gpu(device) as counts:
        net = Network()
        step, predict = stepper(net), tf.function(net.loss)
        step(BATCHES[0]), step(BATCHES[0]), predict(BATCHES[0])
        assert counts["H2D", WEIGHT] == 1
        counts.clear()
        step(BATCHES[1]), predict(BATCHES[1])
        assert set(counts) == {("H2D", SHAPE), ("D2H", ())}


def saved(net, folder):
    path = tf.train.Checkpoint(net=net).save(str(folder / "net"))
    tf.train.Checkpoint(net=(other := Network())).restore(path)
    return other.weights


def exported(net, folder):
    tf.saved_model.save(net, str(folder))
    return list(tf.saved_model.load(str(folder)).weights)


def by_an_alias(net, _):
    handle = tf.identity(net.weights[1].handle)
    tf.raw_ops.AssignAddVariableOp(resource=handle, value=np.ones(WEIGHT))
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float64)


USES = {
    "numpy": lambda net, _: [weight.numpy() for weight in net.weights],
    "operand": lambda net, _: tf.raw_ops.Mul(x=net.weights[1], y=net.weights[1]),
    "list of operands": lambda net, _: tf.raw_ops.AddN(inputs=[net.weights[1]] * 2),
    "assign": lambda net, _: net.weights[1].assign(np.full(WEIGHT, 0.1)) + 0,
    "assign a slice": lambda net, _: net.weights[1][0].assign(np.zeros(WEIGHT[1:])) + 0,
    "gather": lambda net, _: tf.gather(net.weights[2], [1, 3]),
    "small function": lambda net, _: tf.function(
        lambda: net.weights[2].assign(net.weights[2] / 2)
    )(),
    "python in a graph": lambda net, _: tf.function(
        lambda: tf.py_function(lambda: net.weights[1] * 2, [], tf.float64)
    )(),
    "checkpoint": saved,
    "saved model": exported,
    "alias": by_an_alias,
}


@pytest.mark.parametrize(
    "use", [pytest.param(use, marks=[pytest.mark.heavy] * (use == "saved model")) for use in USES]
)
def test_tensorflow_sees_and_changes_the_latest_values(use, device, tmp_path):
    def program():
        step = stepper(net := Network())
        return [(step(x), flat(USES[use](net, tmp_path))) for x in BATCHES[:2]], step(BATCHES[0])

    check(program, device)


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "from before the budget"])
def test_a_data_set_reads_the_latest_values(is_older, device):
    def begin():
        net = Network()
        data = tf.data.Dataset.range(9).map(lambda _: net.weights[1] + 0)
        options = tf.data.Options()
        options.autotune.enabled = False  # It would read ahead.
        return net, iter(data.with_options(options))

    def go_on(net, elements):
        step = stepper(net)
        return flat([(step(x), next(elements)) for x in BATCHES])

    want, older = go_on(*begin()), begin()
    with as_on_a_gpu(device):
        assert_same(go_on(*(older if is_older else begin())), want)


@pytest.mark.parametrize("error", [None, KeyError])
def test_the_end_of_the_budget_leaves_the_weights_in_tensorflow(error, device):
    want, got = (tf.Variable(random(200, 200)) for _ in range(2))
    step = tf.function(lambda weight: weight.assign_add(weight @ weight)[0, 0])
    step(want)
    with suppress(KeyError), as_on_a_gpu(device, tile=TILE):
        step(got)
        assert engine().storages.virtual_bytes >= 200 * 200 * 8
        if error:
            raise error
    assert_same(flat(got), flat(want))


def test_a_session_saves_restores_and_outlives_the_budget(device, tmp_path):
    def program(budget):
        with graph(), v1.Session() as session:
            loss = network(x := images())
            step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
            saver, variables = v1.train.Saver(), v1.global_variables()
            read = session.make_callable(variables)
            session.run(v1.global_variables_initializer())
            with budget:
                session.run(step, {x: BATCHES[0]})
                path = saver.save(session, str(tmp_path / "net"))
                session.run(step, {x: BATCHES[1]})
                seen = [
                    read(),
                    session.partial_run(session.partial_run_setup(variables, []), variables),
                ]
                saver.restore(session, path)
                session.run(step, {x: BATCHES[2]})
            return flat((seen, read()))

    assert_same(program(as_on_a_gpu(device)), program(nullcontext()))


def test_one_function_serves_other_variables_and_the_same_one_twice(device):
    def program():
        a, b = (tf.Variable(random(8, 8, seed=i)) for i in range(2))

        @tf.function
        def step(first, second):
            first.assign_add(first @ second / 9)
            return second.assign_sub(first @ second / 9) + 0

        return [step(*pair) for pair in [(a, b), (b, a), (a, a), (a, b)]], a, b

    check(program, device)


def test_a_model_that_ends_takes_its_weights_off_the_gpu(device):
    with as_on_a_gpu(device):
        held = []
        for _ in range(3):
            weight = tf.Variable(random(200, 200))
            tf.function(lambda weight=weight: weight.assign_add(weight @ weight))()
            del weight
            gc.collect()
            held.append(engine().storages.nbytes)
    assert 0 < held[-1] <= held[1]


@pytest.mark.parametrize("name", [name for name in UPDATES if name.startswith("Resource")])
@pytest.mark.parametrize("nesterov", [False, True])
def test_an_optimiser_op(name, nesterov, device):
    op, count = getattr(tf.raw_ops, name), UPDATES[name].variables
    parameters = signature(op).parameters
    required = [key for key, each in parameters.items() if each.default is each.empty]
    if nesterov and "use_nesterov" not in parameters:
        pytest.skip("it has no such option")

    def program():
        variables = [tf.Variable(i + 1 + random(4, 4, seed=i) / 9) for i in range(count)]

        @tf.function
        def step():
            grad = tf.sin(variables[0] @ variables[0])
            given = {key: tf.constant(0.9 - i / 20, tf.float64) for i, key in enumerate(required)}
            given |= {key: each.handle for key, each in zip(required, variables)}
            given |= {key: grad for key in ("grad", "delta", "updates") if key in given}
            given |= {"indices": [3, 0, 3, 1]} if "indices" in given else {}
            op(**given, **{"use_nesterov": True} if nesterov else {})

        step(), step(), step()
        return variables

    assert not check(program, device)[name]


@pytest.mark.parametrize("tile", [None, 1024])
def test_an_optimisers_calls_are_merged_across_weights(tile, device):
    functions = []

    def noted(original, step, registers):
        functions.append(step.function.__name__)
        return original(step, registers)

    def program():
        net, rate = Network(), tf.Variable(0.1, dtype=tf.float64)
        squares = [tf.Variable(tf.ones_like(weight)) for weight in net.weights]

        @tf.function(autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                loss = net.loss(x)
            gradients = tape.gradient(loss, net.weights)
            rate.assign(rate * 0.9)
            for i, (weight, square, grad) in enumerate(zip(net.weights, squares, gradients)):
                square.assign_add((tf.square(grad) - square) * (0.1, 0.1, 0.3)[i])
                weight.assign_sub(rate * grad / (tf.sqrt(square) + 1e-3))
                weight.assign((1 - weight) / 3 + 2 / (square + tf.reduce_mean(square, 0)) / 99)

        for _ in range(4):
            step(BATCHES[0])
        return net.weights, squares

    with wrapped(programs, "_arguments", noted):
        check(program, device, tile=tile)
    assert "sqrt" not in functions
    assert functions.count("_foreach_sqrt.default") == 3


def test_the_engine_sees_the_same_ops_in_a_recording_and_a_replay(device):
    """Otherwise the trace of one is no plan for the other."""

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.__name__)
            return op(*args, **kwargs or {})

    def middle(net, x):
        return net.second(x * tf.reduce_mean(tf.sin(net.weights[2])))

    runs = []
    with as_on_a_gpu(device, tile=TILE):
        net = Network()
        step = stepper(net, lambda x: net.loss(x, lambda y: middle(net, y)))
        for _ in range(2):
            runs.append(names := [])
            with Seen():
                step(BATCHES[0])
    first, second = (
        re.findall(r"\b(?:conv\w+|sin|div|mul)\b", " ".join(each).rpartition("_backward")[0])
        for each in runs
    )
    assert first == second
    assert "mul" in first
    assert "sin" not in first


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_step_that_fails_at_any_point_changes_all_variables_or_none(failure, device):
    calls, stop = [], 0

    def failing(original, *arguments):
        calls.append(None)
        if len(calls) == stop:
            if failure is MemoryError:
                raise failure
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with as_on_a_gpu(device), wrapped(programs, "_store", failing):
        step = stepper(net := Network())
        step(BATCHES[0]), step(BATCHES[0]), calls.clear(), step(BATCHES[0])
        before, count = flat(net.weights), len(calls)
        for stop in (1, count // 2, count - 3, count):  # noqa: B007
            calls.clear()
            with pytest.raises(failure):
                step(BATCHES[0])
            assert_same(flat(net.weights), before, tolerance=0)


def test_the_engine_takes_over_where_a_kernel_runs_out_of_memory(device):
    calls, ooms = [], []

    def out_of_memory(original, step, registers):
        calls.append(None)
        if len(calls) % 23 == 0 and Session.current.is_inside():
            ooms.append(None)
            raise torch.OutOfMemoryError
        return original(step, registers)

    def program():
        step = stepper(net := Network())
        return [step(BATCHES[0]) for _ in range(6)], net.weights

    with wrapped(programs, "_arguments", out_of_memory):
        check(program, device)
    assert len(ooms) > 3


DRAWS = {
    "uniform": tf.raw_ops.StatelessRandomUniformV2,
    "normal": tf.raw_ops.StatelessRandomNormalV2,
}


def skip_what_xla_lacks(dtype, compiles):
    if compiles and dtype == "float16" and tf.__version__.startswith("2.10"):
        pytest.skip("this release cannot compile such a draw")


@pytest.mark.parametrize("counter", [0, 2**32 - 5, 2**64 - 7, 2**128 - 3, 0xC0FFEE << 104])
def test_philox_gives_the_words_of_tensorflow(counter, device):
    key, halves = 0xFEDCBA9876543210, np.uint64(divmod(counter, 2**64)[::-1])
    want = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[20, 4], key=np.uint64([key]), counter=halves, alg=1, dtype=tf.int32
    )
    assert torch.stack(philox.lanes(key, counter, 20, device), 1).tolist() == want.numpy().tolist()


@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("compiles", [False, True], ids=["plain", "jit"])
def test_a_large_draw_has_the_values_of_tensorflow(kind, dtype, compiles, device):
    skip_what_xla_lacks(dtype, compiles)

    @tf.function(jit_compile=compiles)
    def draw(key, counter, x):
        return DRAWS[kind](shape=[3, 41, 101], key=key, counter=counter, alg=3, dtype=dtype), x @ x

    arguments = tf.constant([7], tf.uint64), tf.constant([1, 2], tf.uint64), tf.eye(2)
    want = draw(*arguments)[0]
    with as_on_a_gpu(device, tile=TILE) as counts:
        got = draw(*arguments)[0]
        is_translated = type(got) is not type(want)
    rounding = {"float32": 1e-5, "float64": 1e-12}.get(dtype, 1e-2) * (kind == "normal")
    assert_same(*[flat(tf.cast(each, tf.float64)) for each in (got, want)], rounding)
    assert counts["recorded"]
    assert is_translated or (compiles and (kind == "normal" or tf.__version__.startswith("2.10")))


def test_the_steps_before_the_end_of_the_data_count(device):
    def program():
        net, batches = Network(), iter(tf.data.Dataset.from_tensors(BATCHES[0]))

        @tf.function
        def twice():
            net.step(next(batches))
            with tf.control_dependencies([tf.identity(weight) for weight in net.weights]):
                net.step(next(batches))

        with pytest.raises(tf.errors.OutOfRangeError):
            twice()
        return net.weights

    check(program, device)


def test_a_loop_over_a_data_set_keeps_the_weights_on_the_gpu(device):
    def program():
        net = Network()

        @tf.function
        def epoch(data):
            for batch in data:
                net.step(batch)

        epoch(tf.data.Dataset.from_tensors(BATCHES[0]).repeat(3))
        return net.weights

    counts = check(program, device)
    assert counts["H2D", WEIGHT] == counts["D2H", WEIGHT] == 1


def test_the_summary_names_an_op_that_held_the_gpu_up(device, monkeypatch):
    """The clock moves only while TensorFlow runs that op."""
    now = [0.0]

    def slowly(original, name, *arguments):
        now[0] += name == "BesselI0e"
        return original(name, *arguments)

    for module in (placement, cpu_time):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    with as_on_a_gpu(device), wrapped(tf_private, "execute", slowly):
        net = Network()
        tf.function(lambda x: net.head(tf.math.bessel_i0e(net.first(x))))(BATCHES[0])
        report = gather(Session.current, 1.0)
    assert re.search(r"`BesselI0e` at \S*test_programs.py:\d+ on the CPU.* 100% ", str(report))


@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
@pytest.mark.parametrize("compiles", [False, True], ids=["plain", "jit"])
def test_a_dropout_mask_is_that_of_tensorflow(dtype, compiles, device):
    skip_what_xla_lacks(dtype, compiles)

    def draw(seed):
        return tf.random.stateless_uniform([3, 41, 101], seed, dtype=dtype)

    def masks(seed, x):
        return [draw(seed) >= rate for rate in rates], x @ x

    # A rate that equals one of the numbers tells `>=` from `>`.
    seed, compiled = tf.constant([1, 2]), tf.function(jit_compile=compiles, autograph=False)
    rates = [0.3, float(compiled(draw)(seed)[0, 0, 0])]
    want, seen = flat(compiled(masks)(seed, tf.eye(2))), []

    def counted(original, *arguments):
        seen.append(original(*arguments))

    with as_on_a_gpu(device, tile=TILE), wrapped(philox, "at_least", counted):
        assert_same(flat(compiled(masks)(seed, tf.eye(2))), want, 0)
    assert seen or (compiles and tf.__version__.startswith("2.10"))


@pytest.mark.gpu
def test_steps_that_outgrow_the_gpu_after_ones_that_fitted():
    def deep(net, x):
        for _ in range(6):
            x = net.second(tf.nn.experimental.stateless_dropout(x, 0.1, [1, 2]))
        return x

    def program():
        net = Network()
        step = stepper(net, lambda x: net.loss(x, lambda y: deep(net, y)))
        sides = [60, 60, 60, 330, 330, 330, 330, 330, 60, 330]
        return flat(([step(random(1, side, side, 3)) for side in sides], net.weights))

    want = program()
    with fullres.budget("96MiB", device="cuda") as run:
        assert_same(program(), want)
    report = run.report()
    assert report.spilled_bytes + report.recomputed_bytes > 0
    assert report.backward_passes == 10


@pytest.mark.gpu
@pytest.mark.parametrize("middle", ["dilated", "strided", "padded"])
def test_the_first_steps_plan_serves_sizes_of_any_parity(middle, caplog):
    middles = MIDDLES | {
        "strided": lambda net, x: tf.nn.conv2d(x, net.weights[1], 2, "SAME"),
        "padded": lambda net, x: net.second(
            tf.pad(x, [[0, 0], [0, tf.shape(x)[1] % 2], [0, 0], [0, 0]])
        ),
    }

    def deep(net, x):
        return net.second(middles[middle](net, net.second(net.second(net.second(x)))))

    def program():
        net = Network()
        step = stepper(net, lambda x: net.loss(x, lambda y: deep(net, y)))
        return flat(([step(random(1, n, n, 3)) for n in (328, 327, 328, 325)], net.weights))

    want = program()
    with fullres.budget("64MiB", device="cuda"), caplog.at_level("INFO", "fullres"):
        assert_same(program(), want)
    assert "following a plan" in caplog.text
    assert "came in place of" not in caplog.text


@pytest.mark.gpu
def test_a_replay_survives_less_room_than_its_recording_had():
    def program(occupy):
        step, x = stepper(net := Network()), random(1, 400, 400, 3)
        losses = [step(x), step(x)]
        with occupy() as _held:
            return flat((losses, [step(x) for _ in range(3)], net.weights))

    want = program(nullcontext)
    with fullres.budget("160MiB", device="cuda") as run:
        got = program(lambda: nullcontext(torch.ones(30 << 20, device="cuda")))
    assert_same(got, want)
    assert run.report().spilled_bytes
