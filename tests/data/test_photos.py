"""A folder that is just photos, and what `check` says of points."""

import re
from collections import Counter

import numpy as np
import pytest

import unite
from tests.support.commands import SMALL_OWN_DATA, refusal, sets
from tests.support.commands import unite as command
from tests.support.datasets import add_line, save, write_folder
from unite.data.layouts.folder import Folder
from unite.utils.isolation import isolated


def photos(root, *names):
    for seed, name in enumerate(names):
        save(root / name, np.random.default_rng(seed).integers(256, size=(40, 48, 3), dtype="B"))
    return root


@isolated()
def listed(root, role):
    frames = Folder(root, to_label=True).open(role, ["seg"])
    return {frames.name(index) for index in range(len(frames))}


def test_the_photos_are_those_of_any_subfolder_but_labels_runs_and_predictions(tmp_path):
    own = {"a.jpg", "day 1/a.JPG", "normal/b.jpg", "unlabelled/c.png"}
    photos(tmp_path, *own, "val/d.jpg", "masks/a.png", "runs/x/samples.png", "out/overlay/a.png")
    add_line(tmp_path / "runs/x/history.jsonl", "{}")
    add_line(tmp_path / "out/.unite-predictions.jsonl", "{}")
    assert (listed(tmp_path, "train"), listed(tmp_path, "val")) == (own, {"val/d.jpg"})
    with isolated():
        assert not Folder(tmp_path).has_labels("normal")


@pytest.mark.parametrize("rows", ["", "image,x,y,class\na.jpg,1,1,"])
def test_photos_with_no_answer_lead_to_the_page(tmp_path, rows):
    photos(tmp_path, "a.jpg", "b.jpg")
    if rows:
        add_line(tmp_path / "points.csv", rows)
    assert f"run `unite label {tmp_path}`" in refusal("check", tmp_path)


def test_check_counts_the_answers_of_each_class_and_split_and_the_skips(tmp_path):
    rng, images = np.random.default_rng(0), ["train/a.jpg", "train/b.jpg", "val/c.jpg"]
    rows = [(rng.choice(images), x, rng.choice(["sky", "Sky", "tree", ""])) for x in range(47)]
    rows.append(("train/a.jpg", 47, "bird"))
    lines = [f"{image},{x},5,{name}" for image, x, name in rows]
    add_line(photos(tmp_path, *images) / "points.csv", "\n".join(["image,x,y,class", *lines]))
    counts = Counter((image.partition("/")[0], name.lower()) for image, _, name in rows)
    text = command("check", tmp_path, *sets(SMALL_OWN_DATA)).stdout
    assert "train answers   val answers" in text
    for name in ("sky", "tree", "bird"):
        assert re.search(rf"(?i) {counts['train', name]} +{counts['val', name]}  {name}\n", text)
    assert f"Skipped points: {counts['train', ''] + counts['val', '']}\n" in text
    assert "bird (1 answer)" in text
    assert not re.search("%|pixels|masks", text)


def test_beside_masks_check_gives_both_shares_and_answers(tmp_path):
    add_line(write_folder(tmp_path) / "points.csv", "image,x,y,class\n100.png,20,20,cat")
    seg = unite.check(tmp_path, settings=SMALL_OWN_DATA)["splits"]["val"]["tasks"]["seg"]
    assert (seg["answers"]["cat"], seg["has_only_points"]) == (1, False)
    assert sum(seg["class_percent"].values()) == pytest.approx(100)
