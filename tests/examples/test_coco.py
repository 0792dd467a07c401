import json

import pytest


@pytest.fixture
def read(example, tmp_path):
    (tmp_path / "a.png").touch()

    def read(*notes, file_name="a.png"):
        data = {
            "images": [{"id": 5, "file_name": file_name}],
            "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}],
            "annotations": [{"image_id": 5, "category_id": 90} | note for note in notes],
        }
        (tmp_path / "boxes.json").write_text(json.dumps(data))
        return example("coco").read(tmp_path / "boxes.json", tmp_path)

    return read


def test_boxes_become_corners_and_classes_follow_the_ids(read):
    (picture,), names = read(
        {"bbox": [1, 2, 10, 20]},
        {"bbox": [0, 0, 4, 4], "category_id": 3},
        {"bbox": [1, 2, 0, 20]},
        {"bbox": [1, 2, 10, 20], "iscrowd": 1},
    )
    assert names == ["cat", "dog"]
    assert (picture.boxes, picture.classes) == ([[1, 2, 11, 22], [0, 0, 4, 4]], [1, 0])


@pytest.mark.parametrize(
    ("notes", "file_name", "message"),
    [
        ([], "a.png", "has no boxes"),
        ([{}], "a.png", "'bbox' is missing"),
        ([{"bbox": [1, 2]}], "a.png", "not in COCO's format"),
        ([{"bbox": [1, 2, 3, 4]}], "b.png", "b.png does not exist"),
    ],
)
def test_bad_annotations_are_refused(read, notes, file_name, message):
    with pytest.raises(SystemExit, match=message):
        read(*notes, file_name=file_name)
