"""`measure` on data sets."""

import json
import shutil

import numpy as np
import pytest

import unite
from tests.support import commands, exports, more_exports
from tests.support.datasets import add_line, save
from tests.support.scenes import box, texture, write_map, write_shapes
from unite.inference.measure import subjects

WRITERS = [*exports.WRITERS, *more_exports.WRITERS]
QUICK = (exports.coco_roboflow, exports.labelme, exports.voc)


def picked(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


@pytest.mark.parametrize(
    "write",
    [pytest.param(w, id=w.__name__, marks=[pytest.mark.slow][: w not in QUICK]) for w in WRITERS],
)
def test_every_format_gives_the_areas_that_were_drawn(write, tmp_path):
    write(tmp_path)
    rows = unite.measure(tmp_path).images
    crates = [row for row in rows if row["class"] == "crate"]
    assert len({row["image"] for row in crates}) == len(crates) == len(rows) / 3 >= 4
    assert set(picked(crates, "area", "count")) == {(16 * 22, 1)}


def plain(root):
    for split, number in (("train", 0), ("train", 1), ("val", 2)):
        exports.photo(root / f"{split}/images/{number}.png", number)
        save(root / f"{split}/seg/{number}.png", exports.mask(number))
    add_line(root / "class_names.txt", "\n".join(exports.NAMES))
    return root


def test_each_labelled_image_counts_once_and_points_change_no_mask(tmp_path):
    data = plain(tmp_path / "data")
    for folder in ("images", "seg"):
        shutil.copy(data / f"train/{folder}/1.png", data / f"val/{folder}")
    exports.photo(data / "train/images/3.png", 3)
    add_line(data / "points.csv", "image,x,y,class\ntrain/images/0.png,2,2,crate")
    result = commands.unite("measure", data, "--out", data / "tables", "--set", "PIXEL_SIZE=1cm")
    assert result.stdout.splitlines()[2].split()[:6] == [
        "crate",
        "3",
        "1,056",
        "cm²",
        "11.46%",
        "3",
    ]
    assert "1 images have no label" in result.stderr
    assert picked(unite.measure(data).images[::3], "image") == [("0.png",), ("1.png",), ("2.png",)]


def test_points_and_bare_photos_are_refused(tmp_path):
    exports.photo(tmp_path / "csv/images/0.png", 0)
    with pytest.raises(unite.UserError, match="--format csv"):
        unite.measure(tmp_path / "csv")
    add_line(tmp_path / "csv/points.csv", "image,x,y,class\n0.png,2,2,crate\n0.png,9,9,soil")
    exports.photo(tmp_path / "labelme/0.png", 0)
    point = {"label": "crate", "shape_type": "point", "points": [[5, 5]]}
    (tmp_path / "labelme/0.json").write_text(json.dumps({"shapes": [point], "imagePath": "0.png"}))
    for folder in ("csv", "labelme"):
        with pytest.raises(unite.UserError, match="are points, which have no area"):
            unite.measure(tmp_path / folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def low_strips(monkeypatch):
    monkeypatch.setattr(subjects, "_TILE", 32)
    monkeypatch.setattr(subjects, "_STRIP_PIXELS", 2000)


def test_a_scenes_shapes_are_whole_objects_at_its_own_resolution(tmp_path, low_strips):
    write_map(tmp_path / "scene.tif", texture(200, 200))
    shapes = [box(10, 10, 20, 30), box(20, 10, 25, 30), box(60, 60, 80, 80)]
    write_shapes(tmp_path / "labels.geojson", shapes, **{"class": ["hut", "hut", "pond"]})
    write_shapes(tmp_path / "aoi.geojson", [box(0, 0, 100, 90)])
    measured = unite.measure(tmp_path, settings={"BLOCKS.PIXEL_SIZE": 0.7})
    objects = picked(measured.objects, "class", "area", "unit")
    assert objects == [("hut", 200, "m"), ("hut", 100, "m"), ("pond", 400, "m")]
    assert measured.totals[1]["share"] == pytest.approx(300 / 9000, rel=1e-5)


def test_a_scenes_mask_of_objects_keeps_them_whole(tmp_path, low_strips):
    ids = np.zeros((200, 200), np.uint16)
    ids[10:90, 10:20], ids[40:70, 20:40] = 700, 31
    write_map(tmp_path / "scene.tif", texture(200, 200))
    write_map(tmp_path / "scene_instances.tif", ids)
    assert sorted(picked(unite.measure(tmp_path).objects, "area")) == [(150,), (200,)]


def test_a_mask_that_is_finer_than_its_scene_keeps_its_thin_lines(tmp_path, low_strips):
    mask = np.zeros((200, 200), np.uint8)
    mask[20:180, 8] = 1
    write_map(tmp_path / "scene.tif", texture(50, 50), step=2)
    write_map(tmp_path / "scene_mask.tif", mask)
    add_line(tmp_path / "class_names.txt", "background\nditch")
    (ditch,) = unite.measure(tmp_path).objects
    assert (ditch["image"], ditch["area"], ditch["unit"]) == ("scene.tif", 40, "m")
    assert ditch["mean_1"] == pytest.approx(texture(50, 50)[5:45, 2, 0].mean())
