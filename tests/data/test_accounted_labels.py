"""Every split, label and annotation of an export is read or reported."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support import exports
from tests.support.datasets import add_line, save
from tests.support.exports import COLOURS, HEIGHT, NAMES, WIDTH, mask, photo
from unite.data.formats import recognise
from unite.data.formats.class_names import numbered_classes, places_of_classes
from unite.data.formats.matching import match_names
from unite.data.labels import ClassMap
from unite.data.layouts.folder import Folder
from unite.utils.errors import UserError


def opened(root, role="train"):
    recognise.cache_clear()
    return Folder(root).open(role, ["seg"])


def stems(root, role="train"):
    frames = opened(root, role)
    assert not [*frames.problems, *frames.missing]
    return [frames.name(i).rpartition("/")[2].partition(".")[0] for i in range(len(frames))]


def masks(root, role="train", **options):
    frames, kind = opened(root, role), ClassMap(3, **options)
    assert not [*frames.problems, *frames.missing]
    return [frames.label(i, "seg", kind, (HEIGHT, WIDTH)) for i in range(len(frames))]


def assert_masks(root, numbers, role="train"):
    np.testing.assert_array_equal(masks(root, role), [mask(number) for number in numbers])


def plain(root, encode=lambda values, _: values, images="images", labels="seg"):
    for number in range(4):
        photo(root / images / f"f{number}.png", number)
        save(root / labels / f"f{number}.png", encode(mask(number), number))
    add_line(root / "class_names.txt", "\n".join(NAMES))


def coco(root, **contents):
    for name, content in contents.items():
        exports.write_json(root / f"annotations/{name}.json", content)
        for image in content["images"]:
            photo(root / "images" / image["file_name"], image["id"])


def test_names_match_loosely_but_never_by_a_guess():
    pairs = match_names(["a", "A", "b c", "d", "Ee", "eE"], ["A", "a.jpg", "B%20c", "d", "D", "ee"])
    assert pairs == {"A": "A", "a": "a.jpg", "b c": "B%20c", "d": "d"}


@pytest.mark.parametrize(
    ("write", "pattern"),
    [
        (exports.yolo, "train/labels/{}.txt"),
        (exports.voc, "SegmentationClass/{}.png"),
        (exports.roboflow_masks, "train/{}_mask.png"),
        (exports.cvat_cityscapes, "gtFine/train/{}_gtFine_labelIds.png"),
        (exports.suffixed_masks, "train/seg/{}_L.png"),
        (plain, "seg/{}.png"),
    ],
)
def test_a_respelled_label_is_used_and_a_stray_one_is_missing_its_image(tmp_path, write, pattern):
    write(tmp_path)
    label = (tmp_path / pattern.format("f1")).rename(tmp_path / pattern.format("F%31.png"))
    np.testing.assert_array_equal(masks(tmp_path)[:2], [mask(0), mask(1)])
    (tmp_path / pattern.format("stray")).write_bytes(label.read_bytes())
    (message,) = opened(tmp_path).missing
    assert f"{pattern.format('stray')} is a label that matches no image" in message


def test_a_folder_that_splits_share_has_orphans_only_if_no_split_has_their_image(tmp_path):
    for split, number in exports.each():
        photo(tmp_path / f"{split}/images/f{number}.png", number)
        save(tmp_path / f"seg/f{number}.png", mask(number))
    assert_masks(tmp_path, [0, 1])
    (tmp_path / "val/images/f3.png").unlink()
    assert "seg/f3.png is a label" in opened(tmp_path).missing[0]


@pytest.mark.parametrize("write", exports.WRITERS, ids=lambda write: write.__name__)
def test_depth_for_all_splits_has_an_orphan_only_with_a_stray_file(tmp_path, write):
    write(tmp_path)
    for name in ("f0", "f1", "f2", "f3", "stray"):
        save(tmp_path / f"depth/{name}_depth.png", mask(0))
    frames = Folder(tmp_path).open("train", ["depth"])
    assert (len(frames), frames.n_incomplete) == (2, 1)
    assert "stray_depth.png is a label" in frames.missing[0]


def test_a_second_folder_of_a_split(tmp_path):
    exports.suffixed_masks(tmp_path)
    (tmp_path / "val").rename(tmp_path / "train2")
    assert_masks(tmp_path, range(4))


@pytest.mark.parametrize("second", ["instances_week2", "instances_train_b", "week2"])
def test_coco_files_that_share_an_image(tmp_path, second):
    first, more = exports.coco_json([0, 1]), exports.coco_json([1, 2], ids=(1, 2))
    del first["annotations"][3], more["annotations"][0]
    coco(
        tmp_path, instances_train=first, instances_minival=exports.coco_json([3]), **{second: more}
    )
    (tmp_path / "images/f2.png").rename(tmp_path / "images/F2.PNG")
    assert_masks(tmp_path, [0, 1, 2])


def test_a_coco_file_of_all_images_adds_no_held_out_one(tmp_path):
    numbers = {"train": [0], "val": [1], "test": [2], "all": range(4)}
    coco(tmp_path, **{f"instances_{name}": exports.coco_json(n) for name, n in numbers.items()})
    assert stems(tmp_path) == ["f0", "f3"]


def test_unusable_annotations_and_undrawn_images_are_counted(tmp_path):
    content = exports.coco_json([0, 1])
    content["annotations"][2].update(segmentation=[[1, 1, 5, 5]])
    content["annotations"][3].update(segmentation=[], bbox=[1, 1, 9, 9], keypoints=[2, 2, 2])
    coco(tmp_path, instances_train=content)
    unusable, undrawn = opened(tmp_path).warnings
    assert "2 of 4 annotations" in unusable
    assert undrawn.startswith("1 of 2 images")
    assert not masks(tmp_path)[1].any()
    (tmp_path / "unlabelled").mkdir()
    (tmp_path / "images/f1.png").rename(tmp_path / "unlabelled/f1.png")
    assert stems(tmp_path) == ["f0"]


def test_a_rotated_box_is_turned_clockwise(tmp_path):
    content = exports.coco_json([0])
    turned = {"segmentation": [], "bbox": [12, 22, 40, 4], "attributes": {"rotation": 45}}
    content["annotations"] = [content["annotations"][0] | turned]
    coco(tmp_path, instances_train=content)
    (drawn,) = masks(tmp_path)
    assert (drawn[34, 42], drawn[14, 42], drawn[24, 48]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (exports.cvat_masks, "SegmentationClass/f1.png"),
        (exports.cvat_cityscapes, "gtFine/train/f1_gtFine_labelIds.png"),
        (exports.yolo, "train/labels/f1.txt"),
    ],
)
def test_a_frame_with_no_label_file_is_background_and_counted(tmp_path, write, name):
    write(tmp_path)
    (tmp_path / name).unlink()
    np.testing.assert_array_equal(masks(tmp_path), [mask(0), 0 * mask(1)])
    assert opened(tmp_path).warnings[0].startswith("1 of 2 images")


@pytest.mark.parametrize(
    ("stated", "train", "val"),
    [
        ("train: [a/images, b/images]\nval: c/images", "012", "3"),
        ("path: /old/set\ntrain: c/images\nval: 'D:\\set\\a\\images'", "3", "01"),
        ("train: first.txt\nval: [second.txt]", "02", "13"),
        ("train: [a/images, first.txt]\nval: second.txt", "02", "13"),
    ],
)
def test_the_yaml_file_decides_the_splits(tmp_path, stated, train, val):
    exports.yolo(tmp_path, splits={"a": (0, 1), "b": (2,), "c": (3,)})
    (tmp_path / "data.yaml").write_text(f"{stated}\nnames: [crate, pallet]")
    (tmp_path / "first.txt").write_text("./a/images/f0.png\n/old/set/b/images/f2.png")
    (tmp_path / "second.txt").write_text("data/a/images/F1.png\nC:\\set\\c\\images\\f3.png")
    assert_masks(tmp_path, map(int, train))
    assert_masks(tmp_path, map(int, val), "val")
    add_line(tmp_path / "second.txt", "\na/images/gone.png")
    if "second" in stated:
        assert "gone.png does not exist" in opened(tmp_path, "val").missing[0]


@pytest.mark.parametrize(
    ("stated", "points"), [("kpt_shape: [2, 2]", "0.3 0.2 0.5 0.6"), ("", "0.3 0.2 2.000 0 0 0")]
)
def test_pose_labels_are_refused(tmp_path, stated, points):
    exports.yolo(tmp_path)
    add_line(tmp_path / "data.yaml", stated)
    for path in tmp_path.glob("*/labels/*"):
        path.write_text(f"0 0.4 0.4 0.3 0.5 {points}")
    with pytest.raises(UserError, match="pose labels"):
        opened(tmp_path)


def test_label_studios_yolo(tmp_path):
    exports.yolo(tmp_path, "{part}", {"": (0, 1)})
    (tmp_path / "data.yaml").unlink()
    (tmp_path / "classes.txt").write_text("crate\npallet\n")
    categories = [{"id": 0, "name": "crate"}, {"id": 1, "name": "pallet"}]
    (tmp_path / "notes.json").write_text(json.dumps({"categories": categories}))
    assert_masks(tmp_path, [0, 1])
    assert {"classes.txt", "notes.json"} <= set(recognise(tmp_path).description_files())


def test_ultralytics_masks_with_a_label_mapping(tmp_path):
    values = np.array([7, 9, 3], np.uint8)
    plain(tmp_path, lambda classes, _: values[classes], "images/training", "gt/training")
    (tmp_path / "class_names.txt").unlink()
    mapping = "label_mapping: {7: ignore_label, 9: 1, 3: 2}"
    add_line(tmp_path / "data.yaml", f"masks_dir: gt\nnames: [a, b, c]\n{mapping}")
    np.testing.assert_array_equal(masks(tmp_path)[0], np.where(mask(0), mask(0), 255))
    assert recognise(tmp_path).class_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("Images", "Masks"),
        ("images/training", "annotations/training"),
        ("train/images", "train/labels"),
    ],
)
def test_masks_in_folders_of_other_names(tmp_path, images, labels):
    plain(tmp_path, images=images, labels=labels)
    assert_masks(tmp_path, range(4))
    assert Folder(tmp_path).has_labels("seg")


def indexed(values, colours):
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def test_masks_that_look_alike_mean_alike(tmp_path):
    orders = np.array([[0, 1, 2], [0, 2, 1], [2, 0, 1], [0, 1, 2]])
    plain(tmp_path, lambda values, n: indexed(orders[n].argsort()[values], COLOURS[orders[n]]))
    save(tmp_path / "seg/f3.png", indexed(mask(3), [[0, 0, 0], [1, 2, 3], [4, 5, 6]]))
    assert_masks(tmp_path, range(4))
    assert "different orders" in opened(tmp_path).warnings[0]
    save(tmp_path / "seg/f3.png", indexed(mask(3), [[0, 0, 0], COLOURS[2], [4, 5, 6]]))
    with pytest.raises(UserError, match=r"f3\.png and .*f0\.png have palettes that disagree"):
        masks(tmp_path)


def test_one_message_gives_the_colours_of_all_masks(tmp_path):
    plain(tmp_path, lambda values, n: COLOURS[values.clip(max=1 if n < 3 else 2)])
    with pytest.raises(UserError) as error:
        masks(tmp_path)
    assert f"'LABELS.COLORS={sorted(COLOURS.tolist())}'" in str(error.value)


def test_a_numbered_list_goes_by_its_numbers(tmp_path):
    plain(tmp_path, lambda values, _: np.array([0, 5, 9], np.uint8)[values])
    (tmp_path / "class_names.txt").write_text("id,name\n9,pallet\n0,background\n5,crate\n255,void")
    assert_masks(tmp_path, range(4))
    assert recognise(tmp_path).class_names == NAMES
    save(tmp_path / "seg/f0.png", mask(0))
    with pytest.raises(UserError, match=r"holds the value 2.*class_names\.txt"):
        masks(tmp_path)
    assert not numbered_classes(["10 cents", "1 euro"])


def test_a_run_that_stored_a_numbered_lists_lines_keeps_its_classes():
    assert places_of_classes(NAMES, ["2,pallet", "0,background", "1,crate"]) == [0, 1, 2]
