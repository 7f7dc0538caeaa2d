"""A plug-in adds a format of labels, and shapes keep their identity until they are painted."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest

import unite
from tests.support import exports
from tests.support import more_exports as more
from tests.support.commands import ROOT, SMALL_OWN_DATA, sets
from tests.support.commands import unite as command
from tests.support.exports import HEIGHT, NAMES, WIDTH, boxes, mask, photo
from unite.data.formats import recognise
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.layouts.folder import Folder
from unite.plugins import Bitmap, Drawing, Ellipse, LabelFormat, Polygon, register

RECIPE = ROOT / "experiments/folder/cpu.yaml"
SIZE = HEIGHT, WIDTH

pytestmark = pytest.mark.usefixtures("no_plugins")


@pytest.fixture
def settings(tmp_path):
    """Name a data set, and a plug-in file that holds the example of LabelFormat's docstring."""
    example = LabelFormat.__doc__.partition("unused files.\n\n")[2].partition("    Name the")[0]
    (plugin := tmp_path / "outlines.py").write_text(textwrap.dedent(example))
    for split, numbers in exports.SPLITS.items():
        content = {}
        for number in numbers:
            photo(tmp_path / f"data/images/f{number}.png", number)
            content[f"f{number}.png"] = [
                {"class": NAMES[index], "points": more.corners(box).tolist()}
                for index, box in boxes(number).items()
            ]
        exports.write_json(tmp_path / f"data/scene_{split}.outlines", content)
    return {"DATASET_DIR": tmp_path / "data", "PLUGINS": str(plugin)}


def masks(root, role):
    frames = Folder(root).open(role, ["seg"])
    return [frames.label(index, "seg", ClassMap(3), SIZE) for index in range(len(frames))]


def test_a_plugins_format_is_recognised_and_read(settings):
    findings = unite.check(RECIPE, settings=settings)
    assert (findings["format"], findings["warnings"]) == ("outlines as JSON", [])
    assert (findings["files"]["n_used"], findings["files"]["unused"]) == (6, {})
    assert tuple(findings["splits"]["val"]["tasks"]["seg"]["class_percent"]) == NAMES
    np.testing.assert_array_equal(masks(settings["DATASET_DIR"], "val"), [mask(2), mask(3)])


def test_the_setting_chooses_it_and_names_the_remedy_without_the_plugin(settings):
    chosen = settings | {"LABELS.FORMAT": "outlines"}
    with pytest.raises(unite.UserError, match=r"LABELS\.FORMAT.*outlines.*PLUGINS"):
        unite.check(RECIPE, settings=chosen | {"PLUGINS": []})
    exports.coco_at_the_root(settings["DATASET_DIR"])
    with pytest.raises(unite.UserError, match=r"\(coco\) and as .*\(outlines\)"):
        unite.check(RECIPE, settings=settings | {"LABELS.JOIN": False})
    assert unite.check(RECIPE, settings=chosen)["format"].startswith("outlines as JSON")


def test_an_error_in_its_reader_names_the_file(settings):
    (settings["DATASET_DIR"] / "scene_val.outlines").write_text('{"f2.png": [{"points": []}]}')
    with pytest.raises(unite.UserError, match=r"scene_val\.outlines cannot .*it has no 'class'"):
        unite.check(RECIPE, settings=settings)


@pytest.mark.parametrize("chosen", ["auto", "outlines"])
def test_it_trains_and_the_model_needs_no_plugin(tmp_path, settings, no_plugins, chosen):
    """One run is planned from the folder. The other loads its batches in a worker process."""
    root, recipe = settings.pop("DATASET_DIR"), tmp_path / "workers.yaml"
    recipe.write_text(RECIPE.read_text().replace("n_workers: 0", "n_workers: 1"))
    changes = sets(SMALL_OWN_DATA | settings | {"LABELS.FORMAT": chosen})
    start = [root] if chosen == "auto" else [recipe, *sets({"DATASET_DIR": root})]
    command("train", *start, "--out", tmp_path / "run", "--batches", 1, *changes)
    no_plugins()
    model = unite.load(tmp_path / "run")
    assert model.predict(root / "images/f0.png")["seg"].shape == SIZE
    assert unite.predict(tmp_path / "run", root / "images/f0.png", tmp_path / "out")


def test_a_format_with_a_file_for_each_image(tmp_path):
    @register("crates")
    class Crates(LabelFormat):
        title = "crates"
        one_file_per_image = True

        def find_files(self):
            return sorted(self.root.rglob("*.crate"))

        def read(self, path):
            (left, top, right, bottom), pallet = json.loads(path.read_text())
            crate = Bitmap("crate", left, top, np.ones((bottom - top, right - left)))
            yield Drawing(path.stem, [crate, Polygon("pallet", more.corners(pallet))])

    for number in range(3):
        photo(tmp_path / f"train/images/test_{number}.png", number)
    for number in range(2):
        path = tmp_path / f"train/labels/test_{number}.crate"
        exports.write_json(path, list(boxes(number).values()))
    np.testing.assert_array_equal(masks(tmp_path, "train"), [mask(0), mask(1)])
    assert Folder(tmp_path).open("train", ["seg"]).warnings == [
        "1 of 3 train images are unlabelled for seg."
    ]


def identities(root):
    """Return the class, object and crowd flag of the first image's shapes, the lowest first."""
    reader = recognise(root)
    image, _, label = next(iter(reader.entries(reader.splits_for("train")[0], FileIndex(root))))
    patches = reader.patches(image, root / label, SIZE)
    return [(shape.name, shape.object_id, shape.is_crowd) for shape, _ in patches]


def test_shapes_keep_their_identity(tmp_path):
    content = exports.coco_json([0])
    content["annotations"][0]["iscrowd"] = 1
    exports.write_json(tmp_path / "coco/train.json", content)
    assert identities(tmp_path / "coco") == [("pallet", 71, False), ("crate", 70, True)]
    content = exports.labelme_json(0)
    content["shapes"][1]["group_id"] = 4
    exports.write_json(tmp_path / "labelme/f0.json", content)
    photo(tmp_path / "labelme/f0.png", 0)
    assert identities(tmp_path / "labelme") == [("pallet", None, False), ("crate", 4, False)]
    exports.yolo(tmp_path / "yolo")
    assert identities(tmp_path / "yolo") == [("pallet", 2, False), ("crate", 1, False)]


def test_a_missing_coco_image_is_not_taken_from_another_splits_folder(tmp_path):
    for split, folder, numbers in (("train", "images", [0, 1, 2]), ("val", "images/val", [0, 1])):
        exports.write_json(tmp_path / f"instances_{split}.json", exports.coco_json([0, 1, 2]))
        for number in numbers:
            photo(tmp_path / folder / f"f{number}.png", number)
    (missing,) = Folder(tmp_path).open("val", ["seg"]).missing
    assert "images/val/f2.png does not exist" in missing


def test_a_date_in_a_missing_coco_images_name_is_no_upload_prefix(tmp_path):
    content = exports.coco_json([0, 1], prefix="20240101-")
    exports.write_json(tmp_path / "train.json", content)
    photo(tmp_path / "images/20240101-f0.png", 0)
    photo(tmp_path / "images/20240102-f1.png", 1)
    (missing,) = Folder(tmp_path).open("train", ["seg"]).missing
    assert "20240101-f1.png does not exist" in missing


def test_a_mistake_in_the_plugin_is_shown_with_its_line(settings):
    plugin = Path(settings["PLUGINS"])
    plugin.write_text(plugin.read_text().replace('o["class"], ', ""))
    with pytest.raises(unite.UserError, match=r"TypeError arose in .*outlines\.py, line \d+"):
        unite.check(RECIPE, settings=settings)


def test_a_folder_of_an_unknown_format_points_to_plugins(settings):
    with pytest.raises(unite.UserError, match="PLUGINS"):
        unite.check(RECIPE, settings=settings | {"PLUGINS": []})


def test_a_files_drawings_of_one_image_are_joined(tmp_path):
    @register("rows")
    class Rows(LabelFormat):
        title = "rows"

        def find_files(self):
            return self.root.glob("*.rows")

        def stated_classes(self):
            return NAMES

        def read(self, path):
            for index, box in boxes(0).items():
                yield Drawing("f0.png", [Polygon(NAMES[index], more.corners(box))])

    photo(tmp_path / "f0.png", 0)
    (tmp_path / "train.rows").touch()
    np.testing.assert_array_equal(masks(tmp_path, "train"), [mask(0)])


def test_an_ellipse_with_a_negative_radius_is_refused():
    with pytest.raises(ValueError, match="negative radius"):
        Ellipse("crate", 9, 9, 4, -2).draw(SIZE)
