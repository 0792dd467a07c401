import os
import shlex

import pytest
from tools.explain.sample_logs import SAMPLES, cuda, raised, read, words

SITE = "/env/lib/python3.11/site-packages"


def sample(name):
    return read(SAMPLES[name][0])


def through(*frames):
    lines = [f'  File "{path}", line 3, in {function}\n    go()\n' for path, function in frames]
    return read("Traceback (most recent call last):\n" + "".join(lines) + cuda())


@pytest.mark.parametrize(
    ("name", "budget"),
    [("cuda", "10GiB"), ("capped", "3.5GiB"), ("partly taken", "7.5GiB"), ("cut short", "auto")],
)
def test_the_budget_fits_in_what_the_process_could_have(name, budget):
    found = sample(name)
    assert found.command == f"fullres run --budget {budget} /home/ana/fit.py"
    assert f"\n    {found.command}\n" in str(found)
    assert "/home/ana/fit.py, line 31" in str(found)


@pytest.mark.parametrize(
    "name",
    [
        *("taken", "shm file", "bus error", "numpy", "bug", "exabyte", "petabytes", "pinning"),
        *("triton", "mappings", "mapped checkpoint"),
    ],
)
def test_says_when_fullres_cannot_help(name):
    assert sample(name).command is None
    assert "fullres cannot help" in words(sample(name))


@pytest.mark.parametrize("name", ["cudnn search", "illegal", "bus error", "killed", "batch norm"])
def test_hedges_where_the_log_never_says_out_of_memory(name):
    assert not sample(name).certain
    assert sample(name).command is None


def test_a_data_set_that_was_passed_to_fit_is_told_from_a_batch():
    assert "whole data set" in words(sample("data set"))
    assert sample("data set").command is None
    assert sample("batch on a full gpu").command.startswith("fullres run")


def test_only_a_small_mapping_points_to_the_limit_on_their_number():
    assert "max_map_count" in words(sample("mappings"))
    assert not sample("mappings").certain
    assert "max_map_count" not in words(sample("mapped checkpoint"))


def test_jax_gets_the_way_across_and_no_command():
    assert "KERAS_BACKEND=torch" in words(sample("jax"))
    assert sample("jax").command is None


@pytest.mark.parametrize(("name", "budget"), [("tf", "10.5GiB"), ("tf host", "auto")])
def test_tensorflow_gets_the_command(name, budget):
    assert sample(name).command.startswith(f"fullres run --budget {budget} ")
    assert "TensorFlow 2.10 or later" in words(sample(name))


def test_a_budget_cannot_free_a_card_that_tensorflow_found_taken():
    assert sample("tf taken").command is None


@pytest.mark.parametrize("name", ["other error", "other error after a bug", "healthy"])
def test_an_unknown_log_is_never_cleared_of_memory(name):
    found = sample(name)
    assert (found.cause, found.certain) == ("unknown", False)
    assert "cannot say whether memory" in words(found)
    assert "cannot help" not in words(found)


def test_an_index_limit_asks_for_tiles_even_if_memory_is_free():
    assert sample("int max").shape == (2, 32, 8192, 8192)
    assert sample("int max").command == "fullres run --budget auto --tile 256MiB /home/ana/fit.py"
    assert "not to MPS" in words(sample("mps limit"))


def test_a_build_that_cannot_use_the_gpu_leads_to_the_doctor():
    assert "\n    fullres doctor" in str(sample("no kernel"))


def test_a_dead_worker_points_to_an_earlier_error():
    log = SAMPLES["nnunet"][0]
    assert "nnUNet_n_proc_DA" in words(read(log))
    assert "earlier error" not in words(read(log))
    assert "real reason: KeyError: 'seg'" in words(read(raised("KeyError: 'seg'") + log))
    assert read(SAMPLES["numpy"][0] + log).framework == "numpy"


def test_another_library_in_the_same_process_is_not_called_another_process():
    own = "Including non-PyTorch memory, this process has 11.80 GiB memory in use. "
    assert "this same process" in words(read(cuda(held="1.00 GiB", middle=own)))


def test_a_loader_worker_gets_no_budget():
    log = "Caught RuntimeError in DataLoader worker process 0.\n" + SAMPLES["cpu"][0]
    assert read(log).command is None
    assert sample("cpu").command == "fullres run --budget auto /home/ana/fit.py"


@pytest.mark.parametrize(
    ("frames", "program"),
    [
        ([("/env/bin/yolo", "<module>")], "yolo"),
        (
            [
                ("<frozen runpy>", "_run_module_as_main"),
                ("C:\\env\\Scripts\\yolo.exe\\__main__.py", "<module>"),
            ],
            "yolo",
        ),
        (
            [("<frozen runpy>", "_run_module_as_main"), (f"{SITE}/seg/__main__.py", "<module>")],
            "-m seg",
        ),
        ([("C:\\My Work & Co\\fit.py", "<module>")], '"C:\\My Work & Co\\fit.py"'),
        ([("C:\\%TEMP%\\$(x).py", "<module>")], "YOUR_SCRIPT.py"),
        ([("--tile", "<module>")], "./--tile"),
        ([(f"{SITE}/torch/nn/conv.py", "forward")], "YOUR_SCRIPT.py"),
        ([], "YOUR_SCRIPT.py"),
    ],
)
def test_names_the_program_that_was_run(frames, program):
    assert through(*frames).command == f"fullres run --budget 10GiB {program}"


@pytest.mark.skipif(os.name == "nt", reason="POSIX quoting")
def test_a_path_stays_one_word():
    path = "/data/ana's $(runs); new/fit.py"
    assert shlex.split(read(raised(cuda(), script=path)).command)[4:] == [path]


def test_control_characters_do_not_reach_the_terminal():
    found = read(raised(cuda(), script="/data/\x1bc\x07fit.py"))
    assert str(found).replace("\n", "").isprintable()
    assert found.command.endswith("YOUR_SCRIPT.py")


def test_a_notebook_gets_the_context_manager():
    found = read("Cell In[7], line 2\n----> 2 fit()\n" + cuda())
    assert found.command is None
    assert 'with fullres.budget("10GiB"):' in str(found)


def test_notes_follow_the_traceback():
    assert "during evaluation" in words(through(("/a/fit.py", "run_validation")))
    assert "expand=True" in words(through((f"{SITE}/detectron2/engine.py", "step")))
    assert "expand=True" not in words(sample("cuda"))


def test_our_own_words_are_ascii_and_fit_a_terminal():
    for name in SAMPLES:
        text = str(sample(name))
        assert text.isascii(), name
        assert max(map(len, text.splitlines())) < 80, name
