"""Labels are read as their tool means them, or refused: names, kinds of shapes, and sizes."""

import base64
import io
import json
import math
import re

import numpy as np
import pytest
from PIL import Image

import unite
from tests.support import exports
from tests.support import more_exports as more
from tests.support.commands import ROOT
from tests.support.datasets import add_line, save
from tests.support.exports import HEIGHT, WIDTH, mask, photo
from unite.building.named_tasks import check_class_names
from unite.building.resolve import resolve
from unite.data.formats import recognise
from unite.data.formats.class_names import places_of_classes
from unite.data.labels import ClassMap
from unite.data.layouts.folder import Folder
from unite.settings.layers import Layer, flatten
from unite.utils.yaml_files import load_yaml

RECIPE = ROOT / "experiments/folder/cpu.yaml"
SIZE = HEIGHT, WIDTH
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5
TYPED = ["007", "1.10", "1e3", "0x1F", "1_000", "true", "null", "2024-01-02", "no"]


def first_mask(root, role="train", **options):
    frames = Folder(root, **options).open(role, ["seg"])
    assert not frames.problems
    return frames.label(0, "seg", ClassMap(3), SIZE)


@pytest.mark.parametrize(
    "write",
    [exports.coco_roboflow, exports.labelme, more.cvat_xml, more.via, more.supervisely],
    ids=lambda write: write.__name__,
)
@pytest.mark.parametrize("size", [(32, 43), (39, 52)])
def test_shrunken_images_are_refused_though_the_file_states_their_new_size(tmp_path, write, size):
    write(tmp_path)
    for path in tmp_path.rglob("*.png"):
        Image.open(path).resize(size[::-1]).save(path)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.xml")]:
        text = re.sub(rf'(eight"?[:=][ "]){HEIGHT}', rf"\g<1>{size[0]}", path.read_text())
        path.write_text(re.sub(rf'(idth"?[:=][ "]){WIDTH}', rf"\g<1>{size[1]}", text))
    (problem,) = Folder(tmp_path).open("train", ["seg"]).problems
    assert re.search(
        rf"far outside .*f0\.png.* {size[1]} wide and {size[0]} high.*resized", problem
    )


def test_a_stated_size_that_is_no_number_is_named(tmp_path):
    exports.coco_roboflow(tmp_path)
    path = tmp_path / "train/_annotations.coco.json"
    path.write_text(path.read_text().replace(f'"height": {HEIGHT}', '"height": "n/a"'))
    with pytest.raises(unite.UserError, match=r"coco\.json.*size of f0\.png.*n/a"):
        first_mask(tmp_path)


def test_yolo_fractions_of_a_smaller_size_are_refused(tmp_path):
    exports.yolo(tmp_path)
    for path in tmp_path.glob("train/labels/*"):
        path.write_text("0 0.1 0.1 1.2 0.1 1.2 0.9")
    with pytest.raises(unite.UserError, match="far outside"):
        unite.check(RECIPE, settings={"DATASET_DIR": tmp_path, "SKIP_BAD_FRAMES": True})


@pytest.mark.parametrize(
    ("boxes", "accepted"),
    [
        ([(30, 20, 66, 50)] * 3, True),  # a slip
        ([(30, 20, 72, 40), (5, 5, 9, 9), (5, 5, 9, 9)], True),  # a little, and only once
        ([(30, 20, 100, 40), (30, 20, 50, 90), (-30, 5, 9, 9)], True),  # tiles
        ([(30, 20, 100, 40), (5, 5, 9, 9), (5, 5, 9, 9)], False),
    ],
)
def test_shapes_over_the_edge(tmp_path, boxes, accepted):
    images = {}
    for number, box in enumerate(boxes):
        photo(tmp_path / f"f{number}.png", number)
        images |= more.via_image(number, [more.via_polygon({}, box)])
    exports.write_json(tmp_path / "via.json", images)
    if accepted:
        left, top, _, bottom = boxes[0]
        assert (first_mask(tmp_path) == ((left < X) & (top < Y) & (bottom > Y))).all()
    else:
        with pytest.raises(unite.UserError, match=r"far outside f0\.png: they reach x=100"):
            first_mask(tmp_path)


@pytest.mark.parametrize("write", [*exports.WRITERS, *more.WRITERS], ids=lambda w: w.__name__)
def test_labels_that_name_none_of_the_images_are_refused(tmp_path, write):
    write(tmp_path)
    for path in list(tmp_path.rglob("*.png")):
        if Image.open(path).mode == "RGB" and Image.open(path).getpixel((0, 0))[0] >= 60:
            path.rename(path.with_name(path.name.replace("f", "new", 1)))
    causes = "has its image|an image's stem|lists images such as|matches no image"
    with pytest.raises(unite.UserError, match=causes):
        unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})


@pytest.mark.parametrize("form", ["[{}]", "{{{}}}"])
def test_yolos_names_are_as_typed(tmp_path, form):
    entries = TYPED if form == "[{}]" else [f"{n}: {name}" for n, name in enumerate(TYPED)]
    exports.yolo(tmp_path, names=form.format(", ".join(entries)))
    assert recognise(tmp_path).class_names == ("background", *TYPED)


def test_classes_with_no_name_stay_apart(tmp_path):
    exports.yolo(tmp_path / "yolo", names="\n  0:\n  1: ''")
    content = exports.coco_json([0], ids=(0, 1))
    content["categories"][0]["name"], content["categories"][1]["name"] = None, ""
    exports.write_json(tmp_path / "coco/train.json", content)
    photo(tmp_path / "coco/f0.png", 0)
    for root in (tmp_path / "yolo", tmp_path / "coco"):
        assert recognise(root).class_names == ("background", "class_0", "class_1")
        np.testing.assert_array_equal(first_mask(root), mask(0))


def test_the_setting_of_class_names_is_as_typed():
    listed = f"[{', '.join(TYPED)}]"
    in_file = load_yaml(f"CLASS_NAMES: {listed}\nBASE_LR: 1e-3", "a.yaml")
    assert in_file == {"CLASS_NAMES": TYPED, "BASE_LR": 0.001}
    assert load_yaml(f"TASKS.a.CLASS_NAMES: {listed}", "a.yaml") == {"TASKS.a.CLASS_NAMES": TYPED}
    settings = {"DATASET_NAME": "folder", "MTL.TASKS": ["seg"], "CLASS_NAMES": listed}
    assert resolve([Layer(settings, "--set")]).CLASS_NAMES == TYPED


def test_a_run_that_stored_names_as_numbers_keeps_its_classes(tmp_path):
    exports.yolo(tmp_path, names="\n  0: 007\n  1: 1.10\n  2:")
    stored = ["background", "7", "1.1", "None"]
    settings = {"DATASET_NAME": "folder", "DATASET_DIR": str(tmp_path), "CLASS_NAMES": stored}
    check_class_names(flatten(resolve([Layer(settings | {"MTL.TASKS": ["seg"]}, "a run")])))
    assert places_of_classes(recognise(tmp_path).class_names, stored[::-1]) == [3, 2, 1, 0]
    assert places_of_classes(["007", "7", "class_1"], ["7", "class_2"]) == [None, 0, None]


@pytest.mark.parametrize(
    ("stated", "chosen", "reads_masks"),
    [
        ("masks_dir: masks", "auto", True),
        ("masks_dir: ./masks/", "auto", True),
        ("masks_dir: masks", "yolo", False),
        ("", "auto", False),
        ("", "ultralytics", True),
    ],
)
def test_masks_dir_decides_between_masks_and_polygons(tmp_path, stated, chosen, reads_masks):
    exports.yolo(tmp_path)
    add_line(tmp_path / "data.yaml", stated)
    for split, number in exports.each(exports.ROBOFLOW):
        save(tmp_path / f"{split}/masks/f{number}.png", np.uint8(X > Y))
    expected = X > Y if reads_masks else mask(0)
    np.testing.assert_array_equal(first_mask(tmp_path, format=chosen), expected)


def test_a_masks_dir_with_no_masks_is_refused(tmp_path):
    exports.yolo(tmp_path)
    add_line(tmp_path / "data.yaml", "masks_dir: 2024.10")
    with pytest.raises(unite.UserError, match=r"has masks_dir, but .*train/2024\.10 holds no"):
        first_mask(tmp_path)


def write_task(root, *results):
    photo(root / "f0.png", 0)
    exports.write_json(root / "project.json", [more.label_studio_task("f0.png", *results)])


@pytest.mark.parametrize("labels", ["labels", "brushlabels"])
def test_label_studios_magic_wand(tmp_path, labels):
    value = {"format": "rle", "rle": more.brush(255 * np.uint8(X > Y))}
    region = {"id": "a", "original_width": WIDTH, "original_height": HEIGHT}
    write_task(
        tmp_path,
        region | {"type": "magicwand", "value": value},
        region | {"type": labels, "value": value | {labels: ["water"]}},
    )
    assert recognise(tmp_path).class_names == ("background", "water")
    np.testing.assert_array_equal(first_mask(tmp_path), X > Y)


def test_label_studios_bitmask_and_vector(tmp_path):
    pixels, file = np.zeros((*SIZE, 4), np.uint8), io.BytesIO()
    pixels[:5, 40:, 3] = 255
    Image.fromarray(pixels).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    corners = more.corners((25, 25, 50, 75)).tolist()
    vertices = [{"x": x, "y": y, "id": n, "prevPointId": n - 1} for n, (x, y) in enumerate(corners)]
    write_task(
        tmp_path,
        more.label_studio_result("bitmask", "a", imageDataURL=url),
        more.label_studio_result("vector", "b", vertices=vertices, closed=True),
    )
    expected = np.zeros(SIZE)
    expected[:5, 40:], expected[12:36, 16:32] = 1, 2
    np.testing.assert_array_equal(first_mask(tmp_path), expected)


def test_superviselys_multipolygon_and_oriented_box(tmp_path):
    more.supervisely(tmp_path)
    island, outer, hole = (
        more.corners(box).tolist() for box in ((8, 8, 9, 9), (2, 2, 19, 19), (5, 5, 14, 14))
    )
    parts = [{"exterior": island}, {"exterior": outer, "interior": [hole]}]
    box = {"geometryType": "oriented_bbox", "points": [[30, 28], [59, 31]], "angle": math.pi / 4}
    content = more.supervisely_json(
        {"classTitle": "crate", "geometryType": "multipolygon", "parts": parts},
        {"classTitle": "pallet"} | box,
    )
    (tmp_path / "train/ann/f0.png.json").write_text(json.dumps(content))
    expected = np.zeros(SIZE, bool)
    expected[2:20, 2:20], expected[5:15, 5:15], expected[8:10, 8:10] = True, False, True
    drawn = first_mask(tmp_path)
    np.testing.assert_array_equal(drawn == 1, expected)
    assert (drawn[38, 53], drawn[22, 53], drawn[30, 56]) == (2, 0, 0)


@pytest.mark.parametrize(
    ("write", "old", "new"),
    [
        (more.cvat_xml, "<polygon", "<spline"),
        (more.label_studio, '"polygonlabels"', '"splinelabels"'),
        (more.via, '"polygon"', '"spline"'),
        (more.supervisely, '"polygon"', '"spline"'),
        (exports.labelme, '"rectangle"', '"spline"'),
    ],
)
def test_an_unknown_kind_of_shape_is_refused(tmp_path, write, old, new):
    write(tmp_path)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.xml")]:
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(unite.UserError, match=r"type '?spline"):
        unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})
