import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def ade20k(example):
    return example("ade20k")


@pytest.fixture
def table_of(ade20k, tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_text(text, "utf-8")
        return ade20k.read_table(tmp_path / "table.csv")

    return read


def mask_of(*colours):
    return Image.fromarray(np.array([colours], np.uint8))


def test_red_and_green_give_the_index_and_blue_does_not(ade20k):
    mask = mask_of((0, 0, 0), (110, 162, 7), (119, 162, 200), (0, 255, 0), (255, 255, 255))
    for form in (mask, mask.convert("RGBA"), mask.quantize()):
        assert ade20k.object_indices(form).tolist() == [[0, 2978, 2978, 255, 6655]]


def test_a_grey_mask_is_refused(ade20k):
    with pytest.raises(ValueError, match="mode L"):
        ade20k.object_indices(Image.new("L", (2, 2), 17))


@pytest.mark.parametrize("heading", ["", "\ufeff", "\ufeffindex,class,name\n"])
def test_labels_start_at_zero_and_the_rest_is_ignored(ade20k, table_of, heading):
    table = table_of(heading + "2978,1,wall\n\n312, 150\n313,150\n5,0\n0,0\n")
    mask = mask_of((110, 162, 3), (10, 56, 0), (10, 57, 0), (0, 5, 0), (0, 0, 0), (250, 255, 0))
    assert ade20k.labels_of(mask, table).tolist() == [[0, 149, 149, 255, 255, 255]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "gives no index a class"),
        ("1,1\n2,wall\n", "line 2: expected index,class"),
        ("2978;1\n", "line 1: expected index,class"),
        ("1,151\n", "class 151"),
        ("0,1\n", "index 0"),
        ("-3,1\n", "index -3"),
        ("6656,1\n", "index 6656"),
        ("7,1\n7,2\n", "already has class 1"),
    ],
)
def test_a_bad_table_is_refused(table_of, text, message):
    with pytest.raises(ValueError, match=message):
        table_of(text)


def test_steps_and_epochs(ade20k):
    epoch = ade20k.Epoch(images=20210, batch=8)
    assert epoch.steps == 2526
    assert epoch.steps_for(30) == 75780
    assert epoch.epochs_for(150_000) == pytest.approx(59.38, abs=0.01)
    assert ade20k.Epoch(100, 1).steps_for(0.07) == 7  # 0.07 * 100 is a little over 7
    assert ade20k.Epoch(9, 4).steps_for(0.6) == 2
    with pytest.raises(ValueError, match="do not fill one batch"):
        ade20k.Epoch(7, 8)
    for epochs in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="cannot train"):
            epoch.steps_for(epochs)


def test_generated_scenes_have_labelled_and_ignored_pixels(ade20k, tmp_path):
    table = ade20k.read_table(ade20k.generate(tmp_path / "scenes", 3, 40))
    pairs = ade20k.find_pairs(tmp_path)
    assert len(pairs) == 3
    with Image.open(pairs[0][1]) as mask:
        *classes, last = np.unique(ade20k.labels_of(mask, table))
    assert last == ade20k.IGNORE
    assert max(classes) < ade20k.CLASSES

    pairs[1][0].unlink()
    with pytest.raises(ValueError, match=r"has no scene1\.jpg"):
        ade20k.find_pairs(tmp_path)
