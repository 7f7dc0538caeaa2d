"""Labels with one class in them are refused, whatever their format."""

import json

import numpy as np
import pytest

from tests.support.datasets import save
from tests.support.photos import add, config, photo, sides
from unite.building import splits
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

NAMES = ("background", "crate", "pallet")


def refusal(root, **changes):
    """Return why a trial refuses the data, after checking that `check` names the same cause."""
    with isolated():
        with pytest.raises(UserError) as raised:
            splits.training_samples(config(root, **changes), seed=0)
        assert str(raised.value) in splits.survey(config(root, **changes)).problems
    return str(raised.value)


@pytest.mark.parametrize(
    ("values", "changes", "words"),
    [
        ([0, 255], {}, "VALUE_MAP to {255: 1} if white is crate"),
        ([0, 255], {"MTL.TASKS": ["edge"], "TASKS.edge.SOURCE": "seg"}, "only 0 and 255"),
        ([0], {}, "only one class, background"),
        ([2, 255], {}, "only one class, pallet"),
        ([0, 9], {"IGNORE_LABEL": 9}, "correct IGNORE_LABEL"),
        ([0, 255], {"LABELS.OFFSET": 1}, "no class"),
        ([0, 1], {"LABELS.VALUE_MAP": {1: 0}}, "only one class, background"),
    ],
)
def test_masks_with_one_class(tmp_path, values, changes, words):
    for index in range(4):
        add(tmp_path, f"{index}.png", photo(index), classes=values, names=NAMES)
    assert words in refusal(tmp_path, **changes)


def test_the_remedy_works(tmp_path):
    for index in range(4):
        add(tmp_path, f"{index}.png", photo(index), classes=[0, 255], names=NAMES)
    assert list(map(len, sides(tmp_path, **{"LABELS.VALUE_MAP": {255: 1}}))) == [3, 1]


def test_only_the_training_labels_need_two_classes(tmp_path):
    add(tmp_path, "a.png", photo(0), classes=[0], names=NAMES)
    add(tmp_path, "b.png", photo(1), "val", classes=[0, 1], names=NAMES)
    assert "only one class" in refusal(tmp_path)
    add(tmp_path, "c.png", photo(2), classes=[1], names=NAMES)
    add(tmp_path, "b.png", photo(1), "val", classes=[0], names=NAMES)
    assert sides(tmp_path) == [["a.png", "c.png"], ["b.png"]]


def test_polygons_of_one_class_with_nothing_around_them(tmp_path):
    shape = {"label": "crate", "shape_type": "polygon", "points": [[5, 5], [40, 5], [40, 40]]}
    for index in range(3):
        save(tmp_path / f"{index}.png", photo(index))
        drawing = {"imagePath": f"{index}.png", "imageHeight": 64, "imageWidth": 96}
        (tmp_path / f"{index}.json").write_text(json.dumps(drawing | {"shapes": [shape]}))
    assert len(sides(tmp_path)[0]) == 2
    assert "only one class, crate" in refusal(tmp_path, **{"LABELS.UNCOVERED": "void"})


def test_points_of_one_class(tmp_path):
    for index in range(3):
        save(tmp_path / "train/images" / f"{index}.png", np.asarray(photo(index)))
    (tmp_path / "class_names.txt").write_text("\n".join(NAMES))
    rows = "".join(f"{index}.png,5,5,crate\n" for index in range(3))
    (tmp_path / "points.csv").write_text(f"image,x,y,class\n{rows}")
    assert "only one class, crate" in refusal(tmp_path)
