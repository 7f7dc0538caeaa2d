"""A photo that was saved again is the same image, and another photo is not."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.photos import add, config, file_names, photo, record_of, sides
from unite.building import splits
from unite.data.splits.contents import LOOK, nearest_looks
from unite.data.splits.seen import Seen, scored_alike, training_difference
from unite.settings.migrations import upgrade_metadata
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

TURNED = Image.Exif()
TURNED[0x0112] = 6


@isolated()
def scored(root, seen):
    frames = splits.validation_samples(config(root), seen=seen).frames
    return {int(name.split(".")[0].split("_")[0]) % 100 for name in file_names(frames)}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    for index in range(14):
        add(root, f"{index}.jpg", photo(index, (203, 150)), quality=92)
    return root, record_of(root), {int(name[:-4]) for name in sides(root)[1]}


@pytest.mark.parametrize(
    ("ending", "size", "options"),
    [
        (".jpg", (203, 150), {"quality": 25}),
        (".png", (203, 150), {}),
        (".webp", (81, 60), {}),
        ("_jpg.rf.0a1b.jpg", (256, 256), {}),
        (".jpg", (203, 150), {"exif": TURNED}),
    ],
)
def test_a_second_export_has_the_same_hold_out(first, tmp_path, ending, size, options):
    root, record, held = first
    for index in range(14):
        image = Image.open(root / f"train/images/{index}.jpg").resize(size)
        add(tmp_path, name := f"{100 + index}{ending}", image)
        image = image.transpose(Image.Transpose.ROTATE_90) if "exif" in options else image
        image.save(tmp_path / "train/images" / name, **options)
    assert scored(tmp_path, Seen.from_record(record)) == held


def test_of_a_new_validation_split_only_copies_of_training_images_are_left_out(first, tmp_path):
    _, record, held = first
    add(tmp_path, "99.png", photo(99))
    for index in range(30):
        add(tmp_path, f"{index}.jpg", photo(index, (160, 120)), "val", quality=60)
    assert scored(tmp_path, Seen.from_record(record)) == held | set(range(14, 30))


def test_no_model_is_scored_on_another_export_of_its_training_images(first, tmp_path):
    _, record, held = first
    for index in range(14):
        add(tmp_path, f"{index}.png", photo(index))
    later = Seen.from_record(record_of(tmp_path, **{"TRAIN.HOLDOUT": 0.9}))
    both = Seen(later.training, later.validation, rivals=(Seen.from_record(record),))
    assert scored(tmp_path, both) == held & scored(tmp_path, later)


def test_a_record_with_no_looks_gets_them_from_its_runs_data(first, tmp_path):
    root, record, held = first
    seen = Seen.from_record(record)
    parts = {"trained": seen.training, "held_out": seen.validation}
    images = {name: part.rows["digest"].tobytes().hex() for name, part in parts.items()}
    old = upgrade_metadata({"images": images, "settings": config(root)})
    for index in range(14):
        add(tmp_path, f"{index}.png", photo(index))
    with isolated():
        seen = splits.seen_by(old)
    assert scored(tmp_path, seen) == held


def fixed_camera(root, indices, split, side, first_name=0, **options):
    for number, index in enumerate(indices, first_name):
        left, top = 20 + 25 * (index % 6), 15 + 25 * (index // 6)
        (image := photo(0, (192, 144))).paste((255, 255, 255), (left, top, left + side, top + side))
        add(root, f"{number}.jpg", image, split, **options)


def test_a_fixed_cameras_new_photos_are_new_and_its_old_ones_are_known(tmp_path):
    fixed_camera(tmp_path / "first", range(20), "train", 10, quality=90)
    fixed_camera(tmp_path / "second", range(20), "train", 10, 100, quality=70)
    seen = Seen.from_record(record_of(tmp_path / "first"))
    assert scored(tmp_path / "second", seen) == scored(tmp_path / "first", seen)
    fixed_camera(tmp_path / "second", range(20, 30), "val", 10, quality=90)
    assert scored(tmp_path / "second", seen) == set(range(10))


def test_photos_that_looks_cannot_tell_apart_go_by_name_or_are_not_scored(tmp_path):
    fixed_camera(tmp_path / "first", range(20), "train", 1, quality=90)
    fixed_camera(tmp_path / "named", range(20), "train", 1, quality=70)
    fixed_camera(tmp_path / "renamed", range(20), "train", 1, 100, quality=70)
    seen = Seen.from_record(record_of(tmp_path / "first"))
    assert scored(tmp_path / "named", seen) == scored(tmp_path / "first", seen)
    with pytest.raises(UserError, match="near-copies"):
        scored(tmp_path / "renamed", seen)


def test_the_search_by_brightness_finds_what_comparing_every_pair_does(monkeypatch):
    monkeypatch.setattr("unite.data.splits.contents._N_COMPARED", 5000)
    rng = np.random.default_rng(0)
    originals = np.c_[rng.uniform(100, 25000, 500), rng.normal(0, 900, (500, LOOK - 1))].round()
    looks = np.r_[originals[::-2] + rng.normal(0, 30, (250, LOOK)), originals[:50] + 600]
    index, _, is_sure = nearest_looks(looks, originals, np.zeros(300), np.ones(500))
    nearest = np.linalg.norm(looks[:250, None] - originals, axis=2).argmin(1)
    assert (index.tolist(), is_sure.sum()) == ([*nearest, *[-1] * 50], 250)


def test_records_tell_how_their_data_differs(tmp_path):
    for index in range(6):
        add(tmp_path, f"{index}.png", photo(index))
    add(tmp_path, "9.png", photo(9), "val")
    before = record_of(tmp_path)
    assert not training_difference(before, before).differs
    for name in ("images/0.png", "seg/0.png", "images/1.png"):
        (tmp_path / "train" / name).unlink()
    photo(1).save(tmp_path / "train/images/1.jpg")
    add(tmp_path, "2.png", photo(2), classes=[0, 1])
    for index in (6, 7):
        add(tmp_path, f"{index}.png", photo(index))
    after = record_of(tmp_path)
    assert training_difference(before, after) == (6, 7, True, 5, 1)
    assert scored_alike(before, after)
    add(tmp_path, "9.png", photo(9), "val", classes=[0, 1])
    assert not scored_alike(before, record_of(tmp_path))


def test_a_record_takes_under_70_bytes_an_image(tmp_path):
    for index in range(60):
        add(tmp_path, f"{index}.png", photo(index, (24, 16)))
    assert len(json.dumps(record_of(tmp_path)["images"])) < 70 * 60
