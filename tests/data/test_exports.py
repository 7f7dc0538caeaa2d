"""Annotation tools' exports, as they come."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco

import unite
from tests.support import exports
from tests.support.commands import CONST, ROOT, SMALL_OWN_DATA, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, save, settings, validation_set
from tests.support.exports import HEIGHT, NAMES, WIDTH, WRITERS, mask
from unite.data.formats.painting import from_polygons
from unite.data.splits.inventory import Inventory
from unite.utils.isolation import isolated

RECIPE = ROOT / "experiments/folder/dinov2.yaml"
every_export = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)


def check(root, **more):
    return unite.check(RECIPE, settings={"DATASET_DIR": root, **more})


def masks(root, **more):
    samples = validation_set(root, tasks=["seg"], **more)
    return [samples.load(index)["seg"].numpy() for index in range(len(samples))]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@every_export
@pytest.mark.parametrize("as_saved", [False, True], ids=["clean", "as saved"])
def test_it_gives_the_exact_masks_and_names_with_no_setting(tmp_path, write, as_saved):
    write(tmp_path / ("données v2/export" if as_saved else ""))
    for path in list(tmp_path.rglob("*")) if as_saved else ():
        if path.suffix in (".json", ".txt", ".csv", ".yaml"):
            path.write_bytes(("\ufeff" + path.read_text() + "\n\n").replace("\n", "\r\n").encode())
        path.with_name(f"._{path.name}").write_text("litter")
    if as_saved:
        (tmp_path / "__MACOSX").mkdir()
    found = check(tmp_path)
    assert WRITERS[write] in found["format"]
    assert (found["warnings"], found["splits"]["train"]["images"]) == ([], 2)
    assert list(found["splits"]["val"]["tasks"]) == ["seg"]
    assert tuple(found["splits"]["val"]["tasks"]["seg"]["class_percent"]) == NAMES
    np.testing.assert_array_equal(masks(tmp_path), [mask(2), mask(3)])


@every_export
def test_depth_may_lie_beside_it_and_it_trains_and_scores(tmp_path, write):
    write(root := tmp_path / "set")
    for number in range(4):
        save(root / f"depth/f{number}_depth.png", np.full((HEIGHT, WIDTH), 2000 + number, "H"))
        save(tmp_path / f"answers/seg/f{number}.png", mask(number))
        save(tmp_path / f"answers/seg/f{number}_leftImg8bit.png", mask(number))
    assert validation_set(root, tasks=["depth"]).load(1)["depth"][0, 0] == pytest.approx(2.003)
    only_seg = {"DATASET_DIR": root, "MTL.TASKS": ["seg"]}
    assert unite.score(RECIPE, tmp_path / "answers", settings=only_seg)["mIoU"] == 100
    own = SMALL_OWN_DATA | {"DATASET_DIR": root}
    run = unite.train(RECIPE, tmp_path / "run", settings=own, batches=1, batch_size=2)
    assert unite.load(run).tasks == {"seg": "seg", "depth": "depth"}


@pytest.mark.parametrize(
    "case",
    [
        "coco-roboflow",
        "coco-run-lengths",
        "labelme",
        "yolo",
        "cvat-masks",
        "roboflow-masks",
        "suffixed-masks",
        "labelme-names",
    ],
)
def test_the_reference_cases(shared, case):
    cases, own = shared / "data/user-cases", {"DATASET_DIR": shared / "data/user-cases" / case}
    least = 97 if case in ("coco-roboflow", "labelme", "yolo") else 100
    assert unite.score(RECIPE, cases / "answers", settings=own)["mIoU"] >= least


@given(seed=st.integers(0, 999))
def test_a_polygon_drawn_in_its_box_equals_pycocotools_on_the_whole_image(seed):
    rng = np.random.default_rng(seed)
    corners = [rng.uniform(-10, 40, 2) + rng.uniform(0, 40, (rng.integers(3, 9), 2)) for _ in "ab"]
    polygons = [own.ravel().tolist() for own in corners]
    ours = np.zeros((HEIGHT, WIDTH), bool)
    from_polygons(polygons, (HEIGHT, WIDTH)).paint(ours, True)
    assert (ours == coco.decode(coco.merge(coco.frPyObjects(polygons, HEIGHT, WIDTH)))).all()


def test_each_of_labelmes_shapes(tmp_path):
    exports.labelme(tmp_path)
    file = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=bool)).save(file, "PNG")
    shapes = [
        ("round", [[10, 10], [13, 14]], "circle"),
        ("__ignore__", [[50, 8]], "point"),
        ("_background_", [[10, 36], [20, 36]], "line"),
        ("bent", [[40, 40], [50, 40], [50, 30]], "linestrip"),
        ("bits", [[61, 45], [63, 47]], "mask"),
    ]
    content = exports.labelme_json(2, *shapes)
    content["shapes"][-1]["mask"] = base64.b64encode(file.getvalue()).decode()
    (tmp_path / "val/f2.json").write_text(json.dumps(content))
    names = list(check(tmp_path)["splits"]["val"]["tasks"]["seg"]["class_percent"])
    assert names == ["background", "bent", "bits", "crate", "pallet", "round"]
    drawn, (rows, columns) = masks(tmp_path)[0], np.mgrid[:HEIGHT, :WIDTH]
    for number, x, y in ((5, 10, 10), (255, 50, 8)):
        away = np.hypot(columns - x, rows - y)
        assert (drawn[away <= 5] == number).all()
        assert (drawn[away > 6] != number).all()
    assert drawn[30:42, 15].tolist().count(0) == 10
    assert (drawn[40, 45], drawn[34, 50]) == (1, 1)
    assert (drawn[45:, 61:] == 2 * np.eye(3)).all()


@pytest.mark.parametrize("write", [exports.coco_cvat, exports.labelme, exports.yolo, exports.voc])
def test_uncovered_pixels_can_be_void(tmp_path, write):
    write(tmp_path)
    assert (masks(tmp_path, LABELS__UNCOVERED="void")[0] == np.where(mask(2), mask(2), 255)).all()
    assert check(tmp_path, **{"LABELS.UNCOVERED": "void"})["warnings"] == []


def test_an_image_with_no_shapes(tmp_path):
    for write in (exports.coco_roboflow, exports.yolo, exports.labelme):
        write(tmp_path / write.__name__)
    listing = tmp_path / "coco_roboflow/valid/_annotations.coco.json"
    edit(listing, lambda content: content["annotations"].clear())
    (tmp_path / "yolo/valid/labels/f2.txt").write_text("")
    (tmp_path / "yolo/valid/labels/f3.txt").unlink()
    (tmp_path / "labelme/val/f2.json").unlink()
    for name in ("coco_roboflow", "yolo"):
        np.testing.assert_array_equal(masks(tmp_path / name), np.zeros((2, HEIGHT, WIDTH)))
    np.testing.assert_array_equal(masks(tmp_path / "labelme"), [mask(3)])
    assert check(tmp_path / "labelme")["warnings"] == ["1 of 2 val images are unlabelled for seg."]


def test_a_background_of_its_own_and_a_few_boxes(tmp_path):
    exports.yolo(tmp_path, names="[crate, pallet, Background]")
    add_line(tmp_path / "valid/labels/f2.txt", "1 0.125 0.125 0.25 0.25")
    expected = np.array([2, 0, 1])[mask(2)]
    expected[:12, :16] = 1
    assert (masks(tmp_path)[0] == expected).all()
    assert "1 of 5 shapes" in check(tmp_path)["warnings"][0]


def test_vocs_own_classes_colours_and_void(tmp_path):
    colours = np.array([[0, 0, 0], [192, 128, 128], [224, 224, 192]], np.uint8)
    exports.voc(tmp_path / "VOCdevkit/VOC2012", colours.__getitem__)
    assert (masks(tmp_path)[0] == np.array([0, 15, 255])[mask(2)]).all()
    assert check(tmp_path)["splits"]["val"]["tasks"]["seg"]["class_percent"]["person"] > 0


def test_with_no_validation_split_a_share_is_held_out_and_the_run_says_so(tmp_path):
    root = tmp_path / "set"
    exports.write_json(root / "annotations/instances_default.json", exports.coco_json(range(14)))
    for number in range(14):
        exports.photo(root / f"images/f{number}.png", number)
    own = sets(SMALL_OWN_DATA | {"DATASET_DIR": root})
    log = command("train", RECIPE, "--out", tmp_path / "run", "--batches", 1, *own).stderr
    assert "read as COCO JSON" in log
    assert "no validation split, so 2 of the 14 images are held out" in log
    assert "training leaves out 2 more" in log  # since the boxes drift, as in a clip
    assert "Training on 10 images" in log
    shown = command("check", RECIPE, *own).stdout
    assert "Format: COCO JSON" in shown
    assert "2 of the 14" in shown
    with Image.open(shown.rpartition("Picture: ")[2].strip()) as sheet:
        assert sheet.height > 8 * 192


def test_where_two_readings_fit(tmp_path, caplog):
    exports.coco_roboflow(tmp_path)
    exports.roboflow_masks(tmp_path)
    with pytest.raises(unite.UserError, match=r"\(coco\) and as .*\(roboflow\).*LABELS.FORMAT"):
        check(tmp_path, **{"LABELS.JOIN": False})
    assert check(tmp_path)["format"] == "Roboflow's masks"
    assert check(tmp_path, **{"LABELS.FORMAT": "coco"})["format"] == "COCO JSON"
    with pytest.raises(unite.UserError, match="holds no YOLO"):
        check(tmp_path, **{"LABELS.FORMAT": "yolo"})

    exports.suffixed_masks(plain := tmp_path / "plain")  # as it was read before there were exports
    exports.labelme(plain, "images", "images")
    assert "plain" in check(plain, **{"LABELS.JOIN": False})["format"]
    assert re.search(r"\(masks\) and as .*\(labelme\).*LABELS.FORMAT", caplog.text)


def annotation(**changes):
    return lambda content: content["annotations"][1].update(changes)


def boxes_alone(content):
    for own in content["annotations"]:
        own.update(segmentation=[], bbox=[1, 1, 5, 5])


SHORT = {"size": [HEIGHT, WIDTH], "counts": "P137"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (annotation(category_id=5), "annotation 71 has category_id 5.*export again"),
        (annotation(image_id=50), "annotation 71 has image_id 50.*export again"),
        (
            annotation(segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
            "annotation 71.*odd count.*export again",
        ),
        (annotation(segmentation=[[1, 2, 3, 4, 5, 1e9]]), "annotation 71.*far outside"),
        (annotation(segmentation=[["a"] * 6]), "annotation 71.*export again"),
        (annotation(segmentation=SHORT), "annotation 71.*do not add up"),
        (annotation(segmentation=SHORT | {"counts": [5, 5]}), "annotation 71.*do not add up"),
        (annotation(segmentation=SHORT | {"size": [5, 5]}), r"annotation 71.*mask is \[5, 5\]"),
        (lambda c: c["annotations"][1].pop("image_id"), "entry 2 of annotations has no image_id"),
        (lambda c: c["images"][1].pop("file_name"), "entry 2 of images has no file_name"),
        (lambda c: c["images"][1].update(id=2), "entry 2 of images repeats the id 2"),
        (lambda c: c["images"][1].update(file_name="f2.png"), "lists the image valid/f2.png twice"),
        (
            lambda c: c["images"][1].update(width=9),
            "says that valid/f3.png is 48×9.*Use the images",
        ),
        (lambda c: c.pop("categories"), "no list of categories.*Export it again"),
        (boxes_alone, "holds boxes alone.*Export polygons"),
    ],
)
def test_a_broken_coco_file_is_named_with_its_entry_and_a_remedy(tmp_path, change, message):
    exports.coco_roboflow(tmp_path)
    edit(tmp_path / "valid/_annotations.coco.json", change)
    with pytest.raises(unite.UserError, match=f"valid/_annotations.coco.json.*{message}"):
        check(tmp_path)


@pytest.mark.parametrize(
    ("write", "name", "content", "message"),
    [
        (exports.coco_cvat, "annotations/instances_Val.json", '{"images": [', "Export it again"),
        (exports.coco_cvat, "images/Val/f3.png", None, "does not exist. Restore it"),
        (exports.labelme, "val/f2.json", "", "Save it again in LabelMe"),
        (exports.labelme, "val/f2.json", '{"shapes": [{}]}', "shape 1 has no label"),
        (exports.labelme, "val/f2.json", '{"shapes": [{"label": "a"}]}', "shape 1.*no 'points'"),
        (exports.labelme, "val/f9.json", '{"shapes": [], "imagePath": "x.jpg"}', "is for x.jpg"),
        (exports.labelme_in_seg, "labels.txt", "crate", None),
        (exports.yolo, "valid/labels/f2.txt", "\n7 0 0 1 0 1 1", "line 2.*no class 7"),
        (exports.yolo, "valid/labels/f2.txt", "0 5 5 40 5 40 30", "line 1.*in fractions"),
        (exports.yolo, "valid/labels/f2.txt", "0 0,5 0,5 1 0 1 1", "line 1.*CLASS x y"),
        (exports.yolo, "data.yaml", "nc: 2", "no 'names'"),
        (exports.cvat_masks, "labelmap.txt", "a:0,0,0::\nb:red::", "line 2.*name:r,g,b"),
        (exports.cvat_masks, "labelmap.txt", "a:0,0,0::\nb:0,0,0::", "gives a and b a colour"),
        (exports.voc, "SegmentationClass/f2.png", None, "does not exist"),
        (exports.roboflow_masks, "valid/_classes.csv", "filename, cat\na.jpg, 1", "whole images"),
        (exports.cvat_cityscapes, "gtFine/val/f2_gtFine_labelIds.png", "", "Save it again"),
    ],
)
def test_other_broken_exports(tmp_path, write, name, content, message):
    write(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    expected = (
        f"{name}.*{message}" if message else "f2.json gives .* the class 'pallet'.*labels.txt"
    )
    with pytest.raises(unite.UserError, match=expected):
        check(tmp_path)


def test_exports_without_their_images_and_of_boxes(tmp_path):
    for write, images in ((exports.coco_cvat, "images"), (exports.cvat_masks, "JPEGImages")):
        write(root := tmp_path / write.__name__)
        shutil.rmtree(root / images)
        with pytest.raises(unite.UserError, match="export with the images"):
            check(root)
    exports.yolo(root := tmp_path / "yolo")
    for path in root.glob("*/labels/*"):
        path.write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(unite.UserError, match="boxes alone"):
        unite.check(CONST, settings=settings(root, tasks=["seg"]))


def test_a_label_map_with_no_colours_has_vocs(tmp_path):
    exports.voc(tmp_path, np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], "B").__getitem__)
    (tmp_path / "labelmap.txt").write_text("background:::\ncrate:::\npallet:::")
    np.testing.assert_array_equal(masks(tmp_path), [mask(2), mask(3)])
    shutil.rmtree(tmp_path / "SegmentationClass")
    add_line(tmp_path / "Annotations/f0.xml", "<annotation/>")
    with pytest.raises(unite.UserError, match=r"f0\.xml is Pascal VOC's XML, which holds boxes"):
        check(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    exports.coco_roboflow(root := tmp_path_factory.mktemp("model") / "set")
    own = SMALL_OWN_DATA | {"DATASET_DIR": root}
    return unite.train(RECIPE, root.parent / "run", settings=own, batches=1, batch_size=2)


@pytest.mark.parametrize("write", [exports.coco_roboflow, exports.roboflow_masks, exports.yolo])
def test_its_test_split_is_scored_even_on_its_own(tmp_path, model, write):
    def frames(split):
        own = {"DATASET_DIR": tmp_path}
        return unite.evaluate(model, settings=own, split=split, per_frame=True)["frames"]

    write(tmp_path)
    every, test = frames("all"), frames("test")
    assert (len(every), len(test)) == (5, 1)
    assert test.items() < every.items()
    for split in ("train", "valid") if write is not exports.yolo else ():
        shutil.rmtree(tmp_path / split)
    assert frames("test") == test


def test_a_class_that_is_only_absent_is_not_forgiven(tmp_path, model):
    def without_crates(content):
        content["shapes"] = [own for own in content["shapes"] if own["label"] != "crate"]

    exports.labelme(tmp_path)
    for path in tmp_path.rglob("*.json"):
        edit(path, without_crates)
    found = []
    for _ in range(2):
        found.append(unite.evaluate(model, settings={"DATASET_DIR": tmp_path})["class_iou"]["seg"])
        (tmp_path / "labels.txt").write_text("\n".join(NAMES))
    assert found[0] == pytest.approx(found[1], nan_ok=True)


def test_an_edit_to_a_file_for_all_images_shows_only_in_its_images_checksum(tmp_path):
    def each():
        with isolated():
            frames = validation_set(tmp_path, tasks=["seg"]).frames
            return Inventory.of(frames, with_labels=True).labels["seg"].tolist()

    exports.coco_roboflow(tmp_path)
    (tmp_path / "points.csv").write_text("image,x,y,class\nf2.png,1,1,crate\nf3.png,1,1,crate\n")
    before = each()
    edit(next(tmp_path.glob("valid/*.json")), lambda content: content["annotations"].pop())
    between = each()
    assert [a == b for a, b in zip(before, between, strict=True)] == [True, False]
    add_line(tmp_path / "points.csv", "f2.png,5,5,pallet")
    assert [a == b for a, b in zip(between, each(), strict=True)] == [False, True]


def test_so_does_a_new_point_above_the_export_by_a_roundabout_path(tmp_path):
    def each():
        with isolated():
            frames = validation_set(tmp_path / "data" / ".." / "data", tasks=["seg"]).frames
            return Inventory.of(frames, with_labels=True).labels["seg"].tolist()

    for name in ("train/images/a", "val/images/b", "val/images/c"):
        save(tmp_path / "data" / "inner" / f"{name}.png", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    answers = tmp_path / "data" / "points.csv"
    answers.write_text("image,x,y,class\na.png,1,1,crate\nb.png,1,1,crate\nc.png,1,1,pallet\n")
    before = each()
    add_line(answers, "b.png,5,5,pallet")
    assert [a == b for a, b in zip(before, each(), strict=True)] == [False, True]
