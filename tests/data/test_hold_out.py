"""A hold-out leaves each class its training images, and no held-out frame beside a training one."""

from itertools import product

import numpy as np
import pytest

from tests.support.datasets import save
from tests.support.photos import add, photo, record_of, sides
from unite.data.splits.seen import Seen

NAMES = ("background", "crate", "pallet", "drum", "sack")
AS_BEFORE = {"TRAIN.SPLIT_BY_CLASS": False}


def numbers(root, *arguments, **changes):
    return [{int(name[:-4]) for name in side} for side in sides(root, *arguments, **changes)]


def label(root, count, images_of):
    """Write `count` photos, in which class c is in the images `images_of[c]`."""
    for index in range(count):
        classes = [0, *(c for c, images in images_of.items() if index in images)]
        add(root, f"{index}.png", photo(index, (24, 16)), classes=classes, names=NAMES)


def test_the_only_image_of_a_class_is_trained_on_whichever_it_is(tmp_path):
    for only in range(7):
        label(tmp_path, 7, {1: range(7), 2: [only]})
        training, held = numbers(tmp_path)
        assert (only in training, len(training), len(held)) == (True, 6, 1)


@pytest.mark.parametrize("seed", range(8))
def test_each_class_is_trained_on_and_validated_if_two_images_have_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = [3] if seed < 3 else [1, 2, 3, 6]
    images_of = {c: set(rng.permutation(14)[:size].tolist()) for c, size in enumerate(sizes, 1)}
    label(tmp_path, 14, images_of)
    training, held = numbers(tmp_path)
    assert (len(training | held), 2 <= len(held) <= 4) == (14, True)
    for images in images_of.values():
        assert 2 * len(images & training) >= len(images)
        assert bool(images & held) == (len(images) > 1)


def test_if_each_image_has_its_own_class_the_fewest_are_lost(tmp_path, caplog):
    for cheap in range(2):
        label(tmp_path, 2, {1: [cheap], 2: [1 - cheap], 3: [1 - cheap]})
        assert numbers(tmp_path) == [{1 - cheap}, {cheap}]
    assert "the hold-out takes 1 from training" in caplog.text


def test_every_task_holds_out_the_same_and_has_labels_on_both_sides(tmp_path):
    label(tmp_path, 14, {1: [0, 1]})
    for index in (5, 6):
        save(tmp_path / f"train/depth/{index}.png", np.full((16, 24), 2000, np.uint16))
    each = [numbers(tmp_path, **{"MTL.TASKS": t}) for t in (["seg"], ["depth"], ["seg", "depth"])]
    assert each[0] == each[1] == each[2]
    assert [len(each[0][1] & images) for images in ({0, 1}, {5, 6})] == [1, 1]


def test_a_stored_hold_out_stays_though_the_classes_would_now_choose_another(tmp_path):
    label(tmp_path, 7, {1: range(7)})
    (held,) = (before := numbers(tmp_path))[1]
    record = record_of(tmp_path)
    label(tmp_path, 7, {1: range(7), 2: [held]})
    assert held in numbers(tmp_path)[0]
    assert numbers(tmp_path, **AS_BEFORE) == before
    for may_grow in (False, True):
        assert numbers(tmp_path, Seen.from_record(record, may_grow)) == before


def film(root, lengths, step, classes_of=lambda clip: None, name="{}.jpg", **options):
    """Write clips that pan by `step` pixels of 64 a frame. Return each frame's clip."""
    clips = [clip for clip, length in enumerate(lengths) for _ in range(length)]
    width = 64 + step * max(lengths)
    views = [photo(clip, (width, 48), (6, width // 8)) for clip in range(len(lengths))]
    for index, clip in enumerate(clips):
        left = step * (index - clips.index(clip))
        frame = views[clip].crop((left, 0, left + 64, 48))
        add(root, name.format(index), frame, classes=classes_of(clip), names=NAMES, **options)
    return clips


@pytest.mark.parametrize(
    ("lengths", "step"), list(product([(12, 12, 12, 12), (50,), (25, 25)], [1, 6, 22]))
)
def test_no_held_out_frame_is_next_to_a_training_frame(tmp_path, lengths, step):
    count = len(film(tmp_path, lengths, step))
    training, held = before = numbers(tmp_path)
    assert min(abs(a - b) for a, b in product(training, held)) > 1
    assert (0.14 <= len(held) / count <= 0.3, len(training) / count >= 0.6) == (True, True)
    assert numbers(tmp_path, Seen.from_record(record_of(tmp_path), may_grow=True)) == before


def test_a_blank_frame_does_not_open_the_gap(tmp_path):
    film(tmp_path, (42,), 6)
    for index in range(6, 42, 7):
        add(tmp_path, f"{index}.jpg", photo(index, (64, 48), (1, 1)), names=NAMES)
    training, held = numbers(tmp_path)
    assert min(abs(a - b) for a, b in product(training, held)) > 1


def test_a_class_that_one_clip_has_is_on_both_sides_of_a_gap(tmp_path):
    clips = film(tmp_path, (12, 12, 12, 12), 4, lambda clip: [0, int(clip == 2)])
    training, held = numbers(tmp_path)
    assert all(2 in {clips[index] for index in side} for side in (training, held))
    assert min(abs(a - b) for a, b in product(training, held)) > 1


def test_a_stored_run_keeps_the_frames_that_it_trained_on(tmp_path):
    film(tmp_path, (40,), 6)
    before, record = numbers(tmp_path, **AS_BEFORE), record_of(tmp_path, **AS_BEFORE)
    assert numbers(tmp_path, Seen.from_record(record, may_grow=True)) == before
    assert len(before[0] | before[1]) == 40


def test_a_clip_that_was_saved_again_keeps_its_sides(tmp_path):
    film(tmp_path / "first", (40,), 1)
    film(tmp_path / "second", (40,), 1, name="0{}.jpg", quality=90)
    before, record = numbers(tmp_path / "first"), record_of(tmp_path / "first")
    for may_grow in (False, True):
        assert numbers(tmp_path / "second", Seen.from_record(record, may_grow)) == before


def test_a_fixed_cameras_photos_need_no_gap(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        left, top = rng.integers(50, size=2).tolist()
        (image := photo(0)).paste((255, 0, 0), (left, top, left + 14, top + 14))
        add(tmp_path, f"{index}.png", image)
    assert list(map(len, sides(tmp_path))) == [17, 3]
