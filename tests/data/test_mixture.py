"""A data set holds labels in several formats and folders at once."""

import shutil

import numpy as np
import pytest
from PIL import Image

import unite
from tests.support import exports, more_exports
from tests.support.commands import ROOT
from tests.support.datasets import add_line, save
from tests.support.exports import NAMES, labelme_json, mask, photo, write_json
from tests.support.labelling import SMALL
from unite.data.labels import OBJECTS, ClassMap, ObjectMap
from unite.data.layouts.folder import Folder
from unite.data.marks.checksums import MARK
from unite.data.marks.polygons import labelme_checksum
from unite.utils.isolation import isolated

RECIPE = ROOT / "experiments/folder/cpu.yaml"
DRUM = ("drum", [[0, 0], [3, 3]], "rectangle")


def read(root, role="train", **options):
    """Return the classes, each labelled image's mask by its name, and the frames."""
    with isolated():
        folder = Folder(root, **options)
        frames, names = folder.open(role, ["seg"]), folder.class_names("seg")
        kinds = {"seg": ClassMap(len(names))}
        labelled = [index for index in range(len(frames)) if frames.labelled(index)]
        assert [*frames.problems, *frames.missing] == []
        return (
            names,
            {frames.name(i): frames.read(i, kinds).labels["seg"] for i in labelled},
            frames,
        )


def assert_masks(masks, numbers):
    assert sorted(masks) == sorted(numbers)
    for name, number in numbers.items():
        np.testing.assert_array_equal(masks[name], mask(number), name)


def with_masks(root, folder="seg"):
    for split, number in exports.each():
        photo(root / f"{split}/images/f{number}.png", number)
        save(root / f"{split}/{folder}/f{number}.png", mask(number))
    add_line(root / "class_names.txt", "\n".join(NAMES))
    return {f"train/images/f{number}.png": number for number in (0, 1)}


def drawn(path, number, *more):
    write_json(path, labelme_json(number, *more) | {"imagePath": f"{path.stem}.png"})


def predicted(path, number, corrected=True):
    content = labelme_json(number) | {"imagePath": f"{path.stem}.png"}
    write_json(path, content | {MARK: labelme_checksum(content["shapes"][corrected:])})


@pytest.mark.parametrize("write", [drawn, predicted])
@pytest.mark.parametrize("masks", ["seg", "masks"])
@pytest.mark.parametrize(
    ("image", "label", "copy"),
    [
        ("train/images", "train/images", False),
        ("train/images", "train/{masks}", False),
        ("train/images", "train", False),
        ("train/images", "round1", False),
        ("train/images", "train/images/corrected", True),
        ("train/images", "predictions/labelme", True),
        ("train/corrected", "train/corrected", False),
        ("unlabelled", "unlabelled", False),
        ("unlabelled", "train/{masks}", False),
        ("unlabelled", "corrections/labelme", True),
    ],
)
def test_labelme_files_join_masks_wherever_they_are_put(tmp_path, write, masks, image, label, copy):
    expected = with_masks(tmp_path, masks) | {f"{image}/f5.png": 5}
    original = photo(tmp_path / image / "f5.png", 5)
    write(file := tmp_path / label.format(masks=masks) / "f5.json", 5)
    if copy:
        shutil.copy(original, file.parent)
    names, found, frames = read(tmp_path)
    assert (names, frames.warnings) == (NAMES, [])
    assert frames.format == "plain folders of masks, with LabelMe JSON for 1 image"
    assert_masks(found, expected)


@pytest.mark.parametrize("write", [*exports.WRITERS, *more_exports.WRITERS])
def test_a_folder_of_corrections_adds_to_every_format_and_renumbers_nothing(tmp_path, write):
    write(tmp_path / "export")
    names, before, _ = read(tmp_path)
    for place in ("export/round1", "corrections"):
        photo(tmp_path / place / "new.png", 5)
        predicted(tmp_path / place / "new.json", 5)
        now, after, _ = read(tmp_path)
        (added,) = after.keys() - before.keys()
        assert now[: len(names)] == names
        np.testing.assert_array_equal(np.take(now, after.pop(added)), np.take(NAMES, mask(5)))
        np.testing.assert_equal(after, before)
        shutil.rmtree(tmp_path / place)


@pytest.mark.parametrize("write", [*exports.WRITERS, *more_exports.WRITERS])
def test_every_format_joins_masks_by_the_names_of_its_classes(tmp_path, write):
    batch = "corrections" if write is exports.suffixed_masks else "batch2"  # the main format
    write(tmp_path / batch)
    own_names, own, _ = read(tmp_path / batch)
    photo(tmp_path / "images/a.png", 9)
    save(tmp_path / "seg/a.png", 7 * np.uint8(mask(9) == 2))
    add_line(tmp_path / "class_names.txt", "0,Background\n7,Pallet")
    names, found, _ = read(tmp_path)
    assert names[:2] == ("Background", "Pallet")
    np.testing.assert_array_equal(found.pop("images/a.png"), mask(9) == 2)
    assert [name.removeprefix(f"{batch}/") for name in found] == sorted(own)
    for name, values in own.items():
        joined = np.char.lower(np.take(names, found[f"{batch}/{name}"], mode="clip"))
        np.testing.assert_array_equal(joined, np.take(own_names, values, mode="clip"))
    assert len(read(tmp_path, "val")[1]) == len(read(tmp_path / batch, "val")[1])


@pytest.mark.parametrize("write", [with_masks, exports.coco_roboflow])
def test_images_that_are_set_aside_in_the_main_format_do_not_train(tmp_path, write):
    write(tmp_path)
    before = read(tmp_path)[1]
    write(tmp_path / "rejected")
    for path in (tmp_path / "rejected").rglob("*.*"):
        if path.suffix != ".json" and path.parent.name not in ("seg", "rejected"):
            photo(path, 20 + int(path.stem[-1]))
    np.testing.assert_equal(read(tmp_path)[1], before)
    unused = unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})["files"]["unused"]
    assert any("into corrections/" in reason for reason in unused)
    (tmp_path / "rejected").rename(tmp_path / "corrections")
    assert len(read(tmp_path)[1]) == 2 * len(before)


def test_the_rule_for_an_image_with_two_labels(tmp_path):
    with_masks(tmp_path)
    steps = [
        (drawn, "train/images", 4, 0),  # from which the mask may have been made
        (lambda *given: predicted(*given, corrected=False), "round1", 5, 0),
        (predicted, "round10", 6, 6),
        (predicted, "round9", 7, 6),
        (drawn, "train/corrected", 8, 8),
    ]
    for write, folder, number, expected in steps:
        write(tmp_path / folder / "f0.json", number)
        np.testing.assert_array_equal(read(tmp_path)[1]["train/images/f0.png"], mask(expected))
    findings = unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})
    assert "train/corrected/f0.json is used, and train/seg/f0.png is not" in str(
        findings["warnings"]
    )
    assert sorted(map(len, findings["files"]["unused"].values())) == [1, 4]


def test_a_copy_keeps_its_originals_split_and_a_namesake_is_a_new_image(tmp_path):
    expected = with_masks(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(tmp_path / "val/images/f2.png") as upright:
        (tmp_path / "corrections").mkdir()
        upright.save(tmp_path / "corrections/f2.jpg", quality=95)
        upright.rotate(90, expand=True).save(tmp_path / "val/images/f2.jpg", quality=95, exif=exif)
    (tmp_path / "val/images/f2.png").unlink()
    predicted(tmp_path / "corrections/f2.json", 6)
    photo(tmp_path / "corrections/f0.png", 20)
    predicted(tmp_path / "corrections/f0.json", 7)
    assert_masks(read(tmp_path)[1], expected | {"corrections/f0.png": 7})
    scored = read(tmp_path, "val", orientation="stored")[1]
    assert_masks(scored, {"val/images/f2.jpg": 6, "val/images/f3.png": 3})


def test_a_correction_replaces_a_labelme_file(tmp_path):
    for number in (0, 1):
        photo(tmp_path / f"f{number}.png", number)
        drawn(tmp_path / f"f{number}.json", number)
    for name, number in (("round1", 5), ("round2", 6)):
        photo(tmp_path / name / "f0.png", 0)
        predicted(tmp_path / name / "f0.json", number)
    predicted(tmp_path / "corrections/f1.json", 7)
    assert_masks(read(tmp_path)[1], {"f0.png": 6, "f1.png": 7})


@pytest.mark.parametrize("images", ["", "images/", "day1/"])
def test_corrections_join_points_and_add_no_background_that_the_model_lacked(tmp_path, images):
    for number in range(4):
        photo(tmp_path / f"{images}f{number}.png", number)
    add_line(tmp_path / "points.csv", f"image,x,y,class\n{images}f0.png,1,1,pallet\nf1.png,2,2,sky")
    for number in (1, 2):
        photo(tmp_path / f"round1/f{number}.png", number)
        predicted(tmp_path / f"round1/f{number}.json", number, corrected=number == 1)
    names, found, frames = read(tmp_path)
    assert (names, len(frames)) == (("pallet", "sky", "crate"), 2)
    expected = np.uint8([255, 2, 0])[mask(1)]
    expected[:5, :5] = 1
    np.testing.assert_array_equal(found[f"{images}f1.png"], expected)
    with isolated():
        assert len(Folder(tmp_path, to_label=True).open("train", ["seg"])) == 4


def test_a_new_class_follows_and_is_named_and_objects_need_asking_for(tmp_path):
    with_masks(tmp_path)
    photo(tmp_path / "round1/f5.png", 5)
    drawn(tmp_path / "round1/f5.json", 5, DRUM)
    add_line(tmp_path / "round1/class_names.txt", "pallet\ncrate\nbackground")
    drawn(tmp_path / "train/images/f0.json", 0, ("unused", *DRUM[1:]))
    names, found, frames = read(tmp_path)
    assert (names, found["round1/f5.png"][0, 0]) == ((*NAMES, "drum"), 3)
    assert f"drum (in {tmp_path / 'round1/f5.json'})" in frames.warnings[0]
    with isolated():
        assert "'drum'" in Folder(tmp_path, classes=NAMES).open("train", ["seg"]).problems[0]
        assert not Folder(tmp_path).has_objects()
        objects = Folder(tmp_path).open("train", [OBJECTS])
        assert objects.label(2, OBJECTS, ObjectMap(), None).max() == 3


def test_faults_of_further_labels_are_named(tmp_path):
    with_masks(tmp_path)
    drawn(tmp_path / "old/gone.json", 5)
    drawn(tmp_path / "unlabelled/f6.json", 6)
    write_json(tmp_path / "unlabelled/f7.json", labelme_json(7) | {"shapes": []})
    for number in (6, 7):
        photo(tmp_path / f"unlabelled/f{number}.png", number)
    findings = unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})
    assert "gone.json has a label for gone, but no image" in findings["warnings"][0]
    assert findings["files"]["unused"]["images that wait to be labelled"] == ["unlabelled/f7.png"]
    assert findings["splits"]["train"]["images"] == 3
    predicted(tmp_path / "round1/lost.json", 5)
    (cut := tmp_path / "unlabelled/f6.json").write_text(cut.read_text()[:-9])
    with pytest.raises(unite.UserError) as error:
        unite.check(RECIPE, settings={"DATASET_DIR": tmp_path})
    problems = str(error.value.result["problems"])
    assert "lost.json has a label" in problems
    assert "f6.json cannot be read" in problems


def test_points_are_asked_only_on_images_that_no_correction_covers(tmp_path):
    for number in range(3):
        photo(tmp_path / f"f{number}.png", number)
    add_line(tmp_path / "points.csv", "image,x,y,class\nf0.png,1,1,background")
    predicted(tmp_path / "corrections/f1.json", 1)
    recipe = RECIPE.with_name("dinov2.yaml")
    questions = unite.suggest(recipe, count=6, settings=SMALL | {"DATASET_DIR": tmp_path})
    assert {question["image"] for question in questions} == {"f0.png", "f2.png"}
    assert set(questions[0]["classes"]) == set(NAMES)
