"""Picking photos to outline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.spatial.distance import cdist

import unite
from tests.support.commands import CONST, SMALL_OWN_DATA, refusal
from tests.support.commands import unite as command
from tests.support.datasets import SIZES, add_line, frame, save
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.labelling.photos import pick_photos


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("picking") / "data"
    for split, number in [*(("train", n) for n in range(5)), ("val", 100), ("test", 101)]:
        for folder, key in (("images", "image"), ("seg", "seg")):
            save(root / f"{split}/{folder}/{number}.png", frame(number)[key])
    add_line(root / "class_names.txt", "\n".join(CLASS_NAMES))
    for number in range(10, 14):
        save(root / f"unlabelled/{number}.png", frame(number)["image"])
    unite.train(root, root.parent / "run", settings=SMALL_OWN_DATA, batches=2, batch_size=2)
    return root.parent / "run"


@pytest.fixture
def data(run, tmp_path):
    return shutil.copytree(run.parent / "data", tmp_path / "my data")


def names(picks, data):
    return {Path(pick["image"]).relative_to(data).as_posix() for pick in picks}


def correct(file):
    content = json.loads(Path(file).read_text())
    shape = {"label": CLASS_NAMES[1], "shape_type": "polygon", "points": [[2, 2], [30, 4], [9, 30]]}
    Path(file).write_text(json.dumps(content | {"shapes": [shape]}))


def test_the_picks_come_with_what_predict_writes(run, tmp_path):
    out = tmp_path / "to do"
    printed = command("suggest", run, "--images", 2, "--out", out).stdout
    copies = sorted(out.glob("labelme/*.png"))
    photos = [run.parent / "data/unlabelled" / copy.name for copy in copies]
    unite.predict(run, photos, tmp_path / "predicted", formats=["labelme"])
    assert len(copies) == 2
    assert f"labelme '{out}/labelme' --labels '{out}/labelme/labels.txt'" in printed
    assert {path.name for path in out.glob("[!.]*")} == {"labelme"}
    for file in (out / "labelme").iterdir():
        assert file.read_bytes() == (tmp_path / "predicted/labelme" / file.name).read_bytes()
    assert all(f"{photo.stem}.json  " in printed and str(photo) in printed for photo in photos)


def test_each_round_picks_other_photos_and_keeps_the_corrections(run, data):
    save(data / "unlabelled/day 2/10.png", frame(20)["image"])
    first_page, *pages = (Image.fromarray(frame(number)["image"]) for number in (21, 22))
    save(data / "unlabelled/stack.tif", first_page, save_all=True, append_images=pages)
    first = unite.suggest(data, images=3, run=run)
    correct(first[0]["file"])
    for file in Path(first[1]["file"]).parent.glob(f"{Path(first[1]['file']).stem}.*"):
        file.unlink()  # as useless
    before = {pick["file"]: Path(pick["file"]).read_bytes() for pick in first[::2]}
    second = unite.suggest(data, images=10, run=run)
    assert len(second) == 4
    assert len(names(first + second, data)) == len({p["file"] for p in first + second}) == 7
    assert all(Path(p["file"]).is_relative_to(data / "corrections") for p in first + second)
    assert before == {file: Path(file).read_bytes() for file in before}
    findings = unite.check(data)["splits"]["train"]["tasks"]["seg"]
    assert findings["labelled_images"] == 5 + 1  # the correction, and no untouched prediction
    assert "no photo left" in refusal("suggest", data, "--run", run, "--images", 1)


def test_copies_held_out_blank_and_broken_photos_are_not_picked(run, data):
    for number in (0, 10, 100, 101):
        save(data / f"unlabelled/copy of {number}.jpg", frame(number)["image"], quality=95)
    shutil.move(data / "val/images/100.png", data / "unlabelled/was held out.png")
    shutil.rmtree(data / "val/seg")
    save(data / "unlabelled/black.png", np.zeros((*SIZES[0], 3), "B"))
    (data / "unlabelled/broken.png").write_text("no picture")
    save(data / "train/images/no mask.png", frame(30)["image"])
    add_line(data / "points.csv", f"image,x,y,class\nunlabelled/11.png,5,5,{CLASS_NAMES[1]}")
    wanted = {"train/images/no mask.png", *(f"unlabelled/{n}.png" for n in range(10, 14))}
    assert names(unite.suggest(data, images=20, run=run), data) == wanted


def test_a_new_photo_under_an_old_name_replaces_nothing(run, data):
    first = {Path(pick["image"]).name: pick for pick in unite.suggest(data, images=4, run=run)}
    correct(first["10.png"]["file"])
    for number in (10, 11):
        save(data / f"unlabelled/{number}.png", frame(number + 30)["image"])
    (second,) = unite.suggest(data, images=4, run=run)
    assert second["image"] == first["10.png"]["image"]
    for number in (10, 11):
        copy = Image.open(data / f"corrections/labelme/{number}.png")
        assert np.array_equal(copy, frame(number)["image"])


def test_of_a_plain_folder_with_many_photos_it_reads_a_sample(run, tmp_path, monkeypatch, caplog):
    for number in range(12):
        save(tmp_path / f"photos/{number}.jpg", frame(number + 50)["image"])
    monkeypatch.setattr("unite.labelling.photos._LEAST_TRIED", 2)
    picks = [unite.suggest(tmp_path / "photos", images=1, run=run)[0] for _ in range(2)]
    assert "among 10 of the 12" in caplog.text
    assert "among 10 of the 11" in caplog.text
    assert len(names(picks, tmp_path / "photos")) == 2
    assert {Path(pick["file"]).parent for pick in picks} == {
        tmp_path / "photos/corrections/labelme"
    }


def test_what_it_cannot_pick_from_is_refused(run, tiny_run, data):
    for arguments, message in (
        ([tiny_run], "among your own photos"),
        ([data], "checkpoint"),
        ([CONST, "--run", run], "DATA --run RUN"),
        ([run, "--out", data / "picks.json"], "the folder for the photos"),
        ([run, "--out", data / "class_names.txt"], "Choose another place"),
    ):
        assert message in refusal("suggest", *arguments, "--images", 2)
    assert "whole number from 1" in refusal("suggest", run, "--images", 0)


def test_it_picks_one_photo_of_each_new_kind(run, data):
    rng = np.random.default_rng(0)
    stripes = np.tile(np.arange(48) // 8 % 2 * 255, (40, 1))
    for number in range(3):
        green = rng.integers(0, 60, (40, 48, 3)) + np.array([0, 190, 0])
        save(data / f"unlabelled/green {number}.png", green.astype("B"))
        save(data / f"unlabelled/striped {number}.png", np.roll(stripes, 3 * number).astype("B"))
    picks = unite.suggest(data, images=2, run=run)
    assert {Path(pick["file"]).stem[:-2] for pick in picks} == {"green", "striped"}
    (third,) = unite.suggest(data, images=1, run=run)  # while those wait for their corrections
    assert Path(third["file"]).stem.isdigit()


@pytest.mark.parametrize("seed", range(5))
def test_each_pick_is_the_farthest_photo(seed):
    torch.manual_seed(seed)
    vectors, known = F.normalize(torch.randn(20 + seed, 4)).split([20, seed])
    picks = pick_photos(vectors, known, 25)
    assert sorted(picks) == sorted(pick_photos(vectors[[0] * 20], known, 25)) == list(range(20))
    for turn in range(not seed, 20):
        gaps = cdist(vectors, torch.cat([known, vectors[picks[:turn]]]), "cosine").min(1)
        assert picks[turn] == gaps.argmax()
